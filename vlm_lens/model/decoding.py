"""The settings with which a reply is generated, made explicit so that none comes from the checkpoint unseen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from vlm_lens.errors import InputError

DEFAULT_NEW_TOKENS = 20  # for probes
# Hooks count on one forward pass for the prompt, then one for each new token, over a growing cache.
STEP_BY_STEP = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": None,
    "assistant_model": None,
    "prompt_lookup_num_tokens": None,
    "prefill_chunk_size": None,
    "guidance_scale": None,
}

# Arguments of transformers' `generate` that aren't fields of its config.
ARGUMENTS = {
    "assistant_model",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
# Fields that have no say in which token is chosen.
HARMLESS = {
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "compile_config",
    "decoder_start_token_id",
    "disable_compile",
    "max_length",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}
ONLY_SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "top_h",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)
MORE_OUTPUT = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)


def check_decoding(given: Mapping[str, Any], also: tuple[str, ...] = ()) -> None:
    """Refuses what transformers would pass over. `also` names the caller's own settings."""
    if unknown := given.keys() - {*vars(GenerationConfig()), *ARGUMENTS, *also}:
        raise InputError(
            f"Generation has no setting {min(unknown)!r}. Give fields of transformers' GenerationConfig as keywords."
        )
    if given.get("max_length") is not None:
        raise InputError("max_length would count the photo's tokens too. Use max_new_tokens.")
    idle = [name for name in ONLY_SAMPLING if given.get(name) not in (None, 0, 1)]
    if idle and "do_sample" not in given:
        raise InputError(f"{idle[0]} has no effect on a greedy reply. Add do_sample=True, or leave it out.")


def settings_in_force(given: Mapping[str, Any], checkpoint: GenerationConfig) -> dict[str, Any]:
    """`given`, with a value for each setting that the checkpoint's generation config would otherwise supply.

    A greedy reply takes the likeliest token, so it inherits only the tokens that end it. Sampling inherits the
    checkpoint's temperature, penalties and the like.
    """
    neutral = checkpoint._get_default_generation_params()
    fields = vars(GenerationConfig()).keys() - HARMLESS
    settings = {"do_sample": False}
    for name, value in checkpoint.to_diff_dict().items():
        if name not in fields or name.startswith("_"):
            continue
        sampled = given.get("do_sample") and name not in (*STEP_BY_STEP, *MORE_OUTPUT)
        settings[name] = value if sampled or name == "eos_token_id" else neutral.get(name)
    return dict(sorted({**settings, **given}.items()))


def step_by_step(settings: dict[str, Any]) -> dict[str, Any]:
    for name, needed in STEP_BY_STEP.items():
        if settings.get(name, needed) != needed:
            raise InputError(f"Hooks can't follow a generation with {name}={settings[name]!r}. Leave it out.")
    return {**settings, "num_beams": 1, "use_cache": True, "cache_implementation": None}


def settings_for_probes(given: Any, checkpoint: GenerationConfig) -> dict[str, Any]:
    """The settings in force for `model.probe(generate=given)`."""
    settings = {} if given is None or isinstance(given, bool) else given
    if not isinstance(settings, Mapping):
        raise InputError(f"generate takes settings such as {{'max_new_tokens': 20}}, not {settings!r}.")
    if unsupported := {"stop_strings", "stopping_criteria", *MORE_OUTPUT} & settings.keys():
        raise InputError(
            f"Probes can't follow a generation with {min(unsupported)}. Use eos_token_id to end replies."
        )
    check_decoding(settings, also=("seed",))
    return settings_in_force(step_by_step({"max_new_tokens": DEFAULT_NEW_TOKENS, **settings}), checkpoint)
