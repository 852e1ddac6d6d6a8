"""Estimate the memory and the arithmetic that a run's images add: those of the vision tower, and of its features."""

import math
from dataclasses import dataclass

from algorithms.config.job import IMAGE_CACHE_BYTES, Recipe
from algorithms.data.cache import Prepared
from algorithms.data.stored import ImageStatistics
from launcher.planning.inputs.architecture import TowerShape

MOST_ATTENDED = 4096  # patches that one patch attends to: a tile's, a window's, or a usual image's
PIXEL_BYTES = 6_000  # of one patch, in float32


@dataclass(frozen=True)
class ExpectedImages:
    """The images that a run's episodes are taken to have. All counts are 0 for a run without any."""

    per_episode: float = 0.0  # on average
    tokens_per_episode: float = 0.0
    most_tokens: int = 0  # of all the images of one episode
    largest: int = 0  # the most tokens of one image
    tokens_in_all: float = 0.0  # of all distinct images
    are_per_prompt: bool = True  # whether a group's episodes share their images, as they do unless an env adds some


def expected_images(
    config: Recipe, data: Prepared | None, prompt: int, played: ImageStatistics | None
) -> ExpectedImages:
    """The images to plan for: the dataset's, or those of a scripted episode (`played`) if that had more.

    Where the data cannot be read, each prompt of `prompt` tokens is taken to be three quarters one image.
    """
    if not config.model.sees:
        return ExpectedImages()
    if data is None:
        tokens = prompt * 3 // 4
        return ExpectedImages(1, tokens, tokens, tokens, math.inf)
    own = data.splits.statistics.images
    rows = len(data.splits.everything)
    if played and played.tokens > own.most_tokens:
        largest = max(own.largest, played.largest)
        return ExpectedImages(played.count, played.tokens, played.tokens, largest, math.inf, are_per_prompt=False)
    return ExpectedImages(own.count / rows, own.tokens / rows, own.most_tokens, own.largest, own.tokens)


@dataclass(frozen=True)
class TowerCost:
    """The bytes and the FLOP that a vision tower takes for a run's images."""

    tower: TowerShape
    images: ExpectedImages
    feature_width: int  # the language model's hidden size
    width: int  # bytes per activation
    is_trained: bool

    @property
    def kept_bytes(self) -> float:
        """The features that a frozen tower keeps, so that it runs once for each image."""
        per_token = self.tower.feature_levels * self.feature_width * self.width
        return 0 if self.is_trained else min(IMAGE_CACHE_BYTES, self.images.tokens_in_all * per_token)

    @property
    def passing_bytes(self) -> float:
        """The activations of one layer of the tower, for the largest image."""
        return self._layer_bytes(self.images.largest)

    def training_bytes(self, episodes: float, checkpoints: bool) -> float:
        """What a trained tower keeps for the backward pass, of the images of so many episodes."""
        tokens = episodes * self.images.most_tokens
        tower = self.tower
        inputs = tokens * tower.patches_per_token * tower.hidden * self.width
        kept = tower.layers * (inputs if checkpoints else self._layer_bytes(tokens))
        return kept + self.passing_bytes if self.is_trained else 0

    @property
    def flops_per_episode(self) -> float:
        """The FLOP of a forward pass of the tower over one episode's images."""
        tower = self.tower
        patches = self.images.tokens_per_episode * tower.patches_per_token
        attended = min(patches, MOST_ATTENDED)
        return patches * (2 * tower.parameters + 4 * tower.layers * tower.hidden * attended)

    def _layer_bytes(self, tokens: float) -> float:
        tower = self.tower
        per_patch = self.width * (12 * tower.hidden + 3 * tower.mlp_width) + PIXEL_BYTES
        return tokens * tower.patches_per_token * per_patch
