"""Build the optimiser that the settings name."""

import pkgutil
from typing import Any

import torch
from torch import nn

from algorithms.config.optimizers import OPTIMIZERS
from algorithms.config.train import TrainConfig


def create_optimizer(model: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": weights, "weight_decay": decay}
        for weights, decay in (
            ([weight for weight in trained if weight.ndim > 1], config.weight_decay),
            ([weight for weight in trained if weight.ndim <= 1], 0.0),
        )
        if weights
    ]
    build, options = optimizer_class(config)
    return build(groups, **options | {"lr": 1.0})  # the learner sets each step's rate, which may be 0


def optimizer_class(config: TrainConfig) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """And its keyword arguments."""
    kind = OPTIMIZERS[config.optim]
    adam = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    options = {name: adam[name] for name in kind.takes} | kind.options
    return pkgutil.resolve_name(kind.target), options | {"lr": config.learning_rate}
