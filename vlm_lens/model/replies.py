"""A run's replies: writing one first where a probe needs that, and labelling results with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlm_lens.adapters.batch import Prepared
from vlm_lens.adapters.vocabulary import token_text
from vlm_lens.engine.edit import Edit
from vlm_lens.engine.plan import Plan
from vlm_lens.engine.rows import replies
from vlm_lens.errors import InputError
from vlm_lens.model.hook_calls import Hookable
from vlm_lens.results.result import Result

Replies = Mapping[str, list[int]]  # by sample id: the prompt's last token, and then the reply's


def write_reply(model: Hookable, edits: Sequence[Edit], plan: Plan, item: Prepared) -> list[int]:
    """The model's reply to one sample, to be forced as its answer."""
    for edit in plan.edits:
        for site, kinds in edit.requests:
            while_writing = bool({"generated", "last"} & set(kinds))
            when_forced = bool({"all", "text", "answer"} & set(kinds))
            if site.space == "sequence" and while_writing != when_forced:
                raise InputError(
                    f"Gradients need the reply as a forced answer, on which the edit {edit.name!r} would act "
                    "otherwise than while it is written. Give the samples answers, or edit tokens='all'."
                )
    settings, seed = plan.seed_reply(item.tokens)
    added = [edit for edit in edits if not any(edit is other for other in model.edits)]
    batch = model.adapter.collate([item])
    with torch.no_grad(), torch.random.fork_rng(enabled=bool(settings["do_sample"])):
        if settings["do_sample"]:
            torch.manual_seed(seed)
        ids = model.generate(batch, edits=added, return_type="tokens", **settings)
    return replies(ids[:, batch.shape[1] :], settings.get("eos_token_id"))[0].tolist()


def keep_replies(result: Result, found: Replies, tokenizer: Any) -> None:
    """Puts the texts in `meta["replies"]`, and along any axis of samples."""
    texts = {name: tokenizer.decode(ids[1:], skip_special_tokens=True) for name, ids in found.items()}
    result.meta["replies"] = texts
    data = result.dataset
    if _is_by_sample(data, found) and _is_free(data, "reply"):
        labels = np.array([texts[name] for name in data["sample"].to_numpy()], dtype=object)
        result.dataset = data.assign_coords(reply=("sample", labels))


def label_steps(array: xr.DataArray, axis: str, first: int, found: Replies, tokenizer: Any) -> dict[str, Any]:
    """Coordinates for an axis that has an entry for each step from `first` on, or none for any other axis.

    Step 0 reads the prompt's last token, and each step reads the token that the one before it chose.
    """
    by_sample = _is_by_sample(array, found)
    listed = [found[name] for name in array["sample"].to_numpy()] if by_sample else list(found.values())
    counts = np.array([len(ids) - 1 - first for ids in listed])
    if array.sizes[axis] != counts.max():
        return {}
    past_the_end = np.arange(counts.max()) >= counts[:, None]
    if by_sample and (array.notnull() & xr.DataArray(past_the_end, dims=("sample", axis))).any():
        return {}
    coords: dict[str, Any] = {"step": (axis, first + np.arange(counts.max()))}
    for name, start in (("token_read", first), ("token_chosen", first + 1)):
        texts = np.full(past_the_end.shape, "", dtype=object)
        for row, ids, count in zip(texts, listed, counts, strict=True):
            row[:count] = token_text(tokenizer, ids[start : start + count])
        if by_sample:
            coords[name] = (("sample", axis), texts)
        elif (texts == texts[0]).all():  # a mean over replies that differ has no tokens
            coords[name] = (axis, texts[0])
    return coords


def _is_by_sample(data: xr.Dataset | xr.DataArray, found: Replies) -> bool:
    return "sample" in data.indexes and all(name in found for name in data["sample"].to_numpy())


def _is_free(data: xr.Dataset, name: str) -> bool:
    return name not in data.variables and name not in data.dims
