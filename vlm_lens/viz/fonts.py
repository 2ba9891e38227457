"""Finds installed fonts for the characters that a figure's own font lacks, such as Chinese or Korean."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.text import Text

USUAL = "DejaVu Sans"
# The first has a box for every character, and the others are for maths and lack ordinary letter forms.
PASSED_OVER = ("Last Resort", "STIX", "cm")


@cache
def family_with(character: str) -> str | None:
    """The name of a font that can draw this character, if one is installed."""
    if ord(character) in _characters(font_manager.findfont(USUAL)):
        return USUAL
    return next((name for name, file in _installed() if ord(character) in _characters(file)), None)


def fallbacks(text: str) -> list[str]:
    """The fonts that between them can draw what `text` has beyond ASCII."""
    found = (family_with(character) for character in text if not character.isascii())
    return list(dict.fromkeys(name for name in found if name))


def add_fallbacks(artist: Any) -> None:
    """Lets each text of a figure or axes fall back on the fonts that it needs. Its own font stays first."""
    for text in artist.findobj(Text):
        own = text.get_fontfamily()
        if missing := [name for name in fallbacks(text.get_text()) if name not in own]:
            text.set_fontfamily([*own, *missing])


@cache
def _installed() -> list[tuple[str, str]]:
    """Each family with the file that matplotlib would draw it from, sans-serif ones first."""
    manager = font_manager.fontManager
    listed = {font.fname for font in manager.ttflist}
    for file in sorted(set(font_manager.findSystemFonts()) - listed):  # matplotlib lists fonts only once
        with suppress(OSError, RuntimeError, ValueError):  # damaged, or a bitmap font such as colour emoji
            manager.addfont(file)
    files: dict[str, str] = {}
    for font in sorted(manager.ttflist, key=lambda font: ("Sans" not in font.name, font.name, font.fname)):
        if (
            font.style == "normal"
            and font.weight in (400, "normal")
            and not font.name.startswith(PASSED_OVER)
        ):
            files.setdefault(font.name, font.fname)
    return list(files.items())


@cache
def _characters(file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(file).get_charmap())
    except (OSError, RuntimeError):  # removed since matplotlib listed it
        return frozenset()
