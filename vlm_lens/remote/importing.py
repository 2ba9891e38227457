"""nnsight changes every object when it is imported, so that waits until a server or a trace needs it."""

import importlib
from contextlib import suppress


def import_before_nnsight() -> None:
    """nnsight gives every object a `save` method, after which anyio's socket modules fail to import."""
    with suppress(ImportError, TypeError):
        importlib.import_module("anyio.abc._sockets")
        importlib.import_module("anyio.streams.tls")
