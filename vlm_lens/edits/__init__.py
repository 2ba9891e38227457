"""Built-in edits, and ways to choose the visual tokens that they change."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
