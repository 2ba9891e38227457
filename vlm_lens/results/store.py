"""The results file: numbers as tensors; axes, text and provenance as JSON in its header."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlm_lens.errors import InputError
from vlm_lens.results.files import PathLike, read_tensors, to_json, write_csv, write_tensors
from vlm_lens.results.result import Result

FORMAT = 1
FILE = "results.safetensors"
FIELDS = ("kind", "main", "notes", "meta", "photos")


def save(results: Mapping[str, Result], path: PathLike, overwrite: bool, single: bool) -> None:
    file = _file(path)
    before = load(file)[0] if file.exists() and not overwrite else {}
    if not all(name in results and _same_run(old, results[name]) for name, old in before.items()):
        raise InputError(f"{path} holds another run's results. Choose another path, or pass overwrite=True.")
    tensors: dict[str, torch.Tensor] = {}
    entries = {name: _entry(result, tensors) for name, result in results.items()}
    write_tensors(file, "results", FORMAT, tensors, {"single": single, "results": entries})
    if file != Path(path).expanduser():
        for stem, result in zip(_stems(list(results)), results.values(), strict=True):
            write_csv(file.with_name(f"{stem}.csv"), result.to_pandas())


def load(path: PathLike) -> tuple[dict[str, Result], bool]:
    tensors, header = read_tensors(_file(path), "results", FORMAT)
    results = {}
    for name, entry in header["results"].items():
        arrays, coords = (
            {k: _decode(v, tensors) for k, v in entry[part].items()} for part in ("arrays", "coords")
        )
        results[name] = Result(
            dataset=xr.Dataset(arrays, coords), name=name, **{key: entry[key] for key in FIELDS}
        )
    return results, header["single"]


def _file(path: PathLike) -> Path:
    path = Path(path).expanduser()
    return path if path.suffix == ".safetensors" or path.is_file() else path / FILE


def _same_run(old: Result, new: Result) -> bool:
    return bool(old.meta == json.loads(to_json(new.meta))) and old.dataset.equals(new.dataset)


def _stems(names: list[str]) -> list[str]:
    """File names that stay in the folder, and stay apart where case doesn't count."""
    stems = [re.sub(r"[^\w-]+", "_", name)[:80] or "_" for name in names]
    folded = [stem.lower() for stem in stems]
    return [stem if folded.count(stem.lower()) == 1 else f"{stem}.{i}" for i, stem in enumerate(stems)]


def _entry(result: Result, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    arrays = {str(name): _encode(array, tensors) for name, array in result.dataset.data_vars.items()}
    coords = {str(name): _encode(array, tensors) for name, array in result.dataset.coords.items()}
    return {"arrays": arrays, "coords": coords, **{key: getattr(result, key) for key in FIELDS}}


def _encode(array: xr.DataArray, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Text is stored as indices into its distinct values, since a safetensors header holds only 100 MB."""
    values, entry = array.to_numpy(), dict[str, Any](dims=array.dims, tensor=str(len(tensors)))
    if values.dtype.kind not in "biuf":
        distinct: dict[Any, int] = {}
        indices = [distinct.setdefault(text, len(distinct)) for text in values.ravel().tolist()]
        values, entry["text"] = np.array(indices, dtype=np.int32).reshape(values.shape), list(distinct)
    tensors[entry["tensor"]] = torch.from_numpy(values.copy())
    return entry


def _decode(entry: dict[str, Any], tensors: dict[str, torch.Tensor]) -> tuple[list[str], np.ndarray]:
    values = tensors[entry["tensor"]].numpy()
    if "text" in entry:
        values = np.array(entry["text"], dtype=object)[values.ravel()].reshape(values.shape)
    return entry["dims"], values
