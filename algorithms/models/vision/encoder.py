"""Run a vision tower once for each image, however many completions and passes read that image."""

from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image
from torch import Tensor

from algorithms.config.job import IMAGE_CACHE_BYTES
from algorithms.images.prompt_format import ImageFormat
from algorithms.images.tokens import ImageTokens
from algorithms.models.vision.vision import Vision
from algorithms.system.transfers import upload
from rewards.errors import RunError

PREPARED_AT_ONCE = 8  # images that are decoded and scaled side by side


class ImageEncoder:
    """Computes images' features, and keeps a frozen tower's on the device for generation, reference and update.

    The tower takes one image a call, so an image's features never depend on its batch or on what the cache holds.
    """

    def __init__(self, vision: Vision, image_format: ImageFormat | None) -> None:
        self.vision = vision
        self.image_format = image_format
        self._kept: OrderedDict[ImageTokens, Tensor] = OrderedDict()  # the least recently used first
        self._kept_bytes = 0

    def __call__(self, images: list[ImageTokens]) -> list[Tensor]:
        """The features of each image, as [levels, tokens, width]. For no images, those of a small blank one."""
        if not images:
            return list(self.computed([None]))
        found = {image: self._kept[image] for image in images if image in self._kept}
        missing = [image for image in dict.fromkeys(images) if image not in found]
        for start in range(0, len(missing), PREPARED_AT_ONCE):
            some = missing[start : start + PREPARED_AT_ONCE]
            found.update(zip(some, self.computed(some), strict=True))
        for image, features in found.items():
            if features.size(1) != image.size:
                raise RunError(
                    f"The vision tower makes {features.size(1)} tokens of an image for which the prompt has "
                    f"{image.size}. Check that model.image_processor_kwargs and model.tokenizer suit the model."
                )
            if not self.vision.is_trained:
                self._keep(image, features)
        return [found[image] for image in images]

    def computed(self, images: Iterable[ImageTokens | None]) -> Iterable[Tensor]:
        """Load these images and run the tower over each. None stands for a blank image."""
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            prepared = list(threads.map(self._pixels, images))
        device = self.vision.model.device
        return [self.vision.run_tower({name: upload(x, device) for name, x in one.items()}) for one in prepared]

    def _pixels(self, image: ImageTokens | None) -> dict[str, Tensor]:
        form = self.image_format
        assert form
        opened = form.store.open(image.digest) if image else Image.new("RGB", (32, 32))
        return pixels_of(form, [opened])

    def _keep(self, image: ImageTokens, features: Tensor) -> None:
        if image not in self._kept:
            self._kept[image] = features
            self._kept_bytes += features.nbytes
        self._kept.move_to_end(image)
        while self._kept_bytes > IMAGE_CACHE_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes


def pixels_of(form: ImageFormat, images: list[Image.Image]) -> dict[str, Tensor]:
    """The tensors that the model's image processor makes of these images, as its vision tower takes them."""
    found = form.processor(images, return_tensors="pt")
    return {name: values for name, values in found.items() if name.startswith(("pixel_", "image_grid"))}
