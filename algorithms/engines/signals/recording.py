"""Record the policy's activations that rewards ask for: while it generates, or else in a forward pass of their own."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from algorithms.engines.signals.routing import RoutingHook
from algorithms.model_input import Ids, ModelInput
from algorithms.models.pairs import Scored
from algorithms.models.policy import Policy


class ForwardHook(Protocol):
    """Captures one kind of activation in a model's forward passes, such as the experts that each token chooses."""

    def registered(self) -> AbstractContextManager[None]:
        """A block in which the model's forward passes are captured."""

    def take(self) -> Tensor:
        """The activations that were captured in the latest forward pass: [tokens, ...]."""

    def signal(self, prompt: Any, completion: Any, sampled: list[bool]) -> Any:
        """Build the object that a reward reads, from the prompt's and the completion's activations as NumPy arrays.

        `sampled` says of each completion token whether the model wrote it, as opposed to a tool.
        """


HOOKS: dict[str, Callable[[nn.Module], ForwardHook]] = {"routing": RoutingHook}


def hooks_for(policy: Policy, signals: Iterable[str]) -> dict[str, ForwardHook]:
    """A forward hook on the policy for each named kind of activation that rewards read, such as "routing"."""
    return {name: HOOKS[name](policy.model) for name in signals}


class Recording:
    """The activations that hooks capture for one batch. They stay on the device until the batch has ended."""

    def __init__(self, hooks: dict[str, ForwardHook]) -> None:
        self.hooks = hooks
        self.prefixes: dict[Ids, dict[str, Tensor]] = {}  # of each prompt, without its last token
        self.steps: dict[str, list[Tensor]] = defaultdict(list)
        self.owners: list[int] = []  # for each row of each step, the index of its turn

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A block in which all hooks capture."""
        with contextlib.ExitStack() as stack:
            for hook in self.hooks.values():
                stack.enter_context(hook.registered())
            yield

    def after_prefill(self, prompts: Sequence[ModelInput]) -> None:
        """Keep the activations that the hooks captured in a pass over these prompts, but for each one's last token."""
        for name, hook in self.hooks.items():
            for prompt, captured in zip(prompts, hook.take().split([*map(len, prompts)]), strict=True):
                self.prefixes.setdefault(prompt.tokens, {})[name] = captured[:-1]

    def after_decoding(self, owners: list[int]) -> None:
        """Keep the activations that the hooks captured in a decoding step.

        `owners` has, for each row of the batch, the index of the request that it decodes, or -1 if it is idle.
        """
        for name, hook in self.hooks.items():
            self.steps[name].append(hook.take())
        if self.hooks:
            self.owners += owners

    def signals(self, turns: Sequence[tuple[ModelInput, int]]) -> list[dict[str, Any]]:
        """For each of the batch's requests, the recorded activations that rewards read, by name, such as "routing".

        `turns` has each request's prompt and the number of tokens sampled for it.
        """
        owners = np.array(self.owners)
        signals: list[dict[str, Any]] = [{} for _ in turns]
        for name, hook in self.hooks.items():
            decoded = torch.cat(self.steps[name]).cpu().numpy()
            whole_prompts = {}
            for index, (prompt, length) in enumerate(turns):
                own = decoded[owners == index]  # its first step was over its prompt's last token
                if prompt.tokens not in whole_prompts:
                    prefix = self.prefixes[prompt.tokens][name].cpu().numpy()
                    whole_prompts[prompt.tokens] = np.concatenate([prefix, own[:1]])
                signals[index][name] = hook.signal(whole_prompts[prompt.tokens], own[1 : 1 + length], [True] * length)
        return signals


@torch.no_grad()
def replay(policy: Policy, hooks: dict[str, ForwardHook], pair: Scored, sampled: list[bool]) -> dict[str, Any]:
    """Capture the activations that rewards read, by hook name, for a completion that was generated without hooks.

    It takes a forward pass over each (prompt, completion) sequence of `pair`. `sampled` says of each completion token
    whether the model wrote it, as opposed to a tool.
    """
    prompts = defaultdict(list)
    completions = defaultdict(list)
    for row in pair.rows:
        with Recording(hooks).running():
            policy.run_through([*row.prompt.tokens, *row.completion])
        for name, hook in hooks.items():
            captured = hook.take().cpu().numpy()
            prompts[name].append(captured[: len(row.prompt)])
            completions[name].append(captured[len(row.prompt) :])
    return {
        name: hook.signal(prompts[name][0], np.concatenate(completions[name]), sampled) for name, hook in hooks.items()
    }
