"""Idefics3 and SmolVLM, which cut an image into square tiles and add the whole image as one more."""

from torch import Tensor

from algorithms.images.prompt_format import Expansion, ImageFormat
from algorithms.models.vision.vision import Vision

_AROUND = "<fake_token_around_image>"


class IdeficsFormat(ImageFormat):
    """Writes each tile's tokens after a tag with its row and column, and then those of the whole image."""

    in_template = "<image>"
    image_token = "<image>"

    def expansion(self, width: int, height: int) -> Expansion:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width)
        length = self.settings.get("image_seq_len", 169)
        content = self.image_token * length
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{content}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        tiles = "".join(lines) + "\n" if lines else ""
        return Expansion(f"{tiles}{_AROUND}<global-img>{content}{_AROUND}", rows * columns + 1, length)

    def problem(self) -> str | None:
        processor = self.processor
        tile = processor.max_image_size["longest_edge"]
        if processor.do_image_splitting and (processor.size["longest_edge"] % tile or not processor.do_resize):
            return f"Images are cut into tiles of {tile} pixels, so resize them to a multiple of that."
        return None


class IdeficsVision(Vision):
    """Feeds images to Idefics3 and SmolVLM, whose image tokens have ordinary positions."""

    tower = ("vision_model", "connector")

    def run_tower(self, pixels: dict[str, Tensor]) -> Tensor:
        [features] = self.model.base_model.get_image_features(**pixels, return_dict=True).pooler_output
        return features.view(1, -1, features.size(-1))

    @property
    def patches_per_token(self) -> float:
        return float(self.model.config.scale_factor**2)
