"""What the loop asks of an algorithm: who gets the credit, and what to minimise."""

from typing import Protocol

from torch import Tensor

from algorithms.losses import Loss, Tokens, Totals


class Algorithm(Protocol):
    def advantages(self, rewards: Tensor) -> Tensor:
        """[prompts, completions] in and out, for the whole step. A completion without a reward has NaN."""

    def loss(self, tokens: Tokens, totals: Totals) -> Loss:
        """One micro-batch's part of the step's loss."""
