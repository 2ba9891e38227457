"""`vlm-lens probe`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from vlm_lens.cli import options
from vlm_lens.errors import InputError


def probe(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, Option(help="The folder for index.html, the results file and CSV tables.")],
    sites: options.Sites = None,
    prompt: options.Prompt = "Describe the image.",
    max_new_tokens: Annotated[int, Option(min=2, help="The longest reply.")] = 30,
    groupby: Annotated[
        str | None, Option(help="A metadata field; 'folder' is each photo's subfolder.")
    ] = None,
    limit: options.Limit = None,
    batch_size: options.BatchSize = 1,
    dtype: options.Dtype = None,
    device: options.Device = None,
    untiled: options.Untiled = False,
    overwrite: options.Overwrite = False,
    remote: options.Remote = False,
    remote_set: options.RemoteSettings = None,
    dry_run: options.DryRun = False,
) -> None:
    """CKA, Fourier, PCA and attention mass, in one pass over the photos."""
    from vlm_lens.data.samples import as_samples
    from vlm_lens.probes.standard import standard_probes
    from vlm_lens.results.store import FILE

    as_samples(data)  # a wrong path shouldn't wait for the model
    if ((out / FILE).exists() or (out / "index.html").exists()) and not overwrite:
        raise InputError(f"{out} holds another run's results. Choose another folder, or pass --overwrite.")
    where = options.remote_settings(remote or dry_run, remote_set)
    if not dry_run:
        out.mkdir(parents=True, exist_ok=True)
    hooked = options.load_model(model, dtype, device, untiled, remote=where)
    probes = standard_probes(hooked, options.site_list(sites))
    settings: dict[str, Any] = {"groupby": groupby, "limit": limit, "batch_size": batch_size}
    settings["generate"] = {"max_new_tokens": max_new_tokens, "min_new_tokens": 2}
    if dry_run:
        from vlm_lens.dry_run import probe as estimate

        print(estimate(hooked, data, probes, prompt, **settings))
        return
    results = hooked.probe(data, probes, prompt, **settings)
    results.save(out, overwrite=overwrite)
    results.write_html(out / "index.html")
    print(f"Wrote {out / 'index.html'}")
