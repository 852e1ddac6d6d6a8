"""Yield the policy's weights as vLLM loads them. Under ZeRO-3 they are gathered, so every rank must iterate."""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from algorithms.models.policy import Policy
from algorithms.models.sharding import gathered

Weights = Iterator[tuple[str, Tensor]]


def merged_weights(policy: Policy) -> Weights:
    """Yield each weight as the model's checkpoint has it, with any adapter merged into a copy.

    A checkpoint may name a weight differently than the loaded model does, and have a tensor for each expert.
    """
    model = policy.language_model
    of_parameters = {
        (one.get_base_layer(), one.parameter_name): one for one in model.modules() if isinstance(one, ParamWrapper)
    }
    for name, weight in model.named_parameters():
        if "lora_" in name or ".original_module." in name:
            continue
        owner, _, rest = name.partition(".base_layer.")
        module, _, own_name = name.rpartition(".")
        layer = of_parameters.get((model.get_submodule(module), own_name))
        if layer is None and rest == "weight":
            layer = model.get_submodule(owner)
        with gathered(layer.parameters() if layer else [weight]):
            merged = _merged(weight, layer)
        plain_name = name.replace(".base_layer", "").replace(".modules_to_save.default", "")
        yield from revert_weight_conversion(model, {plain_name: merged}).items()


@torch.no_grad()
def _merged(weight: Any, layer: Any) -> Tensor:
    value: Tensor = weight.data
    if getattr(weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        value = dequantize_4bit(value, weight.quant_state)
    if not isinstance(layer, LoraLayer):
        return value
    if isinstance(layer, ParamWrapper):  # of experts or a router
        with_adapter: Tensor = value + layer.get_delta_weight("default")
        return with_adapter.to(value.dtype)
    variant = layer.lora_variant.get("default")  # DoRA
    merged: Tensor = (
        variant.merge_safe(layer, "default", value) if variant else value + layer.get_delta_weight("default")
    )
    return merged.to(value.dtype)


def adapter_weights(policy: Policy) -> Weights:
    """Yield the LoRA weights alone, under their names in PEFT's files."""
    for name, weight in policy.model.named_parameters():
        if "lora_" in name:
            with gathered([weight]):
                yield name.replace(".default.", "."), weight.data
