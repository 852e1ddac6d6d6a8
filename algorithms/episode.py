"""The record of an episode, turn by turn, and the training rows that it becomes."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algorithms.data.examples import Example
from algorithms.data.messages import Message
from algorithms.model_input import ModelInput


@dataclass(frozen=True)
class Turn:
    """One stretch of text that the model wrote, with the input that it read and the environment's response."""

    model_input: ModelInput
    tokens: Sequence[int]  # as sampled, with the stop token if the model reached one
    logprobs: Sequence[float] = ()  # the sampler's, of each token. Empty if the sampler is the policy itself
    policy_version: int = 0  # the steps that the policy had taken when this turn began
    reward: float | None = None  # the environment's, for this turn
    messages: Sequence[Message] = ()  # this turn as a chat message, and then the observation that answered it
    tool_calls: int = 0
    tool_errors: int = 0
    signals: Mapping[str, Any] = field(default_factory=dict)  # the policy's activations that a reward asked for
    routes: np.ndarray | None = field(default=None, compare=False)  # see `Generation.routes`


class Ending(enum.Enum):
    """Why an episode is over."""

    FINISHED = enum.auto()  # the model or the environment ended it
    TOO_LONG = enum.auto()  # it reached a limit on tokens
    OUT_OF_TURNS = enum.auto()  # it reached the limit on turns


@dataclass(frozen=True)
class Episode:
    """All that happened between a prompt and the end of the model's last turn. It is never changed afterwards."""

    example: Example  # with the prompt as the environment's reset left it
    turns: Sequence[Turn]  # empty if the reset failed
    ending: Ending = Ending.FINISHED
    final_reward: float | None = None  # what the environment adds at the end
    error: str | None = None  # how the environment failed, if it did

    @property
    def messages(self) -> list[Message]:
        """The conversation after the prompt. It is empty for a task of one turn."""
        return [message for turn in self.turns for message in turn.messages]

    @property
    def reward(self) -> float | None:
        """The sum of the environment's own rewards, or None if it gave none."""
        given = [*(turn.reward for turn in self.turns), self.final_reward]
        rewards = [reward for reward in given if reward is not None]
        return sum(rewards) if rewards else None


@dataclass(frozen=True)
class TrainingRow:
    """One token sequence to train on: a prompt, and consecutive turns with the observations between them.

    One forward pass can score all its turns, because each was sampled after exactly the tokens that precede it here.
    """

    prompt: ModelInput
    tokens: list[int]  # the turns, and the observations between them
    sampled: list[bool]  # the loss mask, which is False on an observation
    logprobs: list[float]  # the sampler's, with 0 on an observation. Empty if the turns have none
    routes: list[np.ndarray] = field(default_factory=list, compare=False)  # the sampler's experts, a piece a turn


def to_rows(turns: Sequence[Turn]) -> list[TrainingRow]:
    """Join an episode's turns into token sequences to train on, each of which one forward pass can score.

    A turn whose input does not extend the sequence so far starts a new one. So every sampled token is in exactly one
    sequence, after exactly the input that it was sampled from.
    """
    rows: list[TrainingRow] = []
    for turn in turns:
        context = rows[-1].prompt.followed_by(rows[-1].tokens) if rows else None
        if context is not None and turn.model_input.extends(context):
            observation = turn.model_input.tokens[len(context) :]
        else:
            observation = ()
            rows.append(TrainingRow(turn.model_input, [], [], []))
        row = rows[-1]
        row.tokens.extend([*observation, *turn.tokens])
        row.sampled.extend([False] * len(observation) + [True] * len(turn.tokens))
        if turn.logprobs:
            row.logprobs.extend([0.0] * len(observation) + list(turn.logprobs))
        if turn.routes is not None:
            row.routes.append(turn.routes[sum(map(len, row.routes)) :])
    return rows
