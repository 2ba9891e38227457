"""The transport that a lens uses when it is given none."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from vlm_lens.adapters.sites import Selector
from vlm_lens.errors import TransportError
from vlm_lens.hooks.identity import difference
from vlm_lens.lens import methods
from vlm_lens.lens.fit import fit_transport
from vlm_lens.lens.transport import Transport, load_transport

if TYPE_CHECKING:
    from vlm_lens.hooks.model import HookedVLM

SHIPPED = Path(__file__).parent / "shipped"


def shipped_transport(model: HookedVLM) -> Transport | None:
    """The one that comes with the package for these weights, if there is one."""
    transports = map(load_transport, sorted(SHIPPED.glob("*.safetensors")))
    return next((t for t in transports if difference(t.meta["model"], model.identity) is None), None)


def at_sites(transport: Transport, model: HookedVLM, sites: Selector | None) -> Transport:
    """A checked transport with just these sites, in forward order; by default all of its own."""
    transport.check(model)
    names = methods.patch_sites(model, transport.sites if sites is None else sites)
    twins = {_twin(model, name): affine for name, affine in transport.maps.items() if name in model.sites}
    maps = {
        name: twins[name] if name in twins and name not in transport else transport[name] for name in names
    }
    chosen = Transport(maps, transport.method, transport.scoring, transport.meta)
    chosen.check(model, names)
    return chosen


def default_transport(model: HookedVLM, sites: Selector | None) -> tuple[Transport, str | None]:
    """The shipped transport if it has these sites. Otherwise the identity, and why."""
    reason = f"No transport ships for {model.identity['name']}"
    if shipped := shipped_transport(model):
        try:
            return at_sites(shipped, model, sites), None
        except TransportError:
            reason = f"The shipped transport has only {', '.join(shipped.sites)}"
    if sites is None:
        wide = [name for name in methods.default_sites(model) if methods.applies(model, "identity", name)]
        sites = [name for name in wide if model.sites[name].part != "vision"]
    try:
        return fit_transport(model, None, "identity", sites), reason
    except TransportError as error:
        raise TransportError(f"{reason}. {error}") from None


def _twin(model: HookedVLM, name: str) -> str:
    """In context, a block's hook_visual is the image's part of its hook_resid_post."""
    layer = model.sites[name].layer
    pair = [f"blocks.{layer}.hook_visual", f"blocks.{layer}.hook_resid_post"]
    if name in pair and pair[0] in model.sites and model.sites[pair[0]].gather == "sequence":
        return pair[1 - pair.index(name)]
    return name
