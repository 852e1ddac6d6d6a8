"""Find a model's shape and weight counts by building it on the meta device, where weights take no memory."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoConfig

from algorithms.config.job import ZERO_BUCKET
from algorithms.config.model import ModelConfig
from algorithms.models.dense.family import is_dense
from algorithms.models.experts import bare_parameters, experts_by_layer, has_usual_layout
from algorithms.models.loading import add_adapters, decoder_layers, freeze_the_tower
from algorithms.models.recurrent.delta_net import delta_layers
from algorithms.models.vision.families import VISIONS, auto_class
from algorithms.models.vision.vision import Vision
from algorithms.system.importing import peft_without_bitsandbytes
from rewards.errors import InputError, describe


@dataclass(frozen=True)
class TowerShape:
    """The shape of a vision tower, with its connector to the language model."""

    parameters: int
    layers: int
    hidden: int
    mlp_width: int
    patches_per_token: float  # that the tower reads for each image token of the language model
    feature_levels: int  # the vectors that it gives for each image token
    geometry: tuple[Any, ...]  # equal for two models that make the same tokens of the same pixels


@dataclass(frozen=True)
class Architecture:
    """The shape and weight counts of a causal language model, from which its memory and speed are estimated."""

    config: Any  # transformers' config
    parameters: int
    active_parameters: int  # the weights that multiply each token: no embeddings, and only its active experts
    trained: int  # the weights that are trained: all of them, or the adapters'
    largest_trained: int  # the weights in the largest trained tensor
    oversized: int  # trained weights in tensors that exceed ZeRO's bucket, as stacked experts do; embeddings aside
    quantizable: int  # the weights of linear layers, the output head aside
    outer: int  # the weights outside the layers: embeddings, output head and last norm
    largest_layer: int  # the weights of the largest decoder layer, adapters aside
    layers: int
    hidden: int
    heads: int
    key_heads: int
    query_width: int  # the number of query heads times their size
    key_width: int  # the number of key-value heads times their size
    mlp_width: int  # the MLP's inner width for one token, summed over the active experts
    mlp_tensors: int  # how many tensors of `mlp_width` a layer keeps for the backward pass
    normed_width: int  # the values of one token that a layer's norms read, those of queries and keys included
    scales_in_float32: bool  # whether its norms apply their weights before they round, as Gemma's and Qwen3.5's do
    active_experts: int  # how many experts each token is sent to
    experts: int  # how many experts a layer has
    expert_layers: tuple[int, ...]
    adapted_experts: int  # the weights of the experts that have adapters
    has_usual_experts: bool  # whether algorithms/models/experts.py knows the layout of the adapted experts
    is_dense: bool  # whether algorithms/models/dense can run the model
    vocabulary: int
    context: int | None  # the most tokens of a sequence, if the model's config says
    recurrent_layers: int = 0  # those of `layers` that are gated DeltaNets, and keep a state in place of keys
    recurrent_values: int = 0  # in one such layer's state of one sequence
    recurrent_width: int = 0  # of one such layer's queries, keys and values together
    tower: TowerShape | None = None  # None unless the model is loaded with its vision tower

    def splits_over(self, gpus: int) -> bool:
        """Whether vLLM's tensor parallelism can split the model's heads and MLP evenly over this many GPUs.

        Either each GPU gets several key-value heads, or each key-value head goes to several GPUs.
        """
        has_even_heads = not (self.heads % gpus or (self.key_heads % gpus and gpus % self.key_heads))
        return has_even_heads and not self.mlp_width % gpus


@functools.cache
def known_models() -> dict[str, Any]:
    """The entries of known_models.yaml by Hub name, with which a model can be planned without its files."""
    models: dict[str, Any] = yaml.safe_load(Path(__file__).with_name("known_models.yaml").read_bytes())
    return models


def inspect_model(model: ModelConfig, folder: Path | None, key: str = "model.path") -> Architecture:
    """Find a model's shape with its adapters, without loading weights. Without a folder, use known_models.yaml.

    `key` is the setting that names the model, for error messages.
    """
    try:
        if folder is None:
            config = AutoConfig.for_model(**copy.deepcopy(known_models()[model.path]["config"]))
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        with torch.device("meta"):
            network = auto_class(config, model.vision).from_config(config, trust_remote_code=model.trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            switch = "trust_remote_code" if key == "model.path" else "trust_auxiliary_code"
            raise InputError(
                f"The model of {key} brings its own code. Read it, then set model.{switch}=true."
            ) from error
        raise InputError(f"{key} is not a causal language model: {describe(error):.200}") from error
    freeze_the_tower(network, model.vision)
    vision = VISIONS[config.model_type](network) if network.config.model_type in VISIONS else None
    tower = _tower_shape(vision) if vision else None
    of_the_tower = {module for part in vision.modules for module in part.modules()} if vision else set()
    recurrent = delta_layers(network)
    head = network.get_output_embeddings()
    layers = {
        name: m for name, m in network.named_modules() if type(m).__name__ in ("Linear", "Conv1D") and m is not head
    }
    parameters = sum(weight.numel() for weight in network.parameters())
    by_layer = [sum(weight.numel() for weight in layer.parameters()) for layer in decoder_layers(network)]
    if model.lora.r:
        names = sorted({name.rpartition(".")[2] for name in layers})
        names += [part for part, found in bare_parameters(network).items() if found]
        modules = [name for name, _ in network.named_modules()] + [name for name, _ in network.named_parameters()]
        for target in model.lora.target_modules or ():
            # PEFT only complains if no target matches, so each is checked here.
            if not any(f".{name}".endswith(f".{target}") for name in modules + names):
                raise InputError(f"model.lora.target_modules has {target}, but the layers are {', '.join(names)}.")
        try:
            with torch.device("meta"), peft_without_bitsandbytes():
                add_adapters(network, model.lora, model.vision)
        except ValueError as error:
            raise InputError(f"model.lora cannot be applied: {describe(error):.200}") from error
    trained = [weight.numel() for weight in network.parameters() if weight.requires_grad]
    routed = experts_by_layer(network)
    adapted = [layer.stack for layer in routed.values() if layer.module is not layer.stack]

    text = config.get_text_config()

    def first(*names: str) -> Any:
        """The first of these attributes that the text config sets. Of a list of values, the largest."""
        found = (getattr(text, name, None) for name in names)
        return next((max(value) if isinstance(value, list) else value for value in found if value), None)

    heads = first("num_attention_heads") or 1
    head_size = first("head_dim") or text.hidden_size // heads
    key_heads = first("num_key_value_heads") or heads
    experts = first("num_experts_per_tok") or 0
    mlp = first(*(["moe_intermediate_size"] if experts else []), "intermediate_size", "n_inner", "ffn_dim")
    quantizable = sum(layer.weight.numel() for layer in layers.values())
    for_text = sum(layer.weight.numel() for layer in layers.values() if layer not in of_the_tower)
    stacked = sum(weight.numel() // layer.count for layer in routed.values() for weight in layer.stack.parameters())
    parts = [part for layer in decoder_layers(network)[-1:] for part in layer.children()]
    normed_width = text.hidden_size * (sum(type(part).__name__.endswith("Norm") for part in parts) or 2)
    if any(name.endswith(".q_norm") for name, module in network.named_modules() if module not in of_the_tower):
        normed_width += (heads + key_heads) * head_size
    return Architecture(
        config=config,
        parameters=parameters,
        active_parameters=for_text + experts * stacked + text.vocab_size * text.hidden_size,
        trained=sum(trained),
        largest_trained=max(trained),
        oversized=sum(size for size in trained if size > ZERO_BUCKET and size != head.weight.numel()),
        quantizable=quantizable,
        outer=parameters - sum(by_layer),
        largest_layer=max(by_layer, default=0),
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        heads=heads,
        key_heads=key_heads,
        query_width=heads * head_size,
        key_width=key_heads * head_size,
        mlp_width=(mlp or 4 * text.hidden_size) * max(experts, 1) + (first("shared_expert_intermediate_size") or 0),
        mlp_tensors=7 if first("activation_function", "hidden_act") == "gelu_new" else 4,  # GPT-2 spells its GELU out
        normed_width=normed_width,
        scales_in_float32=bool(recurrent) or text.model_type.startswith("gemma"),
        active_experts=experts,
        experts=max((layer.count for layer in routed.values()), default=0),
        expert_layers=tuple(routed),
        adapted_experts=sum(weight.numel() for stack in adapted for weight in stack.parameters()),
        has_usual_experts=all(has_usual_layout(stack, 2) for stack in adapted),
        is_dense=is_dense(network) and not model.quantization,
        vocabulary=text.vocab_size,
        context=first("max_position_embeddings"),
        recurrent_layers=len(recurrent),
        recurrent_values=max((one.num_v_heads * one.head_k_dim * one.head_v_dim for one in recurrent), default=0),
        recurrent_width=max((one.conv_dim for one in recurrent), default=0),
        tower=tower,
    )


def _tower_shape(vision: Vision) -> TowerShape:
    config = vision.model.config.vision_config
    return TowerShape(
        parameters=sum(weight.numel() for module in vision.modules for weight in module.parameters()),
        layers=getattr(config, "depth", None) or config.num_hidden_layers,
        hidden=config.hidden_size,
        mlp_width=config.intermediate_size,
        patches_per_token=vision.patches_per_token,
        feature_levels=vision.feature_levels,
        geometry=(
            vision.tower,
            vision.placeholder,
            config.patch_size,
            getattr(config, "image_size", 0),
            vision.patches_per_token,
        ),
    )
