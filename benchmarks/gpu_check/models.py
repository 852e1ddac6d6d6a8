"""Models with random weights, in the shapes of the presets."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check.setting import Setting
from benchmarks.workload import save_word_tokenizer
from launcher.planning.inputs.architecture import known_models

TOY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def random_model(setting: Setting, name: str, dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
    """A preset's architecture with these changes, and shrunk unless the setting has real shapes."""
    shape = known_models()[name]["config"]
    if shape["model_type"] == "qwen3_5":  # its language model, with one layer of each kind
        shape = shape["text_config"] | {"model_type": "qwen3_5_text", "full_attention_interval": 2}
    shape = shape | ({} if setting.real_shapes else TOY) | changes
    if shape["model_type"] == "gpt2":
        shape.pop("num_key_value_heads", None)
    config = AutoConfig.for_model(**shape | {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None})
    torch.manual_seed(0)
    with torch.device(setting.device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_with_words(model: Any, folder: Path) -> str:
    """Save it with a tokenizer of the words a to h, and return the overrides that name both."""
    model.save_pretrained(folder / "model")
    save_word_tokenizer(folder / "words")
    return f"model.path={folder / 'model'} model.tokenizer={folder / 'words'}"
