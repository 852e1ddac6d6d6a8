"""Qwen2.5-VL, Qwen3-VL and Qwen3.5, which keep an image's shape, and give each token three positions (M-RoPE).

A text token has one position three times. An image's token has the image's, plus 0, its row and its column. The text
goes on after the largest, so an image takes fewer positions than it has tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from algorithms.images.prompt_format import Expansion, ImageFormat
from algorithms.images.store import BadImage
from algorithms.images.tokens import ImageTokens, has_images, image_spans
from algorithms.models.packing import PackedRow
from algorithms.models.vision.vision import Vision
from algorithms.system.transfers import upload

MOST_ASPECT = 200


class QwenFormat(ImageFormat):
    """Writes a token for each square of patches, after scaling the image to within the processor's limits on pixels."""

    in_template = "<|vision_start|><|image_pad|><|vision_end|>"
    image_token = "<|image_pad|>"

    def expansion(self, width: int, height: int) -> Expansion:
        if max(width, height) > MOST_ASPECT * min(width, height):
            raise BadImage(
                f"has {width}x{height} pixels, and this model takes no shape beyond {MOST_ASPECT}:1. Pad it."
            )
        processor = self.processor
        side = processor.patch_size * processor.merge_size
        height, width = smart_resize(height, width, side, processor.size.shortest_edge, processor.size.longest_edge)
        rows = height // side
        columns = width // side
        return Expansion(f"<|vision_start|>{self.image_token * rows * columns}<|vision_end|>", rows, columns)

    def problem(self) -> str | None:
        return None if self.processor.do_resize else "Images must be resized to whole patches, so leave do_resize on."


class QwenVision(Vision):
    """Feeds images to Qwen2.5-VL and Qwen3.5. Positions come from the model's own `get_rope_index`."""

    tower = ("visual",)

    def run_tower(self, pixels: dict[str, Tensor]) -> Tensor:
        return torch.stack(self.model.base_model.get_image_features(**pixels, return_dict=True).pooler_output)

    def beside_the_ids(self, ids: Tensor, images: list[ImageTokens]) -> dict[str, Tensor]:
        types = (ids == self.placeholder).long()
        return {"mm_token_type_ids": types, "image_grid_thw": upload(self._grids(images), ids.device)}

    @property
    def patches_per_token(self) -> float:
        return float(self.model.config.vision_config.spatial_merge_size**2)

    def of(self, rows: Sequence[Sequence[int]], device: torch.device, padding_side: str = "right") -> dict[str, Any]:
        self.model.base_model.rope_deltas = None  # transformers would go on from the last batch that had images
        return super().of(rows, device, padding_side)

    def positions(self, tokens: Sequence[int]) -> Tensor:
        if not has_images(tokens):
            return torch.arange(len(tokens)).expand(3, 1, -1)
        types = torch.tensor([[token < 0 for token in tokens]], dtype=torch.long)
        grids = self._grids([span.image for span in image_spans(tokens)])
        positions: Tensor = self.model.base_model.get_rope_index(types, types, image_grid_thw=grids)[0]
        return positions

    def packed_positions(self, row: PackedRow) -> Tensor:
        pieces = []
        following: dict[int, int] = {}  # the position after each segment
        for number, (segment, path) in enumerate(zip(row.segments, row.paths, strict=True)):
            tokens = row.tokens[segment.start : segment.stop]
            start = following[path[-2]] if path[1:] else 0
            pieces.append(start + self.positions(tokens))
            following[number] = start + len(tokens) + self.position_shift(tokens)
        return torch.cat(pieces, dim=-1)

    def position_shift(self, tokens: Sequence[int]) -> int:
        return sum(max(image.rows, image.columns) - image.size for image, *_ in image_spans(tokens))

    def _grids(self, images: list[ImageTokens]) -> Tensor:
        """Each image's frames, and its rows and columns of patches."""
        merge = self.model.config.vision_config.spatial_merge_size
        return torch.tensor([[1, image.rows * merge, image.columns * merge] for image in images])


class DeepStackVision(QwenVision):
    """Feeds images to Qwen3-VL, whose first layers each add the features of another depth of the tower."""

    def run_tower(self, pixels: dict[str, Tensor]) -> Tensor:
        found = self.model.base_model.get_image_features(**pixels, return_dict=True)
        return torch.stack([features for [features] in (found.pooler_output, *found.deepstack_features)])

    def as_tower_output(self, features: list[Tensor]) -> Any:
        output = super().as_tower_output(features)
        output.deepstack_features = [*zip(*(levels[1:] for levels in features), strict=True)]
        return output

    @property
    def feature_levels(self) -> int:
        return 1 + len(self.model.config.vision_config.deepstack_visual_indexes)
