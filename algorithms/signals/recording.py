"""Record signals while completions are generated, or else in a pass of their own."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from algorithms.models.policy import Policy
from algorithms.rollout.samples import Completion
from algorithms.signals.routing import RoutingTap


class Tap(Protocol):
    def listening(self) -> AbstractContextManager[None]: ...

    def take(self) -> Tensor:
        """What it heard in the forward pass just made: [tokens, ...]."""

    def signal(self, prompt: Any, completion: Any, sampled: list[bool]) -> Any:
        """What a reward is handed, from those rows as two NumPy arrays."""


TAPS: dict[str, Callable[[nn.Module], Tap]] = {"routing": RoutingTap}


class Recording:
    """Of one batch. What is heard stays on the device until the batch has ended."""

    def __init__(self, taps: dict[str, Tap]) -> None:
        self.taps = taps
        self.prefixes: dict[tuple[int, ...], dict[str, Tensor]] = {}
        self.steps: dict[str, list[Tensor]] = defaultdict(list)
        self.rows: list[int] = []  # whose each row of those is

    @contextlib.contextmanager
    def running(self) -> Iterator["Recording"]:
        with contextlib.ExitStack() as stack:
            for tap in self.taps.values():
                stack.enter_context(tap.listening())
            yield self

    def after_prefill(self, prompt: tuple[int, ...]) -> None:
        self.prefixes[prompt] = {name: tap.take()[: len(prompt) - 1] for name, tap in self.taps.items()}

    def after_decoding(self, rows: list[int]) -> None:
        for name, tap in self.taps.items():
            self.steps[name].append(tap.take())
        self.rows += rows if self.taps else []

    def hand_out(self, prompts: Sequence[Sequence[int]], completions: Sequence[Completion]) -> None:
        """A row's first decoding step was over its prompt's last token."""
        owners = np.array(self.rows)
        for name, tap in self.taps.items():
            decoded, whole_prompts = torch.cat(self.steps[name]).cpu().numpy(), {}
            for row, (prompt, completion) in enumerate(zip(map(tuple, prompts), completions, strict=True)):
                own = decoded[owners == row]
                if prompt not in whole_prompts:
                    whole_prompts[prompt] = np.concatenate([self.prefixes[prompt][name].cpu().numpy(), own[:1]])
                written = own[1 : 1 + len(completion.tokens)]
                completion.signals[name] = tap.signal(whole_prompts[prompt], written, completion.sampled)


@torch.no_grad()
def replay(policy: Policy, taps: dict[str, Tap], prompt: Sequence[int], completion: Completion) -> None:
    """For a completion that was generated where no tap could listen."""
    with Recording(taps).running():
        policy.run_through([*prompt, *completion.tokens])
    for name, tap in taps.items():
        heard = tap.take().cpu().numpy()
        completion.signals[name] = tap.signal(heard[: len(prompt)], heard[len(prompt) :], completion.sampled)
