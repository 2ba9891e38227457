"""The sites of an ordinary pre-norm transformer block, from the names of its parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vlm_lens.adapters.site import Site


@dataclass(frozen=True)
class Block:
    """Module paths inside one block. The defaults are Llama's.

    `attn_out` and `mlp_out` name the modules whose outputs are added to the residual stream. None says
    that a gate stands between, so the update is read as the change in the stream.
    """

    attn: str = "self_attn"
    q: str = "q_proj"
    k: str = "k_proj"
    v: str = "v_proj"
    o: str = "o_proj"
    attn_out: str | None = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp_out: str | None = "mlp"
    rotary: bool = True
    keys: str | None = None  # the space of keys and values, in cross-attention

    def sites(self, name: str, path: str, layer: int, space: str, width: int, d_head: int) -> list[Site]:
        """In forward order. `name` is the block's TransformerLens name and `path` its module's."""

        def stream(hook: str, module: str, side: str, **options: Any) -> Site:
            return Site(
                f"{name}.{hook}", f"{path}.{module}".rstrip("."), side, space, width, layer, **options
            )

        def update(hook: str, module: str | None, before: str, after: Site) -> Site:
            if module:
                return stream(hook, module, "output")
            options: dict[str, Any] = {"since": f"{name}.{before}", "in_place": after.in_place}
            return Site(f"{name}.{hook}", after.module, after.side, space, width, layer, **options)

        mid = stream("hook_resid_mid", self.mlp_norm, "input", in_place=True)
        post = stream("hook_resid_post", "", "output")
        return [
            stream("hook_resid_pre", "", "input"),
            *self.attention_sites(f"{name}.attn", f"{path}.{self.attn}", layer, space, d_head),
            update("hook_attn_out", self.attn_out, "hook_resid_pre", mid),
            mid,
            update("hook_mlp_out", self.mlp_out, "hook_resid_mid", post),
            post,
        ]

    def attention_sites(self, name: str, path: str, layer: int, space: str, d_head: int) -> list[Site]:
        def heads(hook: str, module: str, side: str, space: str = space, **options: Any) -> Site:
            return Site(f"{name}.{hook}", module, side, space, d_head, layer, heads=True, **options)

        keys = self.keys or space
        rotated = [
            heads("hook_rot_q", path, "attention", argument="query"),
            # The key cache has been filled by now, so an edit would not outlast this step.
            heads("hook_rot_k", path, "attention", argument="key", writable=False),
        ]
        return [
            heads("hook_q", f"{path}.{self.q}", "output"),
            heads("hook_k", f"{path}.{self.k}", "output", keys),
            heads("hook_v", f"{path}.{self.v}", "output", keys),
            *(rotated if self.rotary else []),
            Site(
                f"{name}.hook_pattern", path, "attention", space, None, layer, argument="pattern", keys=keys
            ),
            heads("hook_z", f"{path}.{self.o}", "input"),
        ]


LLAMA = Block()
SIGLIP = Block(o="out_proj", mlp_norm="layer_norm2", rotary=False)
