"""The built-in probes. Each has a reducer in `reducers/`, which runs beside the model."""

from vlm_lens._lazy import exports

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "CKA": "cka",
        "Fourier": "fourier",
        "Gates": "gates",
        "PCA": "pca",
        "Lens": "lens",
        "AttentionMass": "attention_mass",
    },
)
