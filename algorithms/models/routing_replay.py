"""Send each token to the experts that the sampler chose for it (routing replay, arXiv 2510.11370).

Two engines round differently, and so disagree on about a tenth of a mixture's routing choices. The update would then
train another network than the one that sampled, which has made runs collapse. Only the choice is replayed: the chosen
experts' weights come from the policy's own router, so it still learns.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from algorithms.models.experts import experts_by_layer
from algorithms.models.packing import PackedRow
from algorithms.models.pairs import Pair
from rewards.errors import RunError

REPLAYED = frozenset({"granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"})
"""The model types of the mixtures of experts whose routing can be replayed."""
OWN_CHOICE = -1  # in place of a token's experts: its router chooses


def allow_replay(model: nn.Module) -> None:
    """Make each layer of experts follow a forward pass's `routes=`, a tensor [tokens, layers, top-k], if it has one.

    As an argument of the layer, the routes also hold when gradient checkpointing runs that layer again.
    """
    for number, experts in experts_by_layer(model).items():
        layer = model.get_submodule(experts.name.partition(f".{number}.")[0] + f".{number}")
        layer.forward = functools.partial(_following_routes, layer.forward, number, experts.count)


def packed_routes(row: PackedRow, pairs: Sequence[Pair]) -> Tensor:
    """The routes of a packed row's tokens. A token that several pairs share takes those of the first that has any."""
    routes = _own_choices(pairs, len(row.tokens))
    sources = {
        segment: pair.routes
        for pair, path in reversed([*zip(pairs, row.pair_paths, strict=True)])
        if pair.routes is not None
        for segment in path
    }
    for number, source in sources.items():
        segment = row.segments[number]
        start = row.positions[segment.start]
        routes[segment.start : segment.stop] = source[start : start + len(segment)]
    return torch.from_numpy(routes)


def padded_routes(pairs: Sequence[Pair], width: int) -> Tensor:
    """The routes of a batch in which each pair has a row of `width` tokens, with those rows laid end to end."""
    routes = _own_choices(pairs, len(pairs) * width)
    for row, pair in enumerate(pairs):
        if pair.routes is not None:
            routes[row * width :][: len(pair.routes)] = pair.routes
    return torch.from_numpy(routes)


def _own_choices(pairs: Sequence[Pair], tokens: int) -> np.ndarray:
    shape = next(pair.routes.shape[1:] for pair in pairs if pair.routes is not None)
    return np.full((tokens, *shape), OWN_CHOICE, dtype=np.int16)


def _following_routes(forward: Callable[..., Any], number: int, experts: int, *args: Any, **options: Any) -> Any:
    if (routes := options.pop("routes", None)) is None:
        return forward(*args, **options)
    with _Choosing(routes[:, number].long(), experts) as choosing:
        result = forward(*args, **options)
    if not choosing.has_chosen:
        raise RunError("This model's routing cannot be replayed from vLLM's. Resume with rollout.engine=builtin.")
    return result


class _Choosing(TorchFunctionMode):
    """A torch function mode in which a router's `topk` returns the given experts, with the router's scores for them."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        super().__init__()
        self.chosen = chosen
        self.experts = experts
        self.has_chosen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or args[0].shape != (len(self.chosen), self.experts):
            return result
        self.has_chosen = True
        chosen = self.chosen.where(self.chosen != OWN_CHOICE, result.indices)
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
