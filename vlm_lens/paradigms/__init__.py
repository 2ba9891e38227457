"""Trainable reference models of the ways in which a picture can enter a language model.

Using any of the model's or processor's names registers them with transformers' Auto classes.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
