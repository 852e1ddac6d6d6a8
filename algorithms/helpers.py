"""Load the models that rewards ask for, as callables."""

from collections.abc import Callable
from typing import Any

import torch

from algorithms.config.job import ModelFiles, Recipe
from algorithms.models.classifier import Classifier


def load_helpers(
    recipe: Recipe, files: dict[str, ModelFiles], device: torch.device, beat: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    helpers = {}
    if "classifier" in files:
        helpers["classifier"] = Classifier(recipe.reward.model, files["classifier"], device, beat)
    return helpers
