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
from vlm_lens.results.ragged import RAGGED, from_blocks, may_be_ragged, to_blocks
from vlm_lens.results.tables import SUFFIXES, number_texts, table_suffix, write_table
from vlm_lens.storage.atomic import PathLike
from vlm_lens.storage.files import MARKS, holds, open_tensors, read_tensors, to_json, write_tensors
from vlm_lens.storage.outputs import PAGE, Earlier, Output, claim
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.html import is_drawn_from, is_report

KIND = "results"
FORMAT = 2  # the first to keep sites apart. A file that keeps none so is still written as 1
FILE = "results.safetensors"
FIELDS = ("kind", "main", "notes", "meta", "photos")


def save(results: Mapping[str, Drawable], path: PathLike, overwrite: bool, single: bool) -> None:
    file = _file(path)
    with claim_results(path, None, overwrite=overwrite, results=results) as output:
        if output.finished and set(_saved_tables(file)) != set(results):
            output.keys = []  # they are more than the call that has those keys gives
        _write(results, single, output)


def claim_results(
    path: PathLike, run: str | None, *, overwrite: bool, results: Mapping[str, Drawable] | None = None
) -> AbstractContextManager[Output]:
    """`claim` for a results file or folder. Without a `run`, the same one is known by its `results`."""

    def inspect(file: Path) -> Earlier:
        matches = compare_saved(file, results) if results else {}
        is_same = bool(matches) and all(matches.values())
        files = _tables(file, _saved_tables(file))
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
    format = FORMAT if any(one.meta.get(RAGGED) for one in results.values()) else 1
    suffixes = {name: table_suffix(one) for name, one in results.items()}
    with output.publishing():
        write_tensors(output.file, KIND, format, tensors, header, output.keys)
        if output.file != output.path:
            for table, result in zip(_tables(output.file, suffixes), results.values(), strict=True):
                write_table(table, result)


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


def _saved_tables(file: Path) -> dict[str, str]:
    """The suffix of each saved result's table, by its name."""
    try:
        with open_tensors(file, KIND, FORMAT) as (_, header):
            return {
                name: entry["table"] if entry.get("table") in SUFFIXES else ".csv"
                for name, entry in header["results"].items()
            }
    except (FileFormatError, LookupError, TypeError, AttributeError):
        return {}


def _tables(file: Path, suffixes: Mapping[str, str]) -> list[Path]:
    stems = _stems(list(suffixes))
    return [file.with_name(stem + suffix) for stem, suffix in zip(stems, suffixes.values(), strict=True)]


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
    arrays = {
        str(name): (_encode_by_site if result.meta.get(RAGGED) and may_be_ragged(array) else _encode)(
            array, tensors
        )
        for name, array in result.dataset.data_vars.items()
    }
    coords = {str(name): _encode(array, tensors) for name, array in result.dataset.coords.items()}
    fields = {key: getattr(result, key) for key in FIELDS}
    return {"arrays": arrays, "coords": coords, "table": table_suffix(result), **fields}


def _encode(array: xr.DataArray, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Text is stored as indices into its distinct values, since a safetensors header holds only 100 MB."""
    values = array.to_numpy()
    if values.dtype.kind in "biuf":
        return {"dims": array.dims, "tensor": _add(values, tensors)}
    indices, distinct = number_texts(values)
    return {"dims": array.dims, "tensor": _add(indices, tensors), "text": distinct}


def _encode_by_site(array: xr.DataArray, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {
        "dims": array.dims,
        "shape": array.shape,
        "blocks": [_add(block, tensors) for block in to_blocks(array)],
    }


def _add(values: np.ndarray, tensors: dict[str, torch.Tensor]) -> str:
    name = str(len(tensors))
    tensors[name] = torch.from_numpy(values.copy())
    return name


def _decode(entry: dict[str, Any], tensors: dict[str, torch.Tensor]) -> tuple[list[str], Any]:
    if "blocks" in entry:
        return entry["dims"], from_blocks([tensors[name].numpy() for name in entry["blocks"]], entry["shape"])
    values = tensors[entry["tensor"]].numpy()
    if "text" in entry:
        values = np.array(entry["text"], dtype=object)[values.ravel()].reshape(values.shape)
    return entry["dims"], values
