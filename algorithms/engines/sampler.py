"""Sample each row's next token from its logits, with temperature, top-k, top-p, min-p and a minimum length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from algorithms.config.rollout import RolloutConfig
from algorithms.models.fused.operators import LOGITS_PER_BLOCK
from algorithms.system.transfers import upload, upload_integers

BlockLogsumexp = Callable[[Tensor, float], Tensor]
"""Maps logits [rows, vocabulary] and a temperature to the log of each block of tokens' weight, [rows, blocks]."""


def plain_block_logsumexp(logits: Tensor, temperature: float) -> Tensor:
    """Return the logsumexp of each block of `LOGITS_PER_BLOCK` logits at this temperature, in plain torch."""
    scores = torch.nn.functional.pad(logits, (0, -logits.size(1) % LOGITS_PER_BLOCK), value=-torch.inf)
    return (scores.float() / temperature).unflatten(1, (-1, LOGITS_PER_BLOCK)).logsumexp(-1)


class Support:
    """Restricts sampling to the tokens that pass top-k, top-p and min-p, and bars stop tokens before a min length."""

    def __init__(
        self,
        config: RolloutConfig,
        device: torch.device,
        stop_ids: frozenset[int],
        barred: frozenset[int] = frozenset(),
    ) -> None:
        """`barred` are tokens that are never sampled, such as the placeholder of an image."""
        self.barred = upload_integers(sorted(barred), device)
        self.min_length = config.min_completion_length
        self.stop_ids = upload_integers(sorted(stop_ids), device)
        self.filters: list[Any] = []
        if config.top_k:
            self.filters.append(TopKLogitsWarper(config.top_k))
        if config.top_p < 1:
            self.filters.append(TopPLogitsWarper(config.top_p))
        if config.min_p:
            self.filters.append(MinPLogitsWarper(config.min_p))

    def __bool__(self) -> bool:
        """Whether sampling is restricted at all, by top-k, top-p, min-p, a minimum length or barred tokens."""
        return bool(self.min_length or self.filters or len(self.barred))

    def __call__(self, scores: Tensor, positions: Tensor | int) -> Tensor:
        """Return scores [rows, vocabulary] with -inf on excluded tokens. `positions` count from the prompt's end."""
        if len(self.barred):
            scores = scores.index_fill(1, self.barred, -torch.inf)
        if self.min_length:
            too_early = scores.new_zeros(len(scores), 1) + positions < self.min_length
            scores = scores.index_copy(1, self.stop_ids, scores[:, self.stop_ids].masked_fill(too_early, -torch.inf))
        for keep_likeliest in self.filters:
            scores = keep_likeliest(None, scores)
        return scores


class Sampler:
    """Samples next tokens, or decodes greedily if the seeds are None.

    Each completion has its own RNG seed, so its text does not depend on its rank or batch.
    """

    def __init__(
        self,
        config: RolloutConfig,
        seeds: Sequence[tuple[int, ...] | None],
        device: torch.device,
        stop_ids: frozenset[int] = frozenset(),
        barred: frozenset[int] = frozenset(),
    ) -> None:
        self.temperature = config.temperature
        self.support = Support(config, device, stop_ids, barred)
        self.draws = None  # [sequences, positions], uniform in [0, 1)
        self._seeds = list(seeds)
        self._positions = config.max_completion_length + 1
        if seeds[0] is not None:
            self.draws = upload(torch.stack([self._draws_of(seed) for seed in seeds]), device)

    def reseed(self, row: int, seed: tuple[int, ...] | None) -> None:
        """Redraw the random numbers for batch index `row` from `seed`, for when another sequence takes that index."""
        if self.draws is not None and seed != self._seeds[row]:
            self.draws[row] = upload(self._draws_of(seed), self.draws.device)
            self._seeds[row] = seed

    def _draws_of(self, seed: tuple[int, ...] | None) -> Tensor:
        return torch.from_numpy(np.random.default_rng(seed).random(self._positions))

    def choose(
        self,
        logits: Tensor,
        rows: list[int] | Tensor,
        positions: Tensor | int,
        block_logsumexp: BlockLogsumexp = plain_block_logsumexp,
    ) -> Tensor:
        """Sample one token for each of the batch's sequences `rows`, from `logits` [rows, vocabulary].

        `positions` has each token's index in its completion, which selects its pre-drawn random number. That number
        lands first on a block of tokens and then on a token in it, so the whole vocabulary is read only once.
        """
        temperature = self.temperature
        if self.support:
            columns = positions if isinstance(positions, int) else positions[:, None]
            logits = self.support(logits.float() / temperature, columns)
            temperature = 1.0
        if self.draws is None:
            return logits.argmax(-1)
        draws = self.draws[rows, positions, None]
        vocabulary = logits.size(1)
        if vocabulary <= LOGITS_PER_BLOCK:
            return _land(logits.double() / temperature, draws)[0][:, 0]
        block, draws = _land(block_logsumexp(logits, temperature).double(), draws)
        tokens = block * LOGITS_PER_BLOCK + torch.arange(LOGITS_PER_BLOCK, device=logits.device)
        existing = tokens.clamp(max=vocabulary - 1)
        scores = logits.gather(1, existing).masked_fill(tokens >= vocabulary, -torch.inf)
        return existing.gather(1, _land(scores.double() / temperature, draws)[0])[:, 0]


def _land(scores: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Lay the probabilities of float64 `scores` [rows, choices] end to end, and see where `draws` [rows, 1] land.

    Returns the index of each row's choice, and how far into it the draw is, which is again uniform in [0, 1).
    """
    probabilities = scores.softmax(-1)
    edges = probabilities.cumsum(-1)
    landing = draws * edges[:, -1:]
    # This clamp only acts on logits that are not finite. The update then reports a gradient that is not finite.
    chosen = torch.searchsorted(edges, landing, right=True).clamp(max=edges.size(1) - 1)
    within = 1 - (edges.gather(1, chosen) - landing) / probabilities.gather(1, chosen)
    return chosen, within.clamp(0, 1 - 1e-12)
