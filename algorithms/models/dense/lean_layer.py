"""A dense decoder layer that keeps about half as much for the backward pass as transformers' does.

A frozen weight needs no input for its gradient. So the norms' and the SwiGLU's outputs are dropped, and the backward
pass computes them again for the adapters. That repeats no matmul.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from algorithms.models.attention import Layout
from algorithms.models.dense.family import adapter_of, attend, base_of, is_dense, projections, rms_norm


def use_lean_layers(model: Any) -> None:
    """Make a dense model use the memory-saving decoder layer in forward passes that are given a `layout`.

    Models of other families are left unchanged.
    """
    if not is_dense(model):
        return
    for layer in model.get_decoder().layers:
        layer.forward = functools.partial(_dispatch, layer, layer.forward)


def _dispatch(layer: Any, theirs: Callable[..., Tensor], hidden: Tensor, **options: Any) -> Tensor:
    if "layout" not in options:
        return theirs(hidden, **options)
    cos, sin = (table.transpose(0, 1) for table in options["position_embeddings"])  # [tokens, 1, head_dim]
    return _forward(layer, hidden.squeeze(0), cos, sin, options["layout"])[None]


def _forward(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
    attention = layer.self_attn
    linears = projections(layer)
    qkv = _project(linears.qkv, functools.partial(rms_norm, layer.input_layernorm), hidden)
    query, key, value = (x.unflatten(1, (-1, attention.head_dim)) for x in qkv)  # [tokens, heads, head_dim]
    if hasattr(attention, "q_norm"):
        query, key = rms_norm(attention.q_norm, query), rms_norm(attention.k_norm, key)
    sin = torch.cat([-sin[..., : attention.head_dim // 2], sin[..., attention.head_dim // 2 :]], dim=-1)
    query, key = ((x * cos).addcmul_(x.roll(attention.head_dim // 2, -1), sin) for x in (query, key))  # RoPE
    attended = attend(layout, attention, query, key, value)
    hidden = _project(linears.output, lambda heads: heads.flatten(1), attended)[0].add_(hidden)
    gate, up = _project(linears.gate_up, functools.partial(rms_norm, layer.post_attention_layernorm), hidden)
    return _project(linears.down, lambda gate, up: nn.functional.silu(gate) * up, gate, up)[0].add_(hidden)


def _project(linears: list[Any], make_input: Callable[..., Tensor], *sources: Tensor) -> list[Tensor]:
    """Apply each linear module, with its adapter, to `make_input(*sources)`, and return the outputs.

    That input is kept for the backward pass only if a base weight is trained. For the adapters it is recomputed.
    """
    adapters = {at: adapter for at, linear in enumerate(linears) if (adapter := adapter_of(linear))}

    def with_low_rank(*sources: Tensor) -> tuple[Tensor, ...]:
        inputs = make_input(*sources)
        if not adapters:
            return (inputs,)
        down = torch.cat([adapter.down for adapter in adapters.values()]).to(inputs.dtype)
        return inputs, *(inputs @ down.T).split([len(adapter.down) for adapter in adapters.values()], dim=1)

    if torch.is_grad_enabled():
        inputs, *low_rank = checkpoint(with_low_rank, *sources, use_reentrant=False, preserve_rng_state=False)
    else:
        inputs, *low_rank = with_low_rank(*sources)
    outputs = [base_of(linear)(inputs) for linear in linears]
    for (at, adapter), thin in zip(adapters.items(), low_rank, strict=True):
        outputs[at].addmm_(thin, adapter.up.to(thin.dtype).T, alpha=adapter.scale)
    return outputs
