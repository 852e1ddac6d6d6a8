"""The vision tower in a rehearsal. Its own code needs the values of its inputs, so the plan's figures stand in."""

from collections.abc import Iterable

import torch
from torch import Tensor

from algorithms.images.prompt_format import ImageFormat
from algorithms.images.tokens import ImageTokens
from algorithms.models.vision.encoder import ImageEncoder
from algorithms.models.vision.vision import Vision
from algorithms.rehearsal.meta_gpu import META
from algorithms.rehearsal.records import Order


class AbsentTower(ImageEncoder):
    """Gives features of the right shape on a simulated GPU, and takes the memory that is planned for the tower."""

    def __init__(self, order: Order, vision: Vision, image_format: ImageFormat | None) -> None:
        super().__init__(vision, image_format)
        self.order = order

    def computed(self, images: Iterable[ImageTokens | None]) -> Iterable[Tensor]:
        return [self._features(image.size if image else 1) for image in images]

    def _features(self, tokens: int) -> Tensor:
        vision = self.vision
        torch.empty(int(self.order.tower_bytes), dtype=torch.uint8, device=META)
        width = vision.model.config.get_text_config().hidden_size
        features = torch.empty(vision.feature_levels, tokens, width, dtype=vision.model.dtype, device=META)
        if not (vision.is_trained and torch.is_grad_enabled()):
            return features
        weights = [weight for module in vision.modules for weight in module.parameters() if weight.requires_grad]
        kept = features.new_empty(int(self.order.kept_tower_bytes) // features.element_size())
        return features + torch.stack([weight.sum() for weight in weights]).sum() * kept[0]
