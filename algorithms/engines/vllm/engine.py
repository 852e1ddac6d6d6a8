"""vLLM as an `Engine`. Each turn is a request, and vLLM's prefix cache holds the keys and values of earlier turns."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algorithms.engines.engine import Generation, Sampling
from algorithms.engines.vllm.backend import Backend, Sampled, VllmRequest
from algorithms.model_input import ModelInput

MOST_STOP_STRINGS = 4  # that vLLM's server takes
MOST_FALSE_STOPS = 4  # in a turn. After them, writing past its end is cheaper than sending its context again and again


@dataclass
class VllmEngine:
    """An `Engine` that hands each turn to vLLM. Several threads may use it at once if vLLM is a server."""

    backend: Backend
    barred: frozenset[int] = frozenset()  # tokens that are never sampled, such as the placeholder of an image

    def serving(
        self, episodes: int, policy_version: int | None, on_progress: Callable[[], None]
    ) -> AbstractContextManager[None]:
        return nullcontext() if policy_version is None else self.backend.serving(policy_version)

    def submit(self, model_input: ModelInput, sampling: Sampling, episode: int) -> Future[Generation]:
        turn = _VllmTurn(self.backend, model_input, sampling, self.backend.loaded_version, self.barred)
        turn.ask()
        return turn.reply

    def release(self, episode: int) -> None:
        """Do nothing, since vLLM evicts from its prefix cache by itself."""

    def advance(self) -> bool:
        return self.backend.advance()

    def close(self) -> None:
        self.backend.close()


@dataclass
class _VllmTurn:
    """A turn that vLLM is sampling. It may take several requests, since vLLM knows only some stopping criteria."""

    backend: Backend
    model_input: ModelInput
    sampling: Sampling
    policy_version: int
    barred: frozenset[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    false_stops: int = 0  # the times that vLLM has stopped at a hint before the turn's end
    reply: Future[Generation] = field(default_factory=Future)

    def ask(self) -> None:
        """Ask vLLM for the rest of the turn."""
        prompt = [*self.model_input.tokens, *self.tokens]
        request = VllmRequest(prompt, self._options(), origin=hash(self.model_input.chunks[0]))
        self.backend.submit(request).add_done_callback(self._receive)

    def _receive(self, answer: Future[Sampled]) -> None:
        """Take vLLM's answer on whichever thread it arrives, and pass any error on to whoever waits for the turn."""
        try:
            self._take(answer.result())
        except Exception as error:
            self.reply.set_exception(error)

    def _take(self, sampled: Sampled) -> None:
        """Keep vLLM's tokens until the turn's stopping criteria hold, and resolve the turn's future.

        If vLLM stopped earlier, at a stop string that turns out not to end the turn, ask it for the rest instead.
        """
        is_finished = False
        for token, logprob in zip(sampled.tokens, sampled.logprobs, strict=True):
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if is_finished := self.sampling.stop.ends(self.tokens):
                break
        if sampled.tokens and not is_finished and len(self.tokens) < self.sampling.max_tokens:
            self.false_stops += 1
            self.ask()
        else:
            routes = None if sampled.routes is None else sampled.routes[: len(self.model_input) + len(self.tokens) - 1]
            self.reply.set_result(Generation(self.tokens, is_finished, self.logprobs, self.policy_version, {}, routes))

    def _options(self) -> dict[str, Any]:
        """vLLM's sampling options for the rest of the turn. All are stated, so none comes from the model's config."""
        sampling = self.sampling
        config = sampling.config
        position = sampling.position + len(self.tokens)
        room = sampling.max_tokens - len(self.tokens)
        seed = None
        if sampling.seed:
            entropy = (*sampling.seed, position) if position else sampling.seed
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        stops = list(sampling.stop.hints[:MOST_STOP_STRINGS]) if self.false_stops < MOST_FALSE_STOPS else []
        return {
            "seed": seed,
            "temperature": config.temperature if sampling.seed else 0.0,
            "top_k": config.top_k,
            "top_p": config.top_p,
            "min_p": config.min_p,
            "repetition_penalty": 1.0,
            "max_tokens": room,
            "min_tokens": min(max(config.min_completion_length - position, 0), room),
            "stop": stops,
            "detokenize": bool(stops),  # text costs most of the host's time for a token, and only stop strings need it
            "stop_token_ids": sorted(sampling.stop.ids),
            "logit_bias": dict.fromkeys(self.barred, -100.0) or None,
            "skip_special_tokens": False,
            "logprobs": 0,
            "flat_logprobs": True,
        }
