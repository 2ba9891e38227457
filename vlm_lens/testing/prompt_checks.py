"""Is a model asked what the user meant? Each check gets a batch of one photo and `PROMPT`, and says what is wrong."""

from __future__ import annotations

import re
from typing import Any

import torch

from vlm_lens.adapters.answers import ids_after
from vlm_lens.adapters.batch import Batch
from vlm_lens.model.hooked_vlm import HookedVLM

PROMPT = "What is in this picture?"
REPLY_TOKENS = 4


def own_ids(model: HookedVLM, batch: Batch) -> str | None:
    if (words := _words(model, batch, "prompt")) != PROMPT:
        return f"the tokens marked as the prompt read {words!r}"
    adapter = model.adapter
    if not adapter.chat_template:
        return None
    content = [{"type": "image", "image": batch.photos[0][0]}, {"type": "text", "text": PROMPT}]
    options: dict[str, Any] = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    options["processor_kwargs"] = dict(adapter.processor_kwargs)
    if not model.processor.chat_template:
        options["chat_template"] = model.tokenizer.get_chat_template()
    turns = [{"role": "user", "content": content}]
    theirs = model.processor.apply_chat_template(turns, **options, **adapter.template_kwargs)["input_ids"][0]
    return _difference(model, _ids(batch), [int(number) for number in theirs], "apply_chat_template")


def wrapped_once(model: HookedVLM, batch: Batch) -> str | None:
    again = model.prepare(batch.photos[0], batch.prepared[0].text)
    return _difference(model, _ids(again), _ids(batch), "the bare prompt")


def answer_follows(model: HookedVLM, batch: Batch) -> str | None:
    bare, spaced = (model.prepare(batch.photos[0], PROMPT, answer=answer) for answer in ("A cat", " A cat"))
    if (words := _words(model, bare, "answer")) != "A cat":
        return f"the tokens marked as the answer read {words!r}"
    before = _ids(bare)[: -bare.samples[0].forced]
    return _difference(model, before, _ids(batch), "the generation prompt") or _difference(
        model, _ids(spaced), _ids(bare), "the answer without a space"
    )


def reply(model: HookedVLM, batch: Batch, tolerance: float) -> str | None:
    """Forced as ids, each token of the reply is the likeliest. Forced as text, it has those same ids."""
    new = model.generate(batch, REPLY_TOKENS, return_type="tokens")[0, batch.shape[1] :]
    logits = model(model.prepare(batch.photos[0], PROMPT, answer=new))[0, -len(new) - 1 : -1].float()
    behind = logits.amax(-1) - logits[torch.arange(len(new)), new.to(logits.device)]
    if (behind > tolerance * logits.abs().amax(-1)).any():
        return f"a token of the reply is {float(behind.max()):.3g} behind the likeliest"
    ids = [number for number in new.tolist() if number not in model.tokenizer.all_special_ids]
    text = model.tokenizer.decode(ids)
    prompt = batch.prepared[0].text
    # Other replies, such as a random model's, have no one spelling as text.
    is_words = re.fullmatch(r" ?\w[\w ,.'-]*(?<! )", text, re.ASCII)
    if not is_words or ids not in [ids_after(prompt, space + text, model.tokenizer) for space in ("", " ")]:
        return None
    forced = model.prepare(batch.photos[0], PROMPT, answer=text)
    return _difference(model, _ids(forced), _ids(batch) + ids, "the model's own reply")


def _ids(batch: Batch) -> list[int]:
    return list(batch.samples[0].ids.tolist())


def _words(model: HookedVLM, batch: Batch, role: str) -> str:
    return str(model.tokenizer.decode(batch.samples[0].ids[batch.mask(role)[0]]).strip())


def _difference(model: HookedVLM, ours: list[int], theirs: list[int], source: str) -> str | None:
    if ours == theirs:
        return None
    pairs = enumerate(zip(ours, theirs, strict=False))
    start = next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    found, wanted = (model.tokenizer.convert_ids_to_tokens(ids[start : start + 4]) for ids in (ours, theirs))
    return f"from position {start} the tokens are {found}, where {source} gives {wanted}"
