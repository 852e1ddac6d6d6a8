"""The prompts and completions that a forward pass scores."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from algorithms.model_input import ModelInput


class Pair(NamedTuple):
    """A prompt, and the completion whose tokens are to be scored after it."""

    prompt: ModelInput
    completion: Sequence[int]
    temperature: float | None = None  # at which the completion was sampled. None: the policy's
    routes: np.ndarray | None = None  # the experts that the sampler chose, [all tokens but the last, layers, top-k]

    @classmethod
    def of(cls, prompt_ids: Iterable[int], completion: Sequence[int]) -> "Pair":
        """The pair whose prompt consists of these token ids."""
        return cls(ModelInput.of(prompt_ids), completion)

    @property
    def rows(self) -> Sequence["Pair"]:
        """The prompt-completion pairs that a forward pass runs to score this one: a list of only itself."""
        return [self]


class JoinedPairs(NamedTuple):
    """An episode whose context was rewritten between turns, as several prompt-completion pairs.

    Each pair is scored by itself, and their per-token scores are joined as if they were of one completion.
    """

    rows: Sequence[Pair]

    @property
    def prompt(self) -> ModelInput:
        """The prompt of the episode's first prompt-completion pair, which its whole group may share."""
        return self.rows[0].prompt

    @property
    def completion(self) -> Sequence[int]:
        """The completion tokens of all the episode's prompt-completion pairs, one after another."""
        return [token for row in self.rows for token in row.completion]


Scored = Pair | JoinedPairs
"""One completion to be scored, in one row or in several."""

DUMMY_PAIR = Pair.of([0, 0], [0])
"""What a rank runs when it has no work left and must still join a pass. Its one token counts in no loss."""
