"""The results file: numbers as tensors; axes, text and provenance as JSON in its header."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlm_lens.errors import FileFormatError, InputError
from vlm_lens.results.result import Result
from vlm_lens.storage.atomic import together
from vlm_lens.storage.files import PathLike, open_tensors, read_tensors, to_json, write_csv, write_tensors
from vlm_lens.storage.outputs import check_output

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
    check_output(file, overwrite=True)
    before = load(file)[0] if file.exists() and not overwrite else {}
    if not all(name in results and _same_run(old, results[name]) for name, old in before.items()):
        raise InputError(f"{path} holds another run's results. Choose another path, or pass overwrite=True.")
    tensors: dict[str, torch.Tensor] = {}
    header = {"single": single, "results": {name: _entry(one, tensors) for name, one in results.items()}}
    if file == Path(path).expanduser():
        write_tensors(file, KIND, FORMAT, tensors, header)
        return
    tables, earlier = _tables(file, list(results)), _tables(file, _saved_names(file))
    check_output(*(table for table in tables if table not in earlier), overwrite=overwrite)
    with together(file.parent, stale=earlier):
        write_tensors(file, KIND, FORMAT, tensors, header)
        for table, result in zip(tables, results.values(), strict=True):
            write_csv(table, result.to_pandas())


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
    return path if path.suffix == ".safetensors" or path.is_file() else path / FILE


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


def publish(returned: Result | Mapping[str, Result], output: Any) -> None:
    """PROVISIONAL."""
    single = isinstance(returned, Result)
    save({returned.name: returned} if isinstance(returned, Result) else returned, output.path, True, single)
