"""Which architectures can share a prompt or pack sequences, judged from the config alone."""

from typing import Any

from algorithms.models.recurrent.delta_net import has_delta_layers
from algorithms.models.vision.families import VISIONS

_RECURRENT_KEYS = ("mamba_d_state", "ssm_state_size", "state_size", "lru_width", "linear_conv_kernel_dim")
_WINDOWED_LAYERS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


def obstacle_to_sharing(model_config: Any, max_length: int, *, sees: bool = False) -> str | None:
    """Why this model's completions cannot share a prompt, or None if they can. With `sees`, it reads images."""
    config = model_config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        return "it soft-caps attention scores"
    if sees and VISIONS[model_config.model_type].attends_both_ways:
        return "its image tokens attend both ways"
    if has_delta_layers(model_config):
        return None
    if obstacle := obstacle_to_packing(model_config):
        return obstacle
    for layer in sorted(_special_layers(config)):
        window = getattr(config, _WINDOWED_LAYERS[layer], None)
        if window and window < max_length:
            return f"its attention window of {window} tokens is shorter than prompt and completion"
    return None


def obstacle_to_packing(model_config: Any) -> str | None:
    """Why positions and an attention mask would not keep several sequences in one row apart, or None if they would."""
    config = model_config.get_text_config()
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        return "it biases attention by distance (ALiBi)"
    # A config may have the settings of recurrent layers and list none, as that of Granite 4.0 350M does.
    may_recur = _special_layers(config) and any(getattr(config, key, None) for key in _RECURRENT_KEYS)
    if may_recur or _special_layers(config) - _WINDOWED_LAYERS.keys():
        return "it has recurrent or other special layers"
    return None


def _special_layers(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ["sliding_attention"]) - {"full_attention"}
