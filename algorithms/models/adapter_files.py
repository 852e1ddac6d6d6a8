"""Load a folder of PEFT adapters so that all its weights apply. PEFT itself skips those that it finds no layer for.

The usual cause is a model that wraps its language model, as Qwen3.5 does. On text we train the inner one alone, whose
layers are model.layers. With images, and in servers and other trainers, they are model.language_model.layers.
"""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from algorithms.models.vision.families import auto_class


def empty_model(base: str | Path, trust_remote_code: bool, *, as_named: bool = False) -> Any:
    """Build a causal language model from its config on the meta device, without weights.

    With `as_named`, build the class that config.json names, which may wrap the language model.
    """
    config = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    named = getattr(transformers, (config.architectures or [""])[0], None) if as_named else None
    with torch.device("meta"):
        return (
            named(config)
            if named
            else auto_class(config, "off").from_config(config, trust_remote_code=trust_remote_code)
        )


def with_adapters(model: Any, adapter: str, device: str = "cpu") -> Any:
    """Return `model` with a folder's adapters loaded. They may be named for a language model or for its wrapper."""
    config, mapping = _settings(model, adapter)
    return PeftModel.from_pretrained(model, adapter, config=config, torch_device=device, key_mapping=mapping)


def misfit(model: Any, adapter: str) -> str | None:
    """Return why the adapters do not fit `model`, or None if they do.

    Raises if a weight has the wrong shape. The check adds adapter layers to `model`.
    """
    config, mapping = _settings(model, adapter)
    config.init_lora_weights = True  # other initialisations, such as PiSSA, would read the base's weights
    parts = tuple(f"base_model.model.{name}." for name, _ in model.named_modules() if name.count(".") == 1)
    with warnings.catch_warnings(action="ignore"):  # torch warns that copying to the meta device does nothing
        with torch.device("meta"):
            adapted = get_peft_model(model, config)
        result = adapted.load_adapter(adapter, "default", torch_device="cpu", key_mapping=mapping)
    # Weights for a part that the model lacks altogether, such as a vision tower, are no misfit.
    if strays := [name for name in result.unexpected_keys if name.startswith(parts)]:
        return f"it has no layer for {strays[0]}"
    return f"they have no weight for {result.missing_keys[0]}" if result.missing_keys else None


def add_the_wrappers_names(adapter: Path, base: str, trust_remote_code: bool) -> None:
    """Rewrite saved adapters so that they load onto both the language model and the model that wraps it.

    Each weight is stored under both of its names. Nothing changes unless the base's config.json names a wrapper.
    """
    inner, outer = (empty_model(base, trust_remote_code, as_named=named) for named in (False, True))
    ours, theirs = (f"base_model.model.{_path_of_the_decoder(model)}." for model in (inner, outer))
    if ours != theirs:
        file = adapter / "adapter_model.safetensors"
        weights = load_file(file)
        twins = {name.replace(ours, theirs, 1): weight for name, weight in weights.items()}
        save_file({name: weight.clone() for name, weight in (weights | twins).items()}, file, {"format": "pt"})
        config = PeftConfig.from_pretrained(str(adapter))
        _shorten_targets(config, f"{_path_of_the_decoder(inner)}.")
        config.save_pretrained(str(adapter))


def _settings(model: Any, adapter: str) -> tuple[Any, dict[str, str] | None]:
    """Return the adapters' PEFT config, adjusted to `model`, and the key mapping that renames their weights, if any."""
    config = PeftConfig.from_pretrained(adapter)
    if hasattr(model.base_model, "language_model"):
        if isinstance(targets := getattr(config, "target_modules", None), set | list):
            config.target_modules = {re.sub(r"^model\.layers\.", "layers.", name) for name in targets}
        return config, {r"^model\.(layers|embed_tokens)\.": r"model.language_model.\1."}
    if hasattr(model.base_model, "text_model"):
        return config, None
    _shorten_targets(config, "model.language_model.")
    return config, {r"^model\.language_model\.": "model."}


def _shorten_targets(config: Any, prefix: str) -> None:
    """Strip the wrapper's prefix from a PEFT config's target modules and its rank and alpha patterns.

    PEFT matches a target against the end of a layer's name, so the shortened target fits both models.
    """
    targets = getattr(config, "target_modules", None)
    if isinstance(targets, set | list):
        config.target_modules = {name.removeprefix(prefix) for name in targets}
    elif isinstance(targets, str):
        config.target_modules = re.sub(r"(\\?\.)?language_model", "", targets)
    for name in ("rank_pattern", "alpha_pattern"):
        if patterns := getattr(config, name, None):
            shortened = {re.sub(r"^\^?(model\\?\.)?language_model\\?\.", "", k): v for k, v in patterns.items()}
            setattr(config, name, shortened)


def _path_of_the_decoder(model: Any) -> str:
    decoder = model.get_decoder()
    return str(next(name for name, module in model.named_modules() if module is decoder))
