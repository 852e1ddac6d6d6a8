"""Frozen models that score sampled tokens: the reference of the KL penalty, and any of an algorithm's own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from algorithms.config.job import ModelFiles
from algorithms.models.actor import Actor
from algorithms.models.logits import Logits
from algorithms.models.pairs import JoinedPairs, Pair, Scored

Frozen = Callable[[Sequence[Scored]], Tensor]
"""A frozen model as a function from prompts and completions to log-probabilities [completions, tokens]."""


def load_reference(actor: Actor, files: ModelFiles | None) -> Frozen | None:
    """Load the reference model of the KL penalty, or return None if the run has no such penalty.

    It is the model in `files`, or else the starting model, which with LoRA is the policy with its adapters off.
    """
    policy = actor.policy
    recipe = actor.recipe
    if not recipe.algo.beta:
        return None
    if recipe.model.lora.r and files is None:

        def without_adapters(pairs: Sequence[Scored]) -> Tensor:
            with policy.model.disable_adapter():
                return policy.forward(_changed(pairs, _without_routes)).logprobs

        return without_adapters
    return FrozenModel(actor, files or actor.files)


class FrozenModel:
    """A model that is never trained, and scores the policy's tokens in its precision and at its temperature."""

    def __init__(self, actor: Actor, files: ModelFiles) -> None:
        self.policy = actor.load_frozen(files)
        self.has_every_id = self.policy.vocabulary >= actor.policy.vocabulary

    def __call__(self, pairs: Sequence[Scored]) -> Tensor:
        return self.policy.forward(self._readable(pairs)).logprobs

    @torch.no_grad()
    def logits(self, pairs: Sequence[Scored], counted: Tensor) -> Logits:
        return self.policy.logits(self.policy.hidden_states(self._readable(pairs)), counted)

    def _readable(self, pairs: Sequence[Scored]) -> Sequence[Scored]:
        """Drop the sampler's routing, and clamp ids to this model's vocabulary, since the policy's may be larger."""
        pairs = _changed(pairs, _without_routes)
        if self.has_every_id:
            return pairs
        last = self.policy.vocabulary - 1
        return _changed(pairs, lambda row: row._replace(completion=[min(token, last) for token in row.completion]))


def _without_routes(row: Pair) -> Pair:
    """A frozen model is another network than the sampler, so its own routers choose its experts."""
    return row._replace(routes=None)


def _changed(pairs: Sequence[Scored], change: Callable[[Pair], Pair]) -> list[Scored]:
    """Apply `change` to each prompt-completion pair, also within an episode that has several."""
    return [change(pair) if isinstance(pair, Pair) else JoinedPairs([*map(change, pair.rows)]) for pair in pairs]
