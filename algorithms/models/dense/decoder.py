"""A dense model's decoding step in few operators and with no host sync, so that a CUDA graph can capture it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from algorithms.models.attention import Layout
from algorithms.models.cpu_matmul import matmul_for_decoding
from algorithms.models.dense.family import adapter_of, attend, base_of, projections, rms_norm
from algorithms.models.fused import operators

Matmul = Callable[[Tensor], Tensor]


class StableCopies:
    """Holds the small tensors that a decoder derives from the weights, at the same addresses in every rollout.

    A CUDA graph then stays valid when the weights change.
    """

    def __init__(self) -> None:
        self.tensors: dict[tuple[int, torch.Size], Tensor] = {}
        self._count = 0

    def restart(self) -> None:
        """Begin the tensors of a new decoder, which take the places of the last one's in the same order."""
        self._count = 0

    def keep(self, tensor: Tensor) -> Tensor:
        """Return a tensor with these values, at the address that the last decoder had for it."""
        self._count += 1
        return self.tensors.setdefault((self._count, tensor.shape), tensor.detach()).copy_(tensor.detach())


class DenseDecoder:
    """Computes a dense model's next-token logits with fused matmuls. It is valid until the model's weights change.

    With `merged`, it holds a copy of the weights with LoRA merged in.
    """

    def __init__(self, model: Any, rows: int, copies: StableCopies, *, merged: bool) -> None:
        def fuse(linears: list[Any]) -> Matmul:
            return _merged_matmul(linears, rows) if merged else _adapted_matmul(linears, copies)

        copies.restart()
        self.body = model.get_decoder()
        self.head = fuse([model.get_output_embeddings()])
        self.layers = [_Layer(layer, fuse, copies) for layer in self.body.layers]
        size = self.body.layers[0].self_attn.head_dim
        weight = self.body.norm.weight
        self.identity = identity = copies.keep(torch.eye(size, dtype=weight.dtype, device=weight.device))
        self.quarter_turn = copies.keep(torch.cat([-identity[:, size // 2 :], identity[:, : size // 2]], dim=1))

    def hidden_states(self, tokens: Tensor, positions: Tensor, layout: Layout, *, with_kernels: bool) -> Tensor:
        """Return the input of `head`, [tokens, width], for the token ids and positions, which are [tokens].

        `with_kernels` allows the Triton kernels of `models.fused`.
        """
        hidden = self.body.embed_tokens(tokens)
        cos, sin = (table.transpose(0, 1) for table in self.body.rotary_emb(hidden, positions[None]))
        # RoPE as a matrix [tokens, head_dim, head_dim], which a layer applies in one operator and not five.
        rotation = torch.addcmul(self.identity * cos, self.quarter_turn, sin)
        for layer in self.layers:
            hidden = layer(hidden, rotation, layout, with_kernels)
        return rms_norm(self.body.norm, hidden)


class _Layer:
    """One decoder layer of a `DenseDecoder`. Projections that share an input are fused into one matmul."""

    def __init__(self, layer: Any, fuse: Callable[[list[Any]], Matmul], copies: StableCopies) -> None:
        self.attention = attention = layer.self_attn
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.qkv, self.output, self.gate_up, self.down = map(fuse, projections(layer))
        self.heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.head_scales = None  # Qwen3 norms each query and key head: [query and key heads, head_dim]
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self.heads, strict=True)
            self.head_scales = copies.keep(torch.cat([norm.weight.expand(heads, -1) for norm, heads in norms]))

    def __call__(self, hidden: Tensor, rotation: Tensor, layout: Layout, with_kernels: bool) -> Tensor:
        attention = self.attention
        qkv = self.qkv(rms_norm(self.norms[0], hidden)).view(len(hidden), -1, attention.head_dim)
        query_and_key, value = qkv.split([sum(self.heads), self.heads[1]], dim=1)
        if self.head_scales is not None:
            epsilon = attention.q_norm.variance_epsilon
            query_and_key = nn.functional.rms_norm(query_and_key, [attention.head_dim], eps=epsilon) * self.head_scales
        query, key = torch.bmm(query_and_key, rotation).split(self.heads, dim=1)
        attended = attend(layout, attention, query, key, value)
        hidden = hidden + self.output(attended.flatten(1))
        return hidden + self.down(self._swiglu(rms_norm(self.norms[1], hidden), with_kernels))

    def _swiglu(self, inputs: Tensor, with_kernel: bool) -> Tensor:
        """The MLP's inner activations. The kernel also adds the adapters' share, which spares it two passes."""
        matmul = self.gate_up
        if not with_kernel:
            gate, up = matmul(inputs).chunk(2, dim=1)
            return nn.functional.silu(gate) * up
        if isinstance(matmul, _Adapted):
            return operators.swiglu(matmul.base(inputs), inputs @ matmul.down.T, matmul.up)
        return operators.swiglu(matmul(inputs), None, None)


@dataclass
class _Adapted:
    """A matmul by frozen weights, with LoRA adapters beside them."""

    weight: Tensor
    bias: Tensor | None
    down: Tensor  # all adapters' A, [ranks, in]
    up: Tensor  # all adapters' B times their scales, [out, ranks]

    def base(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.base(inputs).addmm_(inputs @ self.down.T, self.up.T)


def _merged_matmul(linears: list[Any], rows: int) -> Matmul:
    """Fuse linear modules that share an input into one matmul, over a copy of their weights with LoRA merged in.

    `rows` is the batch size for which the matmul is prepared.
    """
    weights = [base_of(linear).weight for linear in linears]
    if len(linears) == 1 and not adapter_of(linears[0]):  # no copy is needed, as for the large output head
        return matmul_for_decoding(weights[0], _bias(linears), rows)
    fused = torch.cat(weights)
    for part, adapter in zip(fused.split([len(weight) for weight in weights]), map(adapter_of, linears), strict=True):
        if adapter:
            part.addmm_(adapter.up, adapter.down, alpha=adapter.scale)
    return matmul_for_decoding(fused, _bias(linears), rows)


def _adapted_matmul(linears: list[Any], copies: StableCopies) -> Matmul:
    """Fuse linear modules that share an input into one matmul, plus two for their adapters, holding no weight twice."""
    weights = [base_of(linear).weight for linear in linears]
    bias = _bias(linears)
    bias = None if bias is None else copies.keep(bias)
    fused = _side_by_side(weights)
    adapters = [adapter_of(linear) for linear in linears]
    if fused is None:  # the base weights are trained, so there are no adapters
        return lambda inputs: torch.cat([linear(inputs) for linear in linears], dim=1)
    if not any(adapters):
        return lambda inputs: nn.functional.linear(inputs, fused, bias)
    down = torch.cat([adapter.down for adapter in adapters if adapter]).to(fused.dtype)
    ups = [one.up * one.scale if one else weight[:, :0] for one, weight in zip(adapters, weights, strict=True)]
    up = torch.block_diag(*ups).to(fused.dtype)
    return _Adapted(fused, bias, copies.keep(down), copies.keep(up))


def _bias(linears: list[Any]) -> Tensor | None:
    biases = [base_of(linear).bias for linear in linears]
    return None if biases[0] is None else torch.cat(biases)


def _side_by_side(weights: list[Tensor]) -> Tensor | None:
    """Return the weights concatenated into one matrix that shares their memory.

    Frozen weights are moved into that matrix if need be. Returns None for trained weights that do not lie end to end,
    since an optimiser holds those in place.
    """
    first = weights[0]
    sizes = [len(weight) for weight in weights]
    follow = (
        weight.untyped_storage() is first.untyped_storage()
        and weight.storage_offset() == first.storage_offset() + sum(sizes[:at]) * first.size(1)
        and weight.is_contiguous()
        for at, weight in enumerate(weights)
    )
    if all(follow):
        return first.as_strided((sum(sizes), first.size(1)), first.stride())
    if any(weight.requires_grad for weight in weights):
        return None
    fused = torch.cat(weights)
    for weight, part in zip(weights, fused.split(sizes), strict=True):
        weight.data = part
    return fused
