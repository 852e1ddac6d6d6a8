"""Feed images to a vision-language model, from features that its vision tower has computed beforehand."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from algorithms.images.tokens import ImageTokens, has_images, image_spans, with_placeholders
from algorithms.models.inputs import Rows, TextInputs
from rewards.errors import RunError

Encode = Callable[[list[ImageTokens]], list[Tensor]]
"""Gives each image's features as [levels, tokens, width]. Without images it may give some that count for nothing."""


class Vision(TextInputs):
    """Builds the forward pass's inputs for a model that sees. Each family's subclass says what its model takes.

    transformers' own forward pass merges the features into the text, so only the tower's call is taken out of it.
    """

    tower: ClassVar[tuple[str, ...]]  # the modules of the base model that turn pixels into features
    attends_both_ways: ClassVar[bool] = False  # whether an image's tokens also see those after them
    encode: Encode

    def __init__(self, model: Any) -> None:
        """`model` is the transformers model, without PEFT's wrapper. Set `encode` before the first image."""
        self.model = model
        self.placeholder = model.config.image_token_id
        self.is_trained = any(weight.requires_grad for module in self.modules for weight in module.parameters())
        video = getattr(model.config, "video_token_id", None)
        vocabulary = range(model.config.get_text_config().vocab_size)
        self.unsampled_ids = frozenset(token for token in (self.placeholder, video) if token and token in vocabulary)

    @property
    def modules(self) -> list[Any]:
        """The vision tower and the connector between it and the language model."""
        return [getattr(self.model.base_model, name) for name in self.tower]

    def run_tower(self, pixels: dict[str, Tensor]) -> Tensor:
        """The features [levels, tokens, width] of one image, from the image processor's output."""
        raise NotImplementedError

    def as_tower_output(self, features: list[Tensor]) -> Any:
        """Several images' features in the form in which the model's own `get_image_features` returns them."""
        return BaseModelOutputWithPooling(pooler_output=[levels[0] for levels in features])

    def beside_the_ids(self, ids: Tensor, images: list[ImageTokens]) -> dict[str, Tensor]:
        """Further inputs that say where the images are among `ids`, which hold the model's placeholder token."""
        return {}

    @property
    def patches_per_token(self) -> float:
        """How many of the tower's patches make one image token of the language model."""
        raise NotImplementedError

    @property
    def feature_levels(self) -> int:
        """How many vectors the tower gives for each image token."""
        return 1

    def of(self, rows: Rows, device: torch.device, padding_side: str = "right") -> dict[str, Any]:
        if not any(map(has_images, rows)):
            return super().of(rows, device, padding_side)
        if any(self.placeholder in row for row in rows):
            raise RunError("A text holds the model's image token, which only an image may bring. Remove it.")
        images = [span.image for row in rows for span in image_spans(row)]
        inputs = super().of([with_placeholders(row, self.placeholder) for row in rows], device, padding_side)
        features = {"image": self.as_tower_output(self.encode(images))}
        return inputs | self.beside_the_ids(inputs["input_ids"], images) | {"mm_encoder_outputs": features}

    def gradient_anchor(self, rows: Rows) -> Tensor | float:
        if not (self.is_trained and torch.is_grad_enabled()) or any(map(has_images, rows)):
            return 0.0
        [blank] = self.encode([])
        return 0 * blank.sum()
