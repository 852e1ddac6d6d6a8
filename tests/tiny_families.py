"""Tiny random models that see images or have recurrent layers, saved with the files of the real ones."""

import functools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny import SMALL, byte_tokenizer

ROPE = {"rope_type": "default", "rope_theta": 100.0}  # a low base, at which a wrong position shows
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
SIGLIP = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
QWEN_TOWER |= {"initializer_range": 0.2}
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
SEEING = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3")


def hybrid_settings(model_type, head_dim=16):
    """The settings that make a tiny model a hybrid: two recurrent layers around one of attention."""
    rope = ROPE | {"partial_rotary_factor": 0.5}
    if model_type != "qwen3_next":
        rope |= {"mrope_section": [head_dim // 8, head_dim // 16, head_dim // 16], "mrope_interleaved": True}
    settings = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    settings |= {"head_dim": head_dim, "linear_key_head_dim": head_dim, "linear_value_head_dim": head_dim}
    settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "rope_parameters": rope}
    return settings if model_type in ("qwen3_5", "qwen3_5_text") else settings | EXPERTS | SHARED_EXPERT


def with_a_long_memory(model):
    """Recurrent layers start out forgetting within a token, which would hide a wrong state."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4.0)
    return model


def tiny_hybrid(model_type="qwen3_5_text", head_dim=16, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SMALL | hybrid_settings(model_type, head_dim) | changes)
    return with_a_long_memory(AutoModelForCausalLM.from_config(config)).eval()


def save_seeing_model(folder, model_type="idefics3", head_dim=16, **changes):
    """A model of this family with its real chat template, a tokenizer of bytes, and its image processor's settings."""
    family = {"idefics3": _idefics, "smolvlm": _idefics, "gemma3": _gemma}.get(model_type, _qwen)
    text = SMALL | {"hidden_size": 4 * head_dim, "head_dim": head_dim, "rope_parameters": ROPE} | changes
    tokenizer, settings, image_processor, processor = family(model_type, text)
    settings["text_config"] |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings, tie_word_embeddings=False)
    model = with_a_long_memory(AutoModelForImageTextToText.from_config(config))
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # Gemma's starts at zero
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder)
    if model_type == "gemma3":  # the published checkpoints' names, which vLLM expects
        file = folder / "model.safetensors"
        named = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in load_file(file).items()}
        save_file(named, file, {"format": "pt"})
    tokenizer.save_pretrained(folder)
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor | scaling))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def _idefics(model_type, text):
    tokenizer = byte_tokenizer("smolvlm", eos="<end_of_utterance>")
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *tiles], special_tokens=True)
    settings = {"text_config": text | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 2}
    settings |= {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": None}
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[model_type]
    image_processor = {"image_processor_type": f"{name}ImageProcessor", "size": {"longest_edge": 32}}
    image_processor |= {"max_image_size": {"longest_edge": 16}}
    return tokenizer, settings, image_processor, {"image_seq_len": 4, "processor_class": f"{name}Processor"}


def _gemma(model_type, text):
    tokenizer = byte_tokenizer("gemma3", eos="<end_of_turn>", bos="<bos>")
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer.add_tokens([*names.values()], special_tokens=True)
    tokenizer.add_tokens(["\n" * count for count in range(1, 7)])  # vLLM looks these up
    tokenizer._set_model_specific_special_tokens(names)
    text = {name: value for name, value in text.items() if name != "rope_parameters"}
    text |= {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    settings = {"text_config": text, "vision_config": SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4}
    settings |= {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    image_processor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    return tokenizer, settings, image_processor, {"image_seq_length": 4, "processor_class": "Gemma3Processor"}


def _qwen(model_type, text):
    head_dim = text["head_dim"]
    tower = QWEN_TOWER | {"out_hidden_size": text["hidden_size"]}
    rope = ROPE | {"mrope_section": [head_dim // 4, head_dim // 8, head_dim // 8]}
    if model_type == "qwen2_5_vl":
        template = "qwen2_5_vl"
        text |= {"rope_parameters": rope}
        tower |= {"fullatt_block_indexes": [1], "window_size": 16}
    elif model_type.startswith("qwen3_vl"):
        template = "qwen3_vl"
        text |= {"rope_parameters": rope | {"mrope_interleaved": True}}
        text |= EXPERTS | {"norm_topk_prob": True} if "moe" in model_type else {}
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    else:
        template = "qwen3_5_nothink"
        text |= hybrid_settings(model_type, head_dim)
        tower |= {"num_position_embeddings": 16}
    tokenizer = byte_tokenizer(template)
    settings = {"text_config": text, "vision_config": tower}
    settings |= {name: tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    image_processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    image_processor |= {"temporal_patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    processor = "Qwen2_5_VLProcessor" if model_type == "qwen2_5_vl" else "Qwen3VLProcessor"
    return tokenizer, settings, image_processor, {"processor_class": processor}


def noise(seed, width=24, height=16):
    """An image of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


@functools.cache
def processor_of(folder):
    """transformers' own processor. Qwen's and SmolVLM's load one for videos too, which needs torchvision."""
    settings = json.loads(Path(folder, "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class").replace("SmolVLM", "Idefics3"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings)
