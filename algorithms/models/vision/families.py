"""Which models see images, and how to load the parts with which they do."""

from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from algorithms.config.model import ModelConfig
from algorithms.images.prompt_format import ImageFormat, image_format_of
from algorithms.images.store import ImageStore
from algorithms.models.vision.gemma import GemmaFormat, GemmaVision
from algorithms.models.vision.idefics import IdeficsFormat, IdeficsVision
from algorithms.models.vision.qwen import DeepStackVision, QwenFormat, QwenVision
from algorithms.models.vision.vision import Vision
from rewards.atomic_files import read_json, write_json
from rewards.errors import InputError, describe, suggest

NAMES = "SmolVLM, Idefics3, Qwen2.5-VL, Qwen3-VL, Qwen3.5 and Gemma 3"

VISIONS: dict[str, type[Vision]] = {  # by transformers' model type
    "gemma3": GemmaVision,
    "idefics3": IdeficsVision,
    "qwen2_5_vl": QwenVision,
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
    "qwen3_vl": DeepStackVision,
    "qwen3_vl_moe": DeepStackVision,
    "smolvlm": IdeficsVision,
}
FORMATS: dict[str, type[ImageFormat]] = {  # by the start of the image processor's class name
    "Gemma3": GemmaFormat,
    "Idefics3": IdeficsFormat,
    "Qwen2VL": QwenFormat,
    "Qwen2_5_VL": QwenFormat,
    "SmolVLM": IdeficsFormat,
}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def has_text_class(model_config: Any) -> bool:
    """Whether transformers can load this model as a causal language model, which needs no images."""
    return type(model_config) in MODEL_FOR_CAUSAL_LM_MAPPING


def auto_class(model_config: Any, vision: str = "frozen") -> Any:
    """The transformers class that loads a model: with its vision tower, unless the setting `model.vision` is off."""
    is_whole = model_config.model_type in VISIONS and (
        vision in ("frozen", "trained") or not has_text_class(model_config)
    )
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def tower_pattern(model_config: Any) -> str:
    """A regular expression for the names of all modules and weights in the vision tower."""
    return rf"(.*\.)?model\.({'|'.join(VISIONS[model_config.model_type].tower)})(\..*)?"


def load_image_format(folder: str, config: ModelConfig, store: ImageStore) -> ImageFormat | None:
    """Load the image processor in a model's folder. None if there is none of a known family."""
    settings = read_json(Path(folder, "processor_config.json")) or {}
    own = settings.get("image_processor") or read_json(Path(folder, "preprocessor_config.json")) or {}
    kind = FORMATS.get(str(own.get("image_processor_type")).partition("ImageProcessor")[0])
    if kind is None:
        return None
    options = config.image_processor_kwargs
    unusable = "The image processor cannot be used. {} See model.image_processor_kwargs."
    try:  # Always PIL's resizing, so that a run does not depend on whether torchvision is installed.
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
        found = kind(processor, settings, store)
        problem = found.problem()
        if not problem:
            found.expansion(64, 64)
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise InputError(unusable.format(f"With {options} it raises {describe(error):.200}.")) from error
    known = processor.valid_kwargs.__annotations__
    for name in options.keys() - known:
        raise InputError(f"model.image_processor_kwargs.{name} is no option of this model. {suggest(name, known):.200}")
    if problem:
        raise InputError(unusable.format(problem))
    return found


def save_the_processor(source: Path, tokenizer: Any, folder: Path) -> None:
    """Copy the processor's files in `source`, if any, beside a saved model, with the run's image settings."""
    for name in PROCESSOR_FILES:
        if settings := read_json(source / name):
            if image_format_of(tokenizer):
                settings.pop("image_processor", None)  # it would override the file that is saved below
            write_json(folder / name, settings)
    if image_format := image_format_of(tokenizer):
        image_format.processor.save_pretrained(folder)
