"""Where a warning should point."""

import sys


def caller_level() -> int:
    """The `stacklevel` at which a warning points at the user's own line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("vlm_lens."):
        frame, level = frame.f_back, level + 1
    return level
