"""The results file: numbers as tensors; axes, text and provenance as JSON in its header."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlm_lens.errors import FileFormatError, VLMLensError
from vlm_lens.results.result import Result
from vlm_lens.storage.files import (
    MARKS,
    PathLike,
    holds,
    open_tensors,
    read_tensors,
    to_json,
    write_csv,
    write_tensors,
)
from vlm_lens.storage.outputs import PAGE, Earlier, Output, claim
from vlm_lens.viz.html import is_stale_report

KIND, FORMAT = "results", 1
FILE = "results.safetensors"
VIEWS = {
    **dict.fromkeys((".png", ".jpg", ".pdf", ".svg"), "result.plot().savefig(path)"),
    ".html": "results.write_html(path)",
    ".csv": "result.to_pandas().to_csv(path)",
}
FIELDS = ("kind", "main", "notes", "meta", "photos")


def save(results: Mapping[str, Result], path: PathLike, overwrite: bool, single: bool) -> None:
    file = _file(path)
    if file.parent.suffix.lower() in VIEWS and not file.parent.is_dir():
        warnings.warn(
            f"`save` makes {file.parent.name} a folder. For such a file, use {VIEWS[file.parent.suffix.lower()]}.",
            stacklevel=3,
        )
    with claim_results(path, None, overwrite=overwrite, results=results) as output:
        if output.finished and set(_saved_names(file)) != set(results):
            output.keys = []  # they are more than the call that has those keys gives
        _write(results, single, output)


def claim_results(
    path: PathLike, run: str | None, *, overwrite: bool, results: Mapping[str, Result] | None = None
) -> AbstractContextManager[Output]:
    """`claim` for a results file or folder. Without a `run`, the same one is known by its `results`."""

    def inspect(file: Path) -> Earlier:
        saved: dict[str, Result] = {}
        if results:
            with suppress(VLMLensError):  # what can't be read is another run's
                saved, _ = load(file)
        is_same = bool(results and saved and _includes(results, saved))
        files = _tables(file, _saved_names(file))
        page = file.with_name(PAGE)
        if holds(file.parent) == MARKS[FILE] and not is_same and is_stale_report(page, results or {}):
            files.append(page)
        return Earlier(is_same, files)

    return claim(path, run, overwrite=overwrite, main=main_name(path), inspect=inspect)


def main_name(path: PathLike) -> str | None:
    """The main file of a results folder. None if `path` names the file itself."""
    path = Path(path).expanduser()
    return None if path.suffix == ".safetensors" or path.is_file() else FILE


def publish(returned: Result | Mapping[str, Result], output: Output) -> None:
    """Saves what a run returns in the output that it claimed. Every process calls it."""
    results = {returned.name or returned.kind: returned} if isinstance(returned, Result) else returned
    output.processes.on_main(lambda: _write(results, isinstance(returned, Result), output))


def _write(results: Mapping[str, Result], single: bool, output: Output) -> None:
    tensors: dict[str, torch.Tensor] = {}
    header = {"single": single, "results": {name: _entry(one, tensors) for name, one in results.items()}}
    with output.publishing():
        write_tensors(output.file, KIND, FORMAT, tensors, header, output.keys)
        if output.file != output.path:
            for table, result in zip(_tables(output.file, list(results)), results.values(), strict=True):
                write_csv(table, result.to_pandas())


def _includes(results: Mapping[str, Result], saved: Mapping[str, Result]) -> bool:
    return all(name in results and _same_run(old, results[name]) for name, old in saved.items())


def load(path: PathLike) -> tuple[dict[str, Result], bool]:
    tensors, header = read_tensors(_file(path), KIND, FORMAT)
    try:
        results = {name: _result(name, entry, tensors) for name, entry in header["results"].items()}
        return results, header["single"] and len(results) == 1
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FileFormatError(f"{_file(path)} is damaged ({error!r:.80}). Run the probes again.") from None


def is_saved_in(folder: Path, results: Mapping[str, Result]) -> bool:
    """Whether the results in `folder` are from the same run as these."""
    try:
        saved = load(folder / FILE)[0]
    except FileFormatError:
        return False
    shared = saved.keys() & results.keys()
    return bool(shared) and all(_same_run(saved[name], results[name]) for name in shared)


def _result(name: str, entry: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Result:
    arrays, coords = (
        {k: _decode(v, tensors) for k, v in entry[part].items()} for part in ("arrays", "coords")
    )
    result = Result(dataset=xr.Dataset(arrays, coords), name=name, **{key: entry[key] for key in FIELDS})
    repr(result)  # reads the main array and the provenance, so that damage shows now
    return result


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
    return path / FILE if main_name(path) else path


def _same_run(old: Result, new: Result) -> bool:
    """Up to rounding, and to provenance that is empty in one and absent in the other."""
    metas = (
        {k: v for k, v in json.loads(to_json(r.meta)).items() if v not in (None, {})} for r in (old, new)
    )
    if next(metas) != next(metas):
        return False
    try:
        xr.testing.assert_allclose(old.dataset, new.dataset, rtol=1e-5, atol=1e-7)
    except (AssertionError, TypeError):
        return bool(old.dataset.equals(new.dataset))
    return True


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
