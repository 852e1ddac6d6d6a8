"""Recognise models with the dense decoder layer of Llama, Qwen2, Qwen3 and Mistral, and access that layer's parts."""

from typing import Any, NamedTuple

from peft.tuners import lora
from torch import Tensor, nn

from algorithms.models.attention import Layout

LAYERS = {"LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "MistralDecoderLayer"}
LAYERS |= {"Qwen2_5_VLDecoderLayer", "Qwen3VLTextDecoderLayer"}  # their M-RoPE is all in the tables that a layer gets
STATIC_ROPE = {"default", "linear", "llama3", "yarn"}  # other RoPE types read the largest position on the host


class Projections(NamedTuple):
    """A layer's linear modules, grouped by the input that they share."""

    qkv: list[Any]
    output: list[Any]
    gate_up: list[Any]
    down: list[Any]


class Adapter(NamedTuple):
    """The two matrices and the scale of one linear module's LoRA adapter."""

    down: Tensor  # LoRA's A, [rank, in]
    up: Tensor  # LoRA's B, [out, rank]
    scale: float


def is_dense(model: Any) -> bool:
    """Whether our own layers can run this transformers model. They cannot run DoRA or quantised weights."""
    layers = getattr(model.get_decoder(), "layers", None)
    if not layers or any(type(layer).__name__ not in LAYERS for layer in layers):
        return False
    config = model.config.get_text_config()
    return (
        all(type(layer).__module__.startswith("transformers.models.") for layer in layers)
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in STATIC_ROPE
        and all(_is_plain(linear) for layer in layers for group in projections(layer) for linear in group)
    )


def projections(layer: Any) -> Projections:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return Projections(qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj])


def base_of(linear: Any) -> Any:
    """Return the linear module under a LoRA wrapper, or the module itself if it is not wrapped."""
    return linear.base_layer if type(linear) is lora.Linear else linear


def adapter_of(linear: Any) -> Adapter | None:
    """Return a linear module's LoRA adapter, or None if it has none or adapters are disabled."""
    if type(linear) is not lora.Linear or linear.disable_adapters:
        return None
    return Adapter(linear.lora_A["default"].weight, linear.lora_B["default"].weight, linear.scaling["default"])


def rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    """Apply a transformers RMSNorm module in one kernel, where its own forward pass takes eight."""
    return nn.functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def attend(layout: Layout, attention: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute a layer's attention through `layout`. The inputs and the result are [tokens, heads, head_dim]."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return layout.attend(attention, query, key, value, attention.scaling).squeeze(0)


def _is_plain(linear: Any) -> bool:
    return type(base_of(linear)) is nn.Linear and not getattr(linear, "lora_variant", None)
