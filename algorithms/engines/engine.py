"""What an engine does: it samples token ids after an input. It knows nothing of text, environments or rewards."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from algorithms.config.rollout import RolloutConfig
from algorithms.model_input import ModelInput

HEARTBEAT_SECONDS = 0.5  # the longest wait between two signs of life

Seed = tuple[int, ...] | None
"""The seed of one episode's own random numbers. None decodes greedily."""


@dataclass(frozen=True)
class Stop:
    """The stopping criteria of a turn."""

    ids: frozenset[int]  # tokens that end it
    is_complete: Callable[[Sequence[int]], bool] = lambda _: False  # asked with its tokens after any other token
    hints: tuple[str, ...] = ()  # texts after which `is_complete` may hold, for an engine that cannot ask at each token

    def ends(self, tokens: Sequence[int]) -> bool:
        """Whether a turn that has these tokens so far ends with the last of them."""
        return tokens[-1] in self.ids or self.is_complete(tokens)


@dataclass(frozen=True)
class Sampling:
    """How an engine is to sample one turn."""

    config: RolloutConfig  # has the temperature, the filters such as top-k, and the least length
    stop: Stop
    seed: Seed
    max_tokens: int
    position: int = 0  # the episode's tokens before this turn, without its prompt. It selects the random numbers
    episode_room: int | None = None  # the tokens that this turn and all later ones may add. None: no turn can follow
    signals: frozenset[str] = frozenset()  # the policy's activations to record, if the engine can do so on the way


@dataclass(frozen=True)
class Generation:
    """The tokens that an engine sampled for one turn."""

    tokens: Sequence[int]
    is_finished: bool  # the stopping criteria ended the turn, and not the limit on its length
    logprobs: Sequence[float] = ()  # of the distribution that each was drawn from. Empty if that is the policy's own
    policy_version: int = 0  # the steps that the policy had taken when the turn began
    signals: Mapping[str, Any] = field(default_factory=dict)
    routes: np.ndarray | None = None  # the experts that each token but the last was sent to, from the input's start


class Engine(Protocol):
    """Samples the turns of many episodes at once: the built-in engine, or vLLM."""

    def serving(
        self, episodes: int, policy_version: int | None, on_progress: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """A block in which the engine takes the requests of episodes 0 to `episodes` - 1. Every rank enters it.

        The engine samples with the policy's present weights, those after `policy_version` steps. With None it keeps
        whatever weights it has. `on_progress` is called as work gets done, and may raise to drop the work.
        """

    def submit(self, model_input: ModelInput, sampling: Sampling, episode: int) -> Future[Generation]:
        """Ask for one turn of an episode. The episode's next request may come once the future is done."""

    def release(self, episode: int) -> None:
        """Say that an episode will ask for no more turns, so that its cache can be freed."""

    def advance(self) -> bool:
        """Do a little of the sampling that needs the caller's thread, and return whether there was any to do."""

    def close(self) -> None:
        """End any process or connection that the engine has."""


def complete(
    engine: Engine, requests: Sequence[tuple[ModelInput, Sampling]], on_progress: Callable[[], None] = lambda: None
) -> list[Generation]:
    """Sample one completion for each input with the weights that the engine has, and wait for all of them."""
    with engine.serving(len(requests), None, on_progress):
        replies = [engine.submit(*request, number) for number, request in enumerate(requests)]
        for reply in replies:
            while not reply.done():
                on_progress()
                if not engine.advance():
                    wait([reply], HEARTBEAT_SECONDS)
    return [reply.result() for reply in replies]
