"""Trainable reference models of the ways in which a picture can enter a language model.

Using any of the model's or processor's names registers them with transformers' Auto classes.
"""

from vlm_lens._lazy import exports

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "ReferenceConfig": "auto",
        "ReferenceForConditionalGeneration": "auto",
        "ReferenceProcessor": "auto",
        "build": "building",
        "save_language_model": "building",
        "train": "training",
        "small_study": "study",
        "compare": "comparison",
    },
)
