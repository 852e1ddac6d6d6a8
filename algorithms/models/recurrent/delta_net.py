"""The gated DeltaNet layers of Qwen3.5 and Qwen3-Next, run from a state that the caller holds.

Such a layer passes each token through a short convolution, and then updates a matrix by the gated delta rule
(arXiv 2412.06464). So its state has two parts, and completions that share a prompt each go on from a copy of both.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from algorithms.models.recurrent.kernels import delta_kernels

MODEL_TYPES = frozenset({"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"})


class State(NamedTuple):
    """All that a layer remembers of each of some sequences."""

    window: Tensor  # [sequences, kernel - 1, channels]: the convolution's latest inputs
    matrix: Tensor  # [sequences, heads, key size, value size], in float32


class Projected(NamedTuple):
    """A layer's inputs after its projections, each [sequences, tokens, ...]. All zeros leave the matrix as it is."""

    mixed: Tensor  # queries, keys and values, before the convolution
    log_decay: Tensor  # of the matrix, by head
    rate: Tensor  # at which the token is written into the matrix, by head


class RecurrentLayout(Protocol):
    """Decides from which state each token goes on. It reaches the layers as `layout=`, as for attention."""

    def recur(self, layer: nn.Module, inputs: Projected) -> Tensor:
        """Compute one layer's recurrence over a row of tokens, and return [1, tokens, heads, value size]."""


def has_delta_layers(model_config: Any) -> bool:
    """Whether this is a hybrid whose recurrent layers can share a prompt."""
    return model_config.get_text_config().model_type in MODEL_TYPES


def delta_layers(model: Any) -> list[Any]:
    """The model's gated DeltaNet modules."""
    if not has_delta_layers(model.config):
        return []
    return [module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")]


def follow_layouts(model: nn.Module) -> None:
    """Make a hybrid's recurrent layers take their states from the `layout` of a forward pass that has one."""
    for layer in delta_layers(model):
        layer.forward = functools.partial(_dispatch, layer, type(layer).forward)


def empty_state(layer: Any, sequences: int, like: Tensor) -> State:
    """The state of so many sequences before their first token, on the device and in the precision of `like`."""
    return State(
        like.new_zeros(sequences, layer.conv_kernel_size - 1, layer.conv_dim),
        like.new_zeros(sequences, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32),
    )


def scan(layer: Any, inputs: Projected, state: State) -> tuple[Tensor, Tensor, Tensor]:
    """Run sequences on from their states. Returns their outputs, their last matrices, and the convolution's inputs.

    Those inputs begin with the old windows, so the window after n tokens starts at index n.
    """
    kernels = delta_kernels(inputs.mixed.device)
    tokens = inputs.mixed.size(1)
    read = torch.cat([state.window, inputs.mixed], dim=1)
    weight = layer.conv1d.weight.squeeze(1)
    if tokens == 1:
        mixed = nn.functional.silu((read.float() * weight.T).sum(1, keepdim=True)).to(read.dtype)
    else:
        mixed = kernels.convolve(read.transpose(1, 2), weight, None, activation="silu").transpose(1, 2)[:, -tokens:]
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    outputs, matrix = (kernels.step if tokens == 1 and not torch.is_grad_enabled() else kernels.chunked)(
        query.unflatten(-1, (-1, layer.head_k_dim)),
        key.unflatten(-1, (-1, layer.head_k_dim)),
        value.unflatten(-1, (-1, layer.head_v_dim)),
        g=inputs.log_decay,
        beta=inputs.rate,
        initial_state=state.matrix,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return outputs, matrix, read


def _dispatch(layer: Any, theirs: Callable[..., Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    if "layout" not in options:
        return theirs(layer, hidden_states, **options)
    layout: RecurrentLayout = options["layout"]
    mixed, gate, rate, decay = _project(layer, hidden_states)
    log_decay = -layer.A_log.float().exp() * nn.functional.softplus(decay.float() + layer.dt_bias)
    outputs = layout.recur(layer, Projected(mixed, log_decay, rate.sigmoid()))
    normed = layer.norm(outputs.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    result: Tensor = layer.out_proj(normed.view(*hidden_states.shape[:2], -1))
    return result


def _project(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A layer's queries, keys and values side by side, its output gate, and the logits of its rate and its decay."""
    if hasattr(layer, "in_proj_qkv"):  # Qwen3.5
        return layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    *heads, gate, rate, decay = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    return torch.cat([part.flatten(2) for part in heads], dim=-1), gate, rate, decay
