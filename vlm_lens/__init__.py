"""Look inside vision-language models: `import vlm_lens as vl`."""

import lazy_loader

__version__ = "0.2.0"

# torch and transformers take seconds to import, so each name in __init__.pyi loads when first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
