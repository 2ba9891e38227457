"""The model's weights under the names that TransformerLens's own tools look for."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from vlm_lens.adapters.base import Adapter
from vlm_lens.engine.head import Head
from vlm_lens.errors import InputError, UnsupportedModelError
from vlm_lens.model.placement import device_of, matrix_of


class Weights:
    """Part of `HookedVLM`. These are views of the Hugging Face model's own weights: nothing is folded in."""

    hf_model: Any
    adapter: Adapter

    @property
    def head(self) -> Head:
        raise NotImplementedError

    @property
    def cfg(self) -> SimpleNamespace:
        adapter = self.adapter
        text = self.adapter.text_config
        return SimpleNamespace(
            model_name=adapter.config.name_or_path,
            n_layers=adapter.n_layers,
            d_model=adapter.d_model,
            d_head=adapter.d_head,
            d_mlp=adapter.d_mlp,
            n_heads=text.num_attention_heads,
            n_key_value_heads=getattr(text, "num_key_value_heads", None),
            normalization_type="LN" if isinstance(self.ln_final, nn.LayerNorm) else "RMS",
            attn_only=False,
            device=device_of(self.unembed),  # as the head's, but a remote model has no head
            dtype=self.hf_model.dtype,
        )

    @property
    def original_model(self) -> nn.Module:
        return self.hf_model  # type: ignore[no-any-return]

    @property
    def ln_final(self) -> nn.Module:
        return self.original_model.get_submodule(self.adapter.final_norm)

    @property
    def unembed(self) -> nn.Module:
        return self.original_model.get_submodule(self.adapter.head)

    @property
    def W_U(self) -> Float[Tensor, "d vocab"]:
        return self.head.rows().T

    @property
    def b_U(self) -> Float[Tensor, " vocab"]:
        head = self.head
        return head.project(torch.zeros(1, head.d_model, dtype=head.dtype, device=head.device))[0].detach()  # type: ignore[no-any-return]

    @property
    def blocks(self) -> Blocks:
        return Blocks(self)

    @property
    def W_O(self) -> Float[Tensor, "layer head d_head d"]:
        return torch.stack([block.attn.W_O for block in self.blocks])

    @property
    def W_out(self) -> Float[Tensor, "layer neuron d"]:
        return torch.stack([block.mlp.W_out for block in self.blocks])

    def to_single_token(self, text: str) -> int:
        ids = self.adapter.processor.tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(f"{text!r} is {len(ids)} tokens, not one. Give one of its ids: {ids}.")
        return int(ids[0])

    def tokens_to_residual_directions(self, tokens: str | int | Tensor) -> Float[Tensor, "*token d"]:
        """With the final norm's gain, so that `cache.logit_attrs` sums to the logit before any soft cap."""
        ids = torch.as_tensor(self.to_single_token(tokens) if isinstance(tokens, str) else tokens)
        rows: Tensor = self.head.rows(ids.flatten()).float().reshape(*ids.shape, -1)
        return rows * gain(self.ln_final).to(rows.device)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d"]:
        biases = [self.blocks[i].attn.b_out for i in range(layer + mlp_input)]
        biases += [self.blocks[i].mlp.b_out for i in range(layer) if include_mlp_biases]
        zero = torch.zeros(self.adapter.d_model, device=self.head.device)
        return sum((bias for bias in biases if bias is not None), zero)

    def _get_block_variant_bias(self, block: Any) -> Tensor | None:
        return block.attn.b_out  # type: ignore[no-any-return]


class Blocks:
    """`model.blocks[i].attn.W_O` and `model.blocks[i].mlp.W_out`."""

    def __init__(self, model: Weights) -> None:
        self.model = model

    def __len__(self) -> int:
        return self.model.adapter.n_layers

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, layer: int) -> Any:
        name = f"blocks.{range(len(self))[layer]}"
        sites = {"attn": f"{name}.attn.hook_z", "mlp": f"{name}.mlp.hook_post"}
        return nn.ModuleDict({part: OutputLayer(self.model, site) for part, site in sites.items()})


class OutputLayer(nn.Module):
    """The linear layer that writes a sublayer's output, found by the site at its input."""

    def __init__(self, model: Weights, site: str) -> None:
        super().__init__()
        self.d_head = model.adapter.d_head
        self.device = model.head.device  # where the cache is
        # A function, since holding the model's layer would make it a child of this module.
        self.linear: Callable[[], Any] = lambda: model.hf_model.get_submodule(
            model.adapter.sites[site].module
        )

    @property
    def W_out(self) -> Float[Tensor, "input d"]:
        if (weight := matrix_of(self.linear())) is None:
            raise UnsupportedModelError(
                "Head and neuron results need plain weights, and these are quantised, offloaded or adapted. "
                "Use cache.decompose_resid, which needs none."
            )
        return weight.detach().T.to(self.device)

    @property
    def W_O(self) -> Float[Tensor, "head d_head d"]:
        return rearrange(self.W_out, "(head d_head) d -> head d_head d", d_head=self.d_head)

    @property
    def b_out(self) -> Tensor | None:
        return None if (bias := self.linear().bias) is None else bias.detach().to(self.device)


def scale(norm: Any, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token 1"]:
    """What a norm divides by."""
    x = x.float() - x.float().mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else x.float()
    eps: float = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def gain(norm: Any) -> Float[Tensor, " d"]:
    """What a norm multiplies by. It is measured, since Gemma's norms add one to their weight."""
    if isinstance(norm, nn.LayerNorm):
        return norm.weight.detach().float()
    ones = torch.ones(norm.weight.shape, device=device_of(norm))
    return norm(ones).detach().float() * scale(norm, ones)  # type: ignore[no-any-return]
