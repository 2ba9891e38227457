"""All that touches SAELens's own objects: importing it, and turning its SAEs into coders."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from vlm_lens.errors import InputError
from vlm_lens.sae.on_server.coder import Coder, Features, MatrixCoder, Rows

# The trainer scales the activations itself, and folds that into the weights when it ends.
UNFOLDED = ("expected_average_only_in", "covariance_whitening")


def sae_lens() -> Any:
    try:
        import sae_lens
    except ModuleNotFoundError as error:
        if error.name != "sae_lens":
            raise
        raise InputError("Sparse autoencoders need SAELens: pip install 'vlm-lens[sae]'.") from None
    return sae_lens


def coder_of(sae: Any) -> Coder:
    """A copy in torch alone where the class is one that we know, and otherwise SAELens's own code."""
    library = sae_lens()
    _check_readable(sae)
    weights = {name: x.detach().to("cpu", torch.float32, copy=True) for name, x in sae.state_dict().items()}
    # By exact class, since a subclass may encode in any way.
    if type(sae) in (library.StandardSAE, library.JumpReLUSAE):
        own = {"threshold": weights["threshold"]} if "threshold" in weights else {}
        return _matrix_coder(sae.cfg, weights, {"bias": weights["b_enc"], **own})
    if type(sae) is library.GatedSAE:
        own = {"bias": weights["b_mag"], "gain": weights["r_mag"].exp(), "gate": weights["b_gate"]}
        return _matrix_coder(sae.cfg, weights, own)
    if type(sae) not in (library.TopKSAE, library.AbsTopKSAE):
        return LibraryCoder(sae, weights)
    own = {"bias": weights["b_enc"]}
    if sae.cfg.rescale_acts_by_decoder_norm:
        lengths = weights["W_dec"].norm(dim=-1)
        own |= {
            "gain": lengths,
            "directions": weights["W_dec"] / lengths.masked_fill(lengths == 0, 1)[:, None],
        }
    return _matrix_coder(sae.cfg, weights, own, k=sae.cfg.k, signed=type(sae) is library.AbsTopKSAE)


def _matrix_coder(
    config: Any, weights: dict[str, Tensor], own: dict[str, Tensor], **rule: Any
) -> MatrixCoder:
    parts = {
        "weight": weights["W_enc"].T.contiguous(),
        "centre": weights["b_dec"] * config.apply_b_dec_to_input,
        "directions": weights["W_dec"],
        "offset": weights["b_dec"],
    }
    return MatrixCoder(parts | own, config.normalize_activations, **rule)


def _check_readable(sae: Any) -> None:
    library = sae_lens()
    if isinstance(sae, library.TrainingSAE):
        raise InputError(
            "This SAE is in its training form, which may encode a token by the others in its batch. Save it with "
            "sae.save_inference_model(folder), and load that folder."
        )
    if isinstance(sae, library.Transcoder):
        raise InputError("This is a transcoder, which reads one site and writes another. Choose an SAE.")
    if isinstance(sae, library.TemporalSAE):
        raise InputError(
            "A temporal SAE encodes a token by those before it. Choose one that reads each alone."
        )
    if sae.cfg.normalize_activations in UNFOLDED:
        raise InputError(
            f"This SAE was trained on scaled activations ({sae.cfg.normalize_activations}), and the scale isn't in "
            "its weights. Fold it in first, with its fold_activation_norm_scaling_factor or fold_activation_whitening."
        )


class LibraryCoder(Coder):
    """SAELens's own module, for any other architecture. It can't go to a server."""

    def __init__(self, sae: Any, weights: dict[str, Tensor], kept: Tensor | None = None) -> None:
        self.sae = sae
        self.weights = weights
        self.kept = torch.arange(sae.cfg.d_sae) if kept is None else kept
        self.parts = {**weights, "directions": weights["W_dec"][self.kept]}
        self.normalisation = sae.cfg.normalize_activations
        self.rule = repr({k: v for k, v in sae.cfg.to_dict().items() if k not in ("metadata", "device")})

    def encode(self, x: Rows) -> Features:
        with torch.autocast(self.sae.device.type, enabled=False):
            features: Tensor = self.sae.encode(self._as_input(x))
        return features.to_dense().to(x.device, torch.float32)[..., self.kept]

    def decode(self, features: Features, x: Rows) -> Rows:
        every = features.new_zeros(*features.shape[:-1], self.sae.cfg.d_sae)
        every[..., self.kept] = features
        with torch.autocast(self.sae.device.type, enabled=False):
            self.sae.process_sae_in(self._as_input(x))  # it keeps the input's scale for one decoding
            decoded: Tensor = self.sae.decode(every.to(self.sae.device, self.sae.dtype))
        return decoded.to(x.device, torch.float32).reshape(x.shape)

    def only(self, chosen: Int[Tensor, " feature"]) -> Coder:
        return LibraryCoder(self.sae, self.weights, chosen)

    def _as_input(self, x: Rows) -> Tensor:
        x = x.to(self.sae.device)
        return x[..., None, :] if self.sae.hook_z_reshaping_mode else x  # as one head
