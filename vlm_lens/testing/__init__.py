"""Tiny offline models of each family, for our tests and yours."""

from vlm_lens._lazy import exports

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "tiny": "models",
        "FAMILIES": "models",
        "check": "report",
        "CheckError": "report",
        "photo": "parts",
        "write_coco": "coco",
    },
)
