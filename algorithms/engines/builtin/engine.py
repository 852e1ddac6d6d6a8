"""The built-in engine, which samples with the policy itself and runs each distinct prompt only once."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from algorithms.engines.builtin.continuous import ContinuousBatch
from algorithms.engines.builtin.cuda_graph import Graphs
from algorithms.engines.builtin.decoders import Decoder
from algorithms.engines.builtin.fused_step import FusedStep
from algorithms.engines.builtin.padded import decode_padded, padded_batches
from algorithms.engines.builtin.request import Request
from algorithms.engines.engine import Generation, Sampling
from algorithms.engines.signals.recording import Recording, hooks_for
from algorithms.model_input import ModelInput
from algorithms.models.experts import experts_by_layer
from algorithms.models.longrope import rope_switch, short_tokens
from algorithms.models.policy import Policy
from algorithms.models.recurrent.delta_net import has_delta_layers


class BuiltinEngine:
    """An `Engine` that samples with the policy itself, in rounds that start once every open episode has a request.

    So the batches do not depend on how quickly environments answer, and a resumed run on CPUs is bit-identical. An
    episode whose next input extends its last turn usually stays in the batch with its KV cache, and needs no further
    round.
    """

    def __init__(self, policy: Policy, batch_size: int, merges_lora: bool = False) -> None:
        """Set up sampling from `policy`, for at most `batch_size` sequences at once.

        With `merges_lora`, decoding uses a copy of the weights with LoRA merged in.
        """
        self.policy = policy
        self.batch_size = batch_size
        self.merges_lora = merges_lora
        self.decoder = Decoder(policy)
        self.fused_step = FusedStep(self.decoder, Graphs(self.decoder, batch_size))
        self._open: set[int] = set()  # the episodes that may still submit
        self._queue: dict[int, Request] = {}  # the turns that wait for the next round, by their episodes
        self._batch: ContinuousBatch | None = None
        self._work: Iterator[bool] = iter(())
        self._policy_version = 0

    @contextlib.contextmanager
    def serving(self, episodes: int, policy_version: int | None, on_progress: Callable[[], None]) -> Iterator[None]:
        self._open = set(range(episodes))
        self._queue = {}
        self._policy_version = policy_version or 0
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if episodes:
                rows = min(episodes, self.batch_size)
                stack.enter_context(self.decoder.with_current_weights(rows, merged=self.merges_lora))
            self._work = stack.enter_context(contextlib.closing(self._rounds(on_progress)))
            yield

    def submit(self, model_input: ModelInput, sampling: Sampling, episode: int) -> Future[Generation]:
        request = Request(model_input, sampling, episode)
        if not (self._batch and self._batch.resume(request)):
            self._queue[episode] = request
        return request.reply

    def release(self, episode: int) -> None:
        self._open.discard(episode)
        if self._batch:
            self._batch.release(episode)

    def advance(self) -> bool:
        return next(self._work, False)

    def close(self) -> None:
        """Do nothing, since this engine holds memory only while it is serving."""

    def _rounds(self, on_progress: Callable[[], None]) -> Generator[bool, None, None]:
        """Decode the queued requests, each time every open episode has one, until all episodes have ended.

        Yields True after each piece of work, and False while it waits.
        """
        while self._open:
            if not self._open.issubset(self._queue):
                yield False
                continue
            requests, longest = self._take_next_round()
            if self.policy.shares_prefix:
                yield from self._decode_continuously(requests, on_progress)
            else:
                yield from self._decode_padded(requests, longest, on_progress)
            self._queue |= {request.episode: request for request in requests if not request.is_over}

    def _take_next_round(self) -> tuple[list[Request], float]:
        """Take the queued requests that can share a batch, usually all. Return them and their limit on total tokens.

        A sequence that reaches the length at which LongRoPE changes its frequencies is paused. It goes on among the
        long ones, from a new KV cache.
        """
        waiting = [self._queue[episode] for episode in sorted(self._queue)]
        requests = [request for request in waiting if request.can_share_a_batch_with(waiting[0])]
        longest = self.policy.context or math.inf
        if switch := rope_switch(self.policy.model.config):
            for request in requests:
                room = short_tokens(request.model_input, switch)
                request.pause_at = room if room > len(request.tokens) else None
            if short := [request for request in requests if request.pause_at]:
                requests = short
                longest = switch + 1
        for request in requests:
            del self._queue[request.episode]
        return requests, longest

    def _decode_continuously(self, requests: list[Request], on_progress: Callable[[], None]) -> Iterator[bool]:
        """Decode these requests in one continuous batch, yielding True after work and False while waiting.

        Each request's future is resolved as it ends, or at the batch's end if activations are recorded for rewards.
        """
        sampling = requests[0].sampling
        has_later_turns = sampling.episode_room is not None
        can_record = not has_later_turns and rope_switch(self.policy.model.config) is None  # a recording cannot pause
        recording = Recording(hooks_for(self.policy, sampling.signals) if can_record else {})
        keeps_seats = has_later_turns and self._can_keep_cache_between_turns()
        with recording.running():
            self._batch = self._new_batch(requests, recording, keeps_seats)
            try:
                yield from self._batch.run(on_progress, (lambda _: None) if recording.hooks else self._answer)
            finally:
                self._batch = None
        if recording.hooks:
            signals = recording.signals([(request.model_input, len(request.tokens)) for request in requests])
            for request, own in zip(requests, signals, strict=True):
                self._answer(request, own)
            yield True

    def _new_batch(self, requests: list[Request], recording: Recording, keeps_seats: bool) -> ContinuousBatch:
        return ContinuousBatch(self.fused_step, requests, self.batch_size, recording, keeps_seats=keeps_seats)

    def _decode_padded(
        self, requests: list[Request], longest: float, on_progress: Callable[[], None]
    ) -> Iterator[bool]:
        """Decode requests in ordinary padded batches, for a model whose sequences cannot share a prompt's KV cache.

        `longest` is the most tokens that a padded sequence may reach. Yields True after each batch.
        """
        for batch in padded_batches(requests, self.batch_size, longest):
            decode_padded(self.policy, batch, on_progress)
            for request in batch:
                if request.is_over:
                    self._answer(request)
            yield True

    def _can_keep_cache_between_turns(self) -> bool:
        """Whether an episode may keep its place in the batch, and its KV cache, while its environment answers.

        LongRoPE needs a new cache at the length where its frequencies change. An MoE expert's matmul has as many rows
        as tokens chose that expert, so on a CPU its rounding would depend on the other episodes' pace. A recurrent
        state cannot be wound back past the tokens that a GPU decodes beyond a turn's end.
        """
        model = self.policy.model
        is_routed_on_cpu = self.policy.device.type == "cpu" and experts_by_layer(model)
        return rope_switch(model.config) is None and not (is_routed_on_cpu or has_delta_layers(model.config))

    def _answer(self, request: Request, signals: Mapping[str, Any] | None = None) -> None:
        """Resolve a finished request's future with its tokens and `signals`, the activations recorded for rewards."""
        if request.sampling.episode_room is None:
            self._open.discard(request.episode)
        generation = Generation(request.tokens, request.is_finished, (), self._policy_version, signals or {})
        request.reply.set_result(generation)
