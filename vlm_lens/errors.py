"""Errors that a user can mend. The command line prints these without a traceback. Also where warnings point."""

import sys


class VLMLensError(Exception):
    """The base of every error that names its cause and the way out."""


class InputError(VLMLensError, ValueError):
    """A prompt, photo, data set or setting can't be used as given."""


class PhotoError(InputError):
    """One photo or video is missing or can't be read. `skip_unreadable=True` passes over such samples."""


class LimitError(InputError):
    """An input or a file is larger than `vl.limits` allows."""


class OutOfMemoryError(VLMLensError, MemoryError, RuntimeError):
    """The device's memory ran out. The message names the setting to lower."""


class UnsupportedModelError(VLMLensError, ValueError):
    """No adapter knows this model, or the model lacks what was asked of it."""


class SiteError(VLMLensError, ValueError):
    """A site is unknown, never fired, or can't be used in this way."""


class NonFiniteError(VLMLensError, ArithmeticError):
    """An activation holds NaN or infinity."""


class TransportError(VLMLensError, ValueError):
    """A transport doesn't belong to this model or site, or can't be fitted."""


class FileFormatError(VLMLensError, ValueError):
    """A stored file is missing, damaged, of another kind, or from a newer release."""


class RemoteError(VLMLensError, RuntimeError):
    """A server can't be reached, refused a job, or failed to finish it."""


class TravelError(VLMLensError, ValueError):
    """Code or data in a probe or edit can't be sent to a server."""


def caller_level() -> int:
    """The `stacklevel` at which a warning points at the user's own line."""
    frame = sys._getframe(1)
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("vlm_lens."):
        frame = frame.f_back
        level += 1
    return level
