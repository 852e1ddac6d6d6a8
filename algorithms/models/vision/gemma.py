"""Gemma 3, which scales every image to one size, and whose image tokens attend to each other both ways."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from algorithms.images.prompt_format import Expansion, ImageFormat
from algorithms.images.tokens import ImageTokens
from algorithms.models.vision.vision import Vision


class GemmaFormat(ImageFormat):
    """Writes the same number of tokens for every image, in a paragraph of their own."""

    in_template = "<start_of_image>"
    image_token = "<image_soft_token>"

    def expansion(self, width: int, height: int) -> Expansion:
        length = self.settings.get("image_seq_length", 256)
        return Expansion(f"\n\n<start_of_image>{self.image_token * length}<end_of_image>\n\n", 1, length)

    def problem(self) -> str | None:
        return "Pan and scan is not supported, so switch it off." if self.processor.do_pan_and_scan else None


class GemmaVision(Vision):
    """Feeds images to Gemma 3. It makes its attention mask from `token_type_ids`, and without them a causal one."""

    tower = ("vision_tower", "multi_modal_projector")
    attends_both_ways = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.unsampled_ids |= {model.config.boi_token_index}  # vLLM takes this one for an image

    def run_tower(self, pixels: dict[str, Tensor]) -> Tensor:
        values = pixels["pixel_values"].to(self.model.dtype)
        features: Tensor = self.model.base_model.get_image_features(values, return_dict=True).pooler_output
        return features

    def as_tower_output(self, features: list[Tensor]) -> Any:
        return BaseModelOutputWithPooling(pooler_output=torch.cat(features))

    def beside_the_ids(self, ids: Tensor, images: list[ImageTokens]) -> dict[str, Tensor]:
        return {"token_type_ids": (ids == self.placeholder).long()}

    @property
    def patches_per_token(self) -> float:
        config = self.model.config
        per_image = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
        return float(per_image / config.mm_tokens_per_image)
