"""Load a model as the settings describe it: precision, quantisation, adapters and checkpointing."""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig as PeftLoraConfig
from peft import get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from algorithms.config.job import ModelFiles
from algorithms.config.model import LoraConfig, ModelConfig
from algorithms.images.prompt_format import image_format_of
from algorithms.images.store import ImageStore, temporary_store
from algorithms.models.adapter_files import with_adapters
from algorithms.models.experts import bare_parameters
from algorithms.models.vision.families import VISIONS, auto_class, load_image_format, save_the_processor, tower_pattern
from rewards.atomic_files import read_json
from rewards.errors import InputError

HOST = torch.device("cpu")


def load_tokenizer(folder: str, config: ModelConfig, images: ImageStore | None = None) -> Any:
    """Load a tokenizer with the configured chat template. Without a padding token, it pads with its EOS token.

    That of a model that sees gets its `image_format`, whose files are in `images`, or else in a temporary folder.
    """
    tokenizer = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=config.trust_remote_code, **config.tokenizer_kwargs
    )
    if config.vision != "off" and (found := load_image_format(folder, config, images or temporary_store())):
        tokenizer.image_format = found
        of_the_processor = read_json(Path(folder, "chat_template.json")) or {}
        tokenizer.chat_template = of_the_processor.get("chat_template", tokenizer.chat_template)
    if config.chat_template is not None:
        tokenizer.chat_template = config.chat_template or None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Write a tokenizer from `load_tokenizer` into `folder`, with its image processor if it has one."""
    tokenizer.save_pretrained(folder)
    if image_format_of(tokenizer):
        save_the_processor(Path(tokenizer.name_or_path), tokenizer, folder)


def load_base_model(config: ModelConfig, files: ModelFiles, device: torch.device, *, to_shard: bool = False) -> Any:
    """Load a causal language model without adapters, in the configured precision and quantisation.

    With `to_shard` the model stays on the host, where its files are memory-mapped, until ZeRO-3 shards it.
    """
    dtype = getattr(torch, config.dtype)
    device = HOST if to_shard else device
    options: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
    shape = _load_config(files.weights, config.trust_remote_code)
    if getattr(shape.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    if config.quantization == "4bit":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    elif config.quantization == "8bit":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    loader = auto_class(shape, config.vision)
    model = loader.from_pretrained(files.weights, config=shape, dtype=dtype, device_map={"": device}, **options)
    freeze_the_tower(model, config.vision)
    if getattr(model.config, "output_router_logits", False):  # it would compute a balancing loss at every token
        model.config.output_router_logits = False
    return model


def _load_config(folder: str, trust_remote_code: bool) -> Any:
    """Load a model's config as transformers' own class.

    A vLLM in this process registers its classes for some model types, such as Qwen3.5's, and transformers' models
    cannot be built from those.
    """
    found = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if type(found).__module__.startswith("vllm.") and found.model_type in CONFIG_MAPPING_NAMES:
        return getattr(transformers, CONFIG_MAPPING_NAMES[found.model_type]).from_pretrained(folder)
    return found


def freeze_the_tower(model: Any, vision: str) -> None:
    """Keep a model's vision tower from being trained, if the setting `model.vision` says so."""
    if vision == "frozen" and model.config.model_type in VISIONS:
        for module in VISIONS[model.config.model_type](model).modules:
            module.requires_grad_(False)


def switch_dropout_off(model: Any) -> Any:
    """Switch a model's dropout off and return the model. With dropout, two passes over one completion disagree."""
    model.eval()
    for module in model.modules():
        # On CPUs, a 4-bit layer in eval mode moves to a kernel that silently passes no gradient back.
        if type(module).__module__.startswith("bitsandbytes."):
            module.train()
    return model


def load_trainable_model(
    config: ModelConfig, files: ModelFiles, device: torch.device, seed: int, *, to_shard: bool = False
) -> Any:
    """Load the policy's model, with the saved adapters that `files` names, or new LoRA adapters, or none."""
    model = load_base_model(config, files, device, to_shard=to_shard)
    if files.adapter:  # saved adapters stay unmerged only for evaluation
        return with_adapters(model, files.adapter, str(model.device)).eval()
    if not config.lora.r:
        return model
    torch.manual_seed(seed)
    model = switch_dropout_off(add_adapters(model, config.lora, config.vision))
    # Saved adapters then name their base by its Hub name and commit, not by a folder in one user's cache.
    saved = model.peft_config["default"]
    saved.base_model_name_or_path = files.weights if files.pinned else config.path
    saved.revision = files.commit
    return model


def add_adapters(model: Any, lora: LoraConfig, vision: str = "off") -> Any:
    """Wrap a model in new LoRA adapters. Raises InputError if they target the output head.

    `vision` is the setting `model.vision`: a frozen vision tower gets none.
    """
    settings = PeftLoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        **_targets(model, lora),
        exclude_modules=tower_pattern(model.config)
        if vision == "frozen" and model.config.model_type in VISIONS
        else None,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),  # GPT-2's are transposed
    )
    adapted = get_peft_model(model, settings).eval()
    if hasattr(model.get_output_embeddings(), "lora_A"):
        raise InputError("model.lora.target_modules names the output head, which cannot have an adapter. Remove it.")
    return adapted


def _targets(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """Return the `target_modules` and `target_parameters` for PEFT's LoRA config.

    Experts and routers are bare parameters and not modules, so PEFT takes them in a separate list.
    """
    bare = {part: names for part, names in bare_parameters(model).items() if names}
    if not bare:
        return {"target_modules": lora.target_modules or "all-linear"}
    head = model.get_output_embeddings()
    # Each name includes its parent's, or PEFT would take a shared expert's gate_proj to mean the routed experts too.
    linear = {
        ".".join(name.split(".")[-2:])
        for name, m in model.named_modules()
        if isinstance(m, nn.Linear) and m is not head
    }
    wanted = lora.target_modules or [*sorted(linear), *bare]
    parameters = [name for part in wanted for name in bare.get(part, ())]
    if parameters and (lora.use_dora or lora.dropout):
        raise InputError(
            f"PEFT cannot apply model.lora.{'use_dora' if lora.use_dora else 'dropout'} to experts and routers. "
            "Switch it off, or adapt attention alone: model.lora.target_modules=[q_proj,k_proj,v_proj,o_proj]."
        )
    return {"target_modules": [name for name in wanted if name not in bare], "target_parameters": parameters or None}


def repeated_blocks(model: Any) -> list[Any]:
    """The layers of a transformers model and of any vision tower, which are checkpointed one by one."""
    classes = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return [layer for layer in model.modules() if type(layer).__name__ in classes]


def decoder_layers(model: Any) -> list[Any]:
    """The layers of a transformers model without those of a vision tower. ZeRO-3 shards them one by one."""
    of_the_decoder = set(model.get_decoder().modules())
    return [layer for layer in repeated_blocks(model) if layer in of_the_decoder]


def recompute_layers_in_backward(model: Any) -> None:
    """Enable gradient checkpointing of each layer. transformers' own needs train mode, and so dropout."""
    for layer in repeated_blocks(model):
        layer.forward = _checkpointed(layer.forward)


def _checkpointed(forward: Any) -> Any:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    return run


def stop_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """Return every token id that ends a completion, from the generation config, the model config and the tokenizer.

    Chat models often have two such ids, and the three sources need not agree.
    """
    ids: set[int] = set()
    for source in (model.generation_config, model.config.get_text_config(), tokenizer):
        declared = getattr(source, "eos_token_id", None)
        ids.update([declared] if isinstance(declared, int) else declared or ())
    return frozenset(ids)
