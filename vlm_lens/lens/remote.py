"""Fitting on a server, a group of sites at a time so that each job's sums fit its reply and its memory."""

from __future__ import annotations

from vlm_lens.errors import TransportError
from vlm_lens.lens.fit_plan import FitPlan
from vlm_lens.lens.on_server.jacobian import SAMPLED_PATCHES
from vlm_lens.remote.estimate import Photos, StageCost, in_groups
from vlm_lens.remote.settings import Remote


def require_gradients(fit: FitPlan) -> None:
    """Before any photo is uploaded."""
    if (fit.jacobian() or "tuned" in fit.methods) and not fit.model.runner.has_gradients:
        raise TransportError(
            "This server runs your jobs in a sandbox, which has no gradients for a Jacobian. Use 'ridge' or "
            "'blend_forward', which need none, or a trusted key."
        )


def split(fit: FitPlan, remote: Remote) -> list[FitPlan]:
    """Fittings of fewer sites. Each takes the whole one's gradients, and their transports join to its own."""
    budget = min(remote.job_bytes, remote.server_bytes // 3)  # solving holds about two more copies
    sites = [site for site in fit.sites if any(site in where for where in fit.methods.values())]
    parts = []
    for group in in_groups(sites, lambda group: _sums_bytes(fit, group) <= budget):
        methods = [method for method, where in fit.methods.items() if set(where) & set(group)]
        parts.append(
            FitPlan(fit.model, methods, group, fit.photos, fit.prompt, fit.seed, fit.sweeps, fit.signatures)
        )
    return parts


def stages(fit: FitPlan, remote: Remote, photos: Photos) -> list[StageCost]:
    d, found = fit.model.adapter.d_model, []
    if sweeps := fit.jacobian():
        widths = sum(fit.model.sites[site].width or 0 for site in sweeps.sites)
        sampled = min(SAMPLED_PATCHES, photos.number * photos.cells)
        state = 4 * sweeps.sweeps * d * widths + 4 * sampled * d * len(sweeps.sampled)
        found.append(photos.stage("Gradients", remote, 0, 0, state + 24 * d * d, state // photos.number))
    for part in (part for part in split(fit, remote) if part.regresses):
        carried = 4 * d * d * len(part.sources()) if sweeps else 0
        sums = _sums_bytes(part, part.sites)
        maps = sum(map_bytes(part, method, site) for site, methods in part.jobs.items() for method in methods)
        reply = maps if photos.a_job(remote, carried) == photos.number else sums  # one job solves them there
        found.append(photos.stage("Transports", remote, carried, reply, 3 * sums))
    return found


def map_bytes(fit: FitPlan, method: str, site: str) -> int:
    width = fit.model.sites[site].width or 0
    return 4 * width * fit.model.adapter.d_model if site in fit.fitted(method) else 0


def _sums_bytes(fit: FitPlan, sites: list[str]) -> int:
    """In float64, each site's products with itself and with each target."""
    size = 0
    for site in (site for site in sites if site in fit.jobs):
        width = fit.model.sites[site].width or 0
        targets = {term for method in fit.jobs[site] for term in fit.settings[method].get("terms", [method])}
        size += 8 * width * (width + len(targets) * fit.model.adapter.d_model)
    return size
