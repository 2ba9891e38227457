"""The results file: numbers as tensors; axes, text and provenance as JSON in its header."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlm_lens.errors import FileFormatError, VLMLensError
from vlm_lens.storage.atomic import PathLike
from vlm_lens.storage.files import MARKS, holds, open_tensors, read_tensors, to_json, write_csv, write_tensors
from vlm_lens.storage.outputs import PAGE, Earlier, Output, claim
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.html import is_drawn_from, is_report

KIND = "results"
FORMAT = 1
FILE = "results.safetensors"
FIELDS = ("kind", "main", "notes", "meta", "photos")


def save(results: Mapping[str, Drawable], path: PathLike, overwrite: bool, single: bool) -> None:
    file = _file(path)
    with claim_results(path, None, overwrite=overwrite, results=results) as output:
        if output.finished and set(_saved_names(file)) != set(results):
            output.keys = []  # they are more than the call that has those keys gives
        _write(results, single, output)


def claim_results(
    path: PathLike, run: str | None, *, overwrite: bool, results: Mapping[str, Drawable] | None = None
) -> AbstractContextManager[Output]:
    """`claim` for a results file or folder. Without a `run`, the same one is known by its `results`."""

    def inspect(file: Path) -> Earlier:
        matches = compare_saved(file, results) if results else {}
        is_same = bool(matches) and all(matches.values())
        files = _tables(file, _saved_names(file))
        page = file.with_name(PAGE)
        if has_page(file.parent) and not is_same and not (results and is_drawn_from(page, results)):
            files.append(page)
        return Earlier(is_same, files)

    return claim(path, run, overwrite=overwrite, main=_main_name(path), inspect=inspect)


def has_page(folder: Path) -> bool:
    """Whether the folder's index.html is that of its results."""
    return holds(folder) == MARKS[FILE] and is_report(folder / PAGE)


def _main_name(path: PathLike) -> str | None:
    """The main file of a results folder. None if `path` names the file itself."""
    path = Path(path).expanduser()
    return None if path.suffix == ".safetensors" or path.is_file() else FILE


def publish(returned: Drawable | Mapping[str, Drawable], output: Output) -> None:
    """Saves what a run returns in the output that it claimed. Every process calls it."""
    results = returned if isinstance(returned, Mapping) else {returned.name or returned.kind: returned}
    output.processes.on_main(lambda: _write(results, results is not returned, output))


def _write(results: Mapping[str, Drawable], single: bool, output: Output) -> None:
    tensors: dict[str, torch.Tensor] = {}
    header = {"single": single, "results": {name: _entry(one, tensors) for name, one in results.items()}}
    with output.publishing():
        write_tensors(output.file, KIND, FORMAT, tensors, header, output.keys)
        if output.file != output.path:
            for table, result in zip(_tables(output.file, list(results)), results.values(), strict=True):
                write_csv(table, result.to_pandas())


def read(path: PathLike) -> tuple[dict[str, dict[str, Any]], bool]:
    """The fields of each result by its name, and whether one was saved alone."""
    tensors, header = read_tensors(_file(path), KIND, FORMAT)
    try:
        saved = {name: _fields(entry, tensors) for name, entry in header["results"].items()}
        return saved, header["single"] and len(saved) == 1
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FileFormatError(f"{_file(path)} is damaged ({error!r:.80}). Run the probes again.") from None


def compare_saved(path: PathLike, results: Mapping[str, Drawable]) -> dict[str, bool]:
    """For each result at `path`, whether `results` has it too. Empty if the file can't be read."""
    try:
        saved, _ = read(path)
    except VLMLensError:
        return {}
    return {name: name in results and _is_same(old, results[name]) for name, old in saved.items()}


def _fields(entry: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    arrays = {name: _decode(array, tensors) for name, array in entry["arrays"].items()}
    coords = {name: _decode(array, tensors) for name, array in entry["coords"].items()}
    if entry["main"] not in arrays or not isinstance(entry["meta"], dict):
        raise ValueError("no main array or provenance")
    return {"dataset": xr.Dataset(arrays, coords), **{key: entry[key] for key in FIELDS}}


def _saved_names(file: Path) -> list[str]:
    try:
        with open_tensors(file, KIND, FORMAT) as (_, header):
            return [str(name) for name in header["results"]]
    except (FileFormatError, LookupError, TypeError):
        return []


def _tables(file: Path, names: list[str]) -> list[Path]:
    return [file.with_name(f"{stem}.csv") for stem in _stems(names)]


def _file(path: PathLike) -> Path:
    path = Path(path).expanduser()
    return path / FILE if _main_name(path) else path


def _is_same(old: dict[str, Any], new: Drawable) -> bool:
    """Up to rounding, and to provenance that is empty in one and absent in the other."""

    def filled(meta: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in json.loads(to_json(meta)).items() if value not in (None, {})}

    if filled(old["meta"]) != filled(new.meta):
        return False
    try:
        xr.testing.assert_allclose(old["dataset"], new.dataset, rtol=1e-5, atol=1e-7)
    except (AssertionError, TypeError):
        return bool(old["dataset"].equals(new.dataset))
    return True


def _stems(names: list[str]) -> list[str]:
    """File names that stay in the folder, and stay apart where case doesn't count."""
    stems = [re.sub(r"[^\w-]+", "_", name)[:80] or "_" for name in names]
    folded = [stem.lower() for stem in stems]
    return [stem if folded.count(stem.lower()) == 1 else f"{stem}.{i}" for i, stem in enumerate(stems)]


def _entry(result: Drawable, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    arrays = {str(name): _encode(array, tensors) for name, array in result.dataset.data_vars.items()}
    coords = {str(name): _encode(array, tensors) for name, array in result.dataset.coords.items()}
    return {"arrays": arrays, "coords": coords, **{key: getattr(result, key) for key in FIELDS}}


def _encode(array: xr.DataArray, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Text is stored as indices into its distinct values, since a safetensors header holds only 100 MB."""
    values = array.to_numpy()
    entry = dict[str, Any](dims=array.dims, tensor=str(len(tensors)))
    if values.dtype.kind not in "biuf":
        distinct: dict[Any, int] = {}
        indices = [distinct.setdefault(text, len(distinct)) for text in values.ravel().tolist()]
        values = np.array(indices, dtype=np.int32).reshape(values.shape)
        entry["text"] = list(distinct)
    tensors[entry["tensor"]] = torch.from_numpy(values.copy())
    return entry


def _decode(entry: dict[str, Any], tensors: dict[str, torch.Tensor]) -> tuple[list[str], np.ndarray]:
    values = tensors[entry["tensor"]].numpy()
    if "text" in entry:
        values = np.array(entry["text"], dtype=object)[values.ravel()].reshape(values.shape)
    return entry["dims"], values
