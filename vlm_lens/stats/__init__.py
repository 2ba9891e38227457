"""The maths, as pure torch functions."""

from vlm_lens._lazy import exports

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "cka": "similarity",
        "relative_log_amplitude": "fourier",
        "log_amplitude_curve": "fourier",
        "principal_angles": "pca",
        "best_detectors": "search_api",
    },
)
