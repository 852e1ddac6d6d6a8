"""A finished episode in the form that rewards, algorithms and the log read, and a step's rewards as tensors."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from algorithms.config.algo import AlgoConfig
from algorithms.data.examples import Example
from algorithms.data.messages import Message
from algorithms.model_input import ModelInput
from algorithms.models.pairs import JoinedPairs, Pair, Scored
from rewards.config import RewardConfig
from rewards.rubric import Score


class TurnMark(NamedTuple):
    """Where one of the model's turns stands in its trajectory, and the reward that the environment gave for it."""

    start: int  # the index of its first token
    end: int  # the index after its last token
    message: int  # the index of its message
    reward: float | None


@dataclass(frozen=True)
class Trajectory:
    """A finished episode as one completion: its token ids, loss mask, text and score. Every rank holds a copy.

    An episode may need several training rows (sequences of the forward pass, each with its own prompt). Their tokens
    then stand one after another, so advantages and losses always have one entry for each episode, and only the forward
    pass knows of rows.
    """

    example: Example
    tokens: list[int]  # the completion, with its observations, and its stop token if it reached one
    sampled: list[bool]  # the loss mask, which is False on an observation such as a tool's result
    sampler_logprobs: list[float] = field(default_factory=list)  # empty if the sampler is the policy itself
    later_prompts: Mapping[int, ModelInput] = field(default_factory=dict)  # of further rows, by their start in `tokens`
    routes: Sequence[np.ndarray] = field(default=(), compare=False)  # of each row, if vLLM sampled a mixture of experts
    text: str = ""  # the completion, decoded, with its observations
    own_text: str = ""  # only what the model wrote. In an `env`, only its last turn
    messages: list[Message] = field(default_factory=list)  # the completion turn by turn, if it may have several
    turn_marks: Sequence[TurnMark] = ()  # where each turn of the model stands, and its reward
    temperature: float | None = None  # at which it was sampled. None: the policy's
    truncated: bool = False  # cut off by a limit on length or on turns
    out_of_turns: bool = False  # cut off by the limit on turns
    tool_calls: int = 0
    tool_errors: int = 0
    error: str | None = None  # how the environment failed. The trajectory then gets no reward
    signals: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the policy's activations, until scored
    score: Score = field(default_factory=Score)
    ref_logprobs: list[float] = field(default_factory=list)  # empty unless they were computed during the scoring
    policy_version: int | None = None  # the steps that the policy had taken when it sampled the first token
    policy_lag: int = 0  # the steps that the policy has taken since then

    @property
    def prompt_ids(self) -> list[int]:
        """The token ids of the prompt that the first turn answered."""
        return self.example.prompt_ids

    @property
    def turns(self) -> int:
        """The number of the model's turns."""
        return len(self.turn_marks)

    @property
    def own_tokens(self) -> list[int]:
        """The completion's token ids that the model sampled, without observations such as a tool's result."""
        return list(itertools.compress(self.tokens, self.sampled))

    @property
    def pair(self) -> Scored:
        """The prompt and the completion as a model's forward pass takes them."""
        prompts = [self.example.model_input, *self.later_prompts.values()]
        spans = itertools.pairwise([0, *self.later_prompts, len(self.tokens)])
        rows = [
            Pair(prompt, self.tokens[start:end], self.temperature, self.routes[row] if self.routes else None)
            for row, (prompt, (start, end)) in enumerate(zip(prompts, spans, strict=True))
        ]
        return JoinedPairs(rows) if self.later_prompts else rows[0]

    def with_every_token_masked(self) -> Self:
        """A copy that adds nothing to any loss."""
        return replace(self, sampled=[False] * len(self.tokens))

    def is_masked_by(self, algo: AlgoConfig) -> bool:
        """Whether this trajectory was truncated and so is left out of the loss by `algo.mask_truncated_completions`.

        One that hit the limit on turns is left out only if `algo.mask_out_of_turns` is set too.
        """
        return self.truncated and algo.mask_truncated_completions and (algo.mask_out_of_turns or not self.out_of_turns)


def has_variance(group: Sequence[Trajectory]) -> bool:
    """Whether these trajectories' rewards differ, so that comparing them teaches something."""
    rewards = [one.score.reward for one in group if one.score.reward is not None]
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), abs_tol=1e-8)


def rewards_by_group(trajectories: Sequence[Trajectory], group_size: int) -> torch.Tensor:
    """The trajectories' rewards as [prompts, group_size], with NaN for a trajectory that has none."""
    return _by_group([one.score.reward for one in trajectories], group_size)


def reward_parts(
    trajectories: Sequence[Trajectory], group_size: int, config: RewardConfig
) -> list[tuple[float, torch.Tensor]]:
    """For each component of the reward, its weight and its values as [prompts, group_size], with NaN for none."""
    return [
        (component.weight, _by_group([one.score.parts.get(name) for one in trajectories], group_size))
        for name, component in config.all_components().items()
    ]


def _by_group(values: Sequence[float | None], group_size: int) -> torch.Tensor:
    numbers = [math.nan if value is None else value for value in values]
    return torch.tensor(numbers, dtype=torch.float64).view(-1, group_size)
