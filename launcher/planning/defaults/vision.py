"""Decide whether a run loads its model's vision tower, which is the setting `model.vision`."""

from typing import Any

from algorithms.data.cache import Prepared
from algorithms.images.prompt_format import image_format_of
from algorithms.models.vision.families import NAMES, VISIONS, has_text_class
from launcher.config.schema import RunConfig
from launcher.planning.defaults.automatic import with_choice
from launcher.planning.inputs.architecture import Architecture
from rewards.errors import InputError

VISION = "model.vision"


def with_vision_of_the_model(config: RunConfig, model: Architecture) -> RunConfig:
    """Return the config with `model.vision` resolved, if the model's architecture alone decides it."""
    kind = model.config.model_type
    if kind not in VISIONS:
        if config.model.sees:
            raise InputError(
                f"{VISION}={config.model.vision} needs a model that sees images, and {config.model.path} is a {kind}. "
                f"Choose one of {NAMES}, or leave the setting out."
            )
        return with_choice(config, VISION, "off", "the model has no vision tower of a known family")
    if has_text_class(model.config):
        return config
    if config.model.vision == "off":
        raise InputError(f"A {kind} model cannot be loaded without its vision tower. Leave {VISION} out.")
    return with_choice(config, VISION, "frozen", "the model always has its vision tower")


def with_vision_of_the_task(config: RunConfig, tokenizer: Any, data: Prepared | None) -> RunConfig:
    """Return the config with `model.vision` resolved by whether the run may meet images.

    `tokenizer` and `data` are None where this machine lacks them.
    """
    if tokenizer and not image_format_of(tokenizer):
        if config.model.sees:
            raise InputError(
                f"{config.model.tokenizer or config.model.path} has no preprocessor_config.json of a known family "
                f"({NAMES}), which images need. Save the model's processor beside its tokenizer."
            )
        config = with_choice(config, VISION, "off", "the model has no image processor")
    if data and data.splits.statistics.images.count:
        return with_choice(config, VISION, "frozen", "the data has images")
    if config.envs:
        return with_choice(config, VISION, "frozen", "an environment may return images")
    return with_choice(config, VISION, "off", "the run has no images")
