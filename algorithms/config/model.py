"""The `model` settings: which model to train, its tokenizer, its precision and its LoRA adapters."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt

from algorithms.config.usage import OF_THE_VISION
from rewards.setting_marks import (
    FILE,
    RESUMABLE,
    SELECTS_CONTENT,
    Automatic,
    UsedIf,
)

VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the LoRA ranks that vLLM can reserve memory for
VLLM_LORA_MODELS = ("llama", "mistral", "qwen2", "qwen3")  # model types for which vLLM is known to load adapters
_WITH_ADAPTERS = UsedIf(lambda run: run.model.lora.r)


@dataclass
class LoraConfig:
    """The `model.lora` settings: the rank, scale and placement of LoRA adapters."""

    r: Annotated[int, Ge(0)] = 0
    """Rank of the LoRA adapters. 0 trains all weights instead."""
    alpha: Annotated[float, Gt(0), _WITH_ADAPTERS] = 32.0
    """LoRA adapters are scaled by alpha / r."""
    target_modules: Annotated[list[str] | None, _WITH_ADAPTERS] = None
    """Layers that get LoRA adapters, or a mixture's `experts` and `router`. null: all these but the output head."""
    dropout: Annotated[float, Ge(0), Lt(1), _WITH_ADAPTERS] = 0.0
    """Dropout on the LoRA adapters' inputs. Only for algo=sft."""
    use_rslora: Annotated[bool, _WITH_ADAPTERS] = False
    """Scale the adapters by alpha / sqrt(r), and not by alpha / r (rsLoRA)."""
    use_dora: Annotated[bool, _WITH_ADAPTERS] = False
    """Learn each weight's magnitude apart from its direction (DoRA)."""


@dataclass
class ModelConfig:
    """The `model` settings: where the policy and its tokenizer come from, and how they are loaded."""

    path: Annotated[str, FILE] = "???"
    """The model to start from: a Hub name, a local folder, or a run."""
    revision: Annotated[str, SELECTS_CONTENT] = "main"
    """The model's branch, tag or commit on the Hub. A run pins the commit."""
    tokenizer: Annotated[str | None, FILE] = None
    """A Hub name or folder to take the tokenizer from. null: the model's own."""
    tokenizer_kwargs: dict[str, Any] = field(default_factory=dict)
    """Options for AutoTokenizer.from_pretrained, as +model.tokenizer_kwargs.NAME=VALUE."""
    chat_template: str | None = None
    """The chat template, as Jinja text or a .jinja file. null: the tokenizer's own, if it has one. '': plain text."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, as +model.chat_template_kwargs.enable_thinking=false."""
    stop_tokens: list[str] = field(default_factory=list)
    """Tokens that end a completion besides those that the model declares. The plan adds a teacher's stop tokens."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    trust_auxiliary_code: Annotated[bool, RESUMABLE] = False
    """Run the Python code that comes with a teacher, a named reference or a reconstructor."""
    dtype: Annotated[str, Literal["auto", "float32", "bfloat16"], Automatic()] = "auto"
    """The model's precision. auto: bfloat16 on GPUs that have it, else float32. The optimiser keeps float32 weights."""
    quantization: Annotated[str | None, Literal["4bit", "8bit"]] = None
    """Quantise the frozen base model under LoRA with bitsandbytes (4bit is NF4)."""
    vision: Annotated[str, Literal["auto", "off", "frozen", "trained"], Automatic(OF_THE_VISION)] = "auto"
    """The vision tower. auto: frozen if the model has one and the run may meet images, else off (text alone)."""
    image_processor_kwargs: Annotated[dict[str, Any], UsedIf(lambda run: run.model.sees)] = field(default_factory=dict)
    """Options for the image processor, as +model.image_processor_kwargs.max_pixels=401408."""
    shared_prefix: Annotated[bool, RESUMABLE] = True
    """Run each prompt once for all its completions, where the architecture allows."""
    lora: LoraConfig = field(default_factory=LoraConfig)

    @property
    def sees(self) -> bool:
        """Whether the model is loaded with its vision tower, and so can read images."""
        return self.vision in ("frozen", "trained")

    @property
    def for_an_auxiliary_model(self) -> "ModelConfig":
        """The settings for loading an auxiliary model, such as a teacher or a named reference.

        They have no extra stop tokens, and trust remote code only by `trust_auxiliary_code`: trust in the policy's code
        does not extend to another model's.
        """
        return replace(self, trust_remote_code=self.trust_auxiliary_code, stop_tokens=[])

    def served_lora_rank(self, model_type: str) -> int | None:
        """The LoRA rank that a vLLM server reserves, or None if the server must be sent merged weights."""
        on_embeddings = any(re.search("embed|wte|wpe", name) for name in self.lora.target_modules or ())
        if (
            not self.lora.r
            or self.lora.use_dora
            or self.quantization
            or on_embeddings
            or model_type not in VLLM_LORA_MODELS
        ):
            return None
        return next((rank for rank in VLLM_LORA_RANKS if rank >= self.lora.r), None)

    def precision(self, has_bfloat16: bool) -> str:
        """Resolve `model.dtype` to a dtype's name for a device. The plan stores the result, so no job sees auto."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if has_bfloat16 else "float32"
