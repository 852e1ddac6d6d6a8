"""A sample is one completion with its score. A rollout is all the samples of a step, and every rank holds it whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from algorithms.data.examples import Example
from algorithms.models.policy import Pair
from rewards.rubric import Score


@dataclass(frozen=True)
class Sample:
    example: Example
    tokens: list[int]
    text: str
    truncated: bool  # cut off by the length limit
    score: Score

    @property
    def pair(self) -> Pair:
        return Pair(self.example.prompt_ids, self.tokens)


def rewards_by_group(samples: Sequence[Sample], group_size: int) -> torch.Tensor:
    """[prompts, completions], with NaN for a completion that has no reward."""
    rewards = [math.nan if sample.score.reward is None else sample.score.reward for sample in samples]
    return torch.tensor(rewards, dtype=torch.float64).view(-1, group_size)
