"""Build the optimiser that the settings name."""

import pkgutil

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
    kind = OPTIMIZERS[config.optim]
    adam = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    options = {name: adam[name] for name in kind.takes} | kind.options
    optimizer: torch.optim.Optimizer = pkgutil.resolve_name(kind.target)(groups, lr=config.learning_rate, **options)
    return optimizer
