"""Reads published Jacobian lenses, which were fitted on text."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from vlm_lens import limits
from vlm_lens.errors import FileFormatError, TransportError
from vlm_lens.hooks.memory import is_out_of_memory
from vlm_lens.lens.affine import Affine
from vlm_lens.lens.methods import is_last
from vlm_lens.lens.transport import Transport, describe
from vlm_lens.results.files import PathLike

if TYPE_CHECKING:
    from vlm_lens.hooks.model import HookedVLM


def load_jacobian_lens(path: PathLike, model: HookedVLM) -> Transport:
    """A `torch.save` dict with `J` as {block: [d, d]}, as a transport for those blocks' outputs.

    The file doesn't name its model, so only its width and depth can be checked: `model` is taken on trust.
    """
    saved, adapter = _read(Path(path).expanduser()), model.adapter
    if not adapter.in_context:
        raise TransportError(
            "A text lens reads the residual stream, where a layer-wise model has no patches."
        )
    matrices = {adapter.n_layers - 1: None, **saved["J"]}
    maps = {}
    for layer, matrix in sorted(matrices.items()):
        fits = matrix is None or matrix.shape == (adapter.d_model,) * 2
        if not fits or not 0 <= layer < adapter.n_layers:
            raise TransportError(
                f"{path} is for another model: it has a {list(saved['J'][layer].shape)} matrix for block {layer}, "
                f"and {model.identity['name']} has {adapter.n_layers} blocks of width {adapter.d_model}."
            )
        stream, visual = (model.sites[f"blocks.{layer}.hook_{end}"] for end in ("resid_post", "visual"))
        site = (visual if visual.gather == "sequence" else stream).name
        maps[site] = Affine() if matrix is None or is_last(model, site) else Affine(weight=matrix.float())
    settings = {"file": Path(path).name, "n_prompts": saved.get("n_prompts")}
    return Transport(maps, "published", "logits", describe(model, settings, None, []))


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileFormatError(f"No Jacobian lens at {path}. Check the path.")
    limits.check("artifact_bytes", _unpacked_bytes(path), path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many kinds for a damaged file
        if is_out_of_memory(error):
            raise
        raise FileFormatError(
            f"{path} is damaged, or holds more than tensors and numbers ({type(error).__name__}). "
            "For a file from vl.fit_transport, use vl.load_transport."
        ) from None
    matrices = saved.get("J") if isinstance(saved, dict) else None
    if not (
        isinstance(matrices, dict)
        and matrices
        and all(isinstance(layer, int) and _is_dense(j) for layer, j in matrices.items())
    ):
        raise FileFormatError(
            f"{path} isn't a Jacobian lens: it needs 'J', a matrix for each block's number."
        )
    # A view can stand for far more numbers than its file holds.
    limits.check("artifact_bytes", sum(4 * matrix.numel() for matrix in matrices.values()), path)
    if not all(matrix.isfinite().all() for matrix in matrices.values()):
        raise FileFormatError(f"{path} holds NaN or infinity. Download it again.")
    return dict(saved)


def _is_dense(matrix: Any) -> bool:
    return isinstance(matrix, torch.Tensor) and matrix.layout == torch.strided and not matrix.is_meta


def _unpacked_bytes(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):  # torch's older format, or damage
        return path.stat().st_size
