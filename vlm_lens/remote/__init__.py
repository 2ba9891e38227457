"""The client for NDIF servers, through nnsight. `on_server` is the half that is sent."""

import importlib
from contextlib import suppress

# nnsight gives every object a `save` method, after which these fail to import. Only this package imports nnsight.
with suppress(ImportError, TypeError):
    importlib.import_module("anyio.abc._sockets")
    importlib.import_module("anyio.streams.tls")
