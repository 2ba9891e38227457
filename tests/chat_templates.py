"""Chat templates with the quirks of real ones, and the real ones where they can be had. IMAGE is a picture."""

import copy
import re
from pathlib import Path

import pytest

import vlm_lens as vl

REAL = Path(__file__).parents[2] / "shared" / "real-settings"
REAL_NAMES = [
    "gemma3",
    "internvl3",
    "llava_1.5_and_vicuna",
    "llava_onevision",
    "llava_v1.6_mistral",
    "qwen2_5_vl",
    "qwen3_vl",
]
REAL_PICTURES = r"<start_of_image>|<IMG_CONTEXT>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<image>"

IN_ORDER = "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}"
PICTURES = "{% for p in m.content if p.type == 'image' %}IMAGE{{ '\\n' }}{% endfor %}"
WORDS = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"


def _turns(each, opening):
    return (
        "{% for m in messages %}"
        + each
        + "{% endfor %}{% if add_generation_prompt %}"
        + opening
        + "{% endif %}"
    )


OURS = {
    # Pictures go first, and only a finished reply has a space before it.
    "space": _turns("{{ m.role | upper }}= " + PICTURES + WORDS + " ", "ASSISTANT="),
    # The generation prompt and a finished turn differ in white space.
    "newline": _turns("[{{ m.role }}] {{ '\\n' }}" + IN_ORDER + "[end]", "[assistant]{{ '\\n' }}"),
    # There is no generation prompt: the user's turn ends in one.
    "bracket": _turns(
        "{% if m.role == 'assistant' %} "
        + WORDS
        + "[.]{% else %}[Q] "
        + PICTURES
        + WORDS
        + " [A]{% endif %}",
        "",
    ),
    # It trims, and writes a system turn of its own.
    "default": "{% if messages[0].role != 'system' %}[system]\nYou help.[end]\n{% endif %}"
    + _turns("[{{ m.role }}]\n" + IN_ORDER.replace("p.text", "p.text | trim") + "[end]\n", "[assistant]\n"),
    # It opens the reasoning itself, and drops that of earlier replies.
    "thinking": _turns(
        "[{{ m.role }}]\n{% set said %}" + IN_ORDER + "{% endset %}"
        "{% if m.role == 'assistant' and '</think>' not in said and loop.last %}<think></think>\n{% endif %}"
        "{{ said if loop.last else said.split('</think>')[-1].lstrip() }}[end]\n",
        "[assistant]\n<think>{% if enable_thinking is false %}</think>{% endif %}{{ '\\n' }}",
    ),
}


def with_template(model, name):
    """The model under one of these templates, written with its own mark for a picture."""
    if name in OURS:
        template = OURS[name]
    elif (path := REAL / f"{name}.jinja").exists():
        template = re.sub(REAL_PICTURES, "IMAGE", path.read_text())
    else:
        pytest.skip(f"The real chat templates aren't in {REAL.name}/ beside the repository.")
    processor = copy.copy(model.processor)
    processor.chat_template = template.replace("IMAGE", next(iter(model.adapter.marks)))
    return vl.wrap(model.hf_model, processor)
