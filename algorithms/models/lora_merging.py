"""Speed up LoRA layers, by merging the adapters for generation and by fusing their addition elsewhere.

Generation uses a copy of the weights with the adapters merged in: one matmul for each layer instead of three. The
weights themselves are left alone, since merging and unmerging in place drifts. Only float32 is merged. bfloat16 would
round away the small changes that RL makes, and the model that samples would no longer be the policy.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from algorithms.models.cpu_matmul import matmul_for_decoding


@contextlib.contextmanager
def merged_lora(model: Any, rows: int) -> Iterator[None]:
    """Within the block, run the model in inference mode, with LoRA merged into a copy of its float32 weights.

    `rows` is the batch size for which the matmuls are prepared. A vision tower is left as it is, since the update reads
    the features that it computes here.
    """
    with contextlib.ExitStack() as stack:
        for layer in _outermost_linear_layers(nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])):
            base: Any = layer.get_base_layer() if isinstance(layer, lora.Linear) else layer
            is_plain = type(base) in (nn.Linear, Conv1D) and base.weight.dtype == torch.float32
            if is_plain and (weight := _weight_of(layer, base)) is not None:
                stack.enter_context(_replacing_forward(layer, matmul_for_decoding(weight, base.bias, rows)))
        with torch.inference_mode():
            yield


def fuse_lora_addition(model: nn.Module) -> None:
    """Patch the model's LoRA layers to add the adapter's output inside its matmul.

    PEFT scales and then adds, which writes two more full-width tensors.
    """
    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant:
            layer.forward = functools.partial(_adapted_linear, layer)


def _adapted_linear(layer: Any, inputs: Tensor) -> Tensor:
    result: Tensor = layer.base_layer(inputs)
    if layer.disable_adapters:
        return result
    down, up = (factor["default"].weight.to(result.dtype) for factor in (layer.lora_A, layer.lora_B))
    thin = nn.functional.linear(inputs.flatten(0, -2), down) * layer.scaling["default"]
    return torch.addmm(result.flatten(0, -2), thin, up.T).view_as(result)


def _outermost_linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, lora.LoraLayer | nn.Linear | Conv1D):
            yield child
        else:
            yield from _outermost_linear_layers(child)


def _weight_of(layer: Any, base: Any) -> Tensor | None:
    """Return a linear layer's weight as [out, in], with any LoRA adapter merged into a copy. None for DoRA."""
    weight: Tensor = base.weight.T if isinstance(base, Conv1D) else base.weight
    if layer is base:
        return weight
    if layer.lora_variant:
        return None
    return weight.addmm(layer.lora_B["default"].weight, layer.lora_A["default"].weight, alpha=layer.scaling["default"])


@contextlib.contextmanager
def _replacing_forward(layer: nn.Module, forward: Any) -> Iterator[None]:
    before = layer.forward
    layer.forward = forward
    try:
        yield
    finally:
        layer.forward = before
