"""Generation in a rehearsal. Decoding every token would take hours, and only the last one can set the peak."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from algorithms.config.job import Job
from algorithms.engines.builtin.continuous import STEPS_PER_BURST, Burst, ContinuousBatch
from algorithms.engines.builtin.cuda_graph import Graphs
from algorithms.engines.builtin.engine import BuiltinEngine
from algorithms.engines.builtin.prefill import NewPrompt
from algorithms.engines.builtin.request import Request
from algorithms.engines.builtin.seating import Occupant
from algorithms.engines.signals.recording import Recording
from algorithms.engines.vllm.backend import Sampled, VllmRequest
from algorithms.engines.vllm.process import served_lora_rank
from algorithms.engines.vllm.weights import adapter_weights, merged_weights
from algorithms.models.actor import Actor
from algorithms.models.fused.operators import rows_per_tile
from algorithms.rehearsal.inputs import distinct_tokens
from algorithms.rehearsal.meta_gpu import META, MetaGpu
from algorithms.rehearsal.records import DecodingCost
from algorithms.system.transfers import Download
from rewards.errors import RunError


@dataclass
class DecodingMeter:
    """The state that all generation batches of a rehearsal (a run on a simulated GPU) share.

    It holds the counted cost of decoding one token, and numbers the made-up completions.
    """

    gpu: MetaGpu
    per_token: DecodingCost | None = None  # of the first batch that is decoded
    later_captures: int | None = None  # the most CUDA graphs captured in a rollout that was not its engine's first
    completions: Iterator[int] = field(default_factory=itertools.count)  # numbers them, so that their texts differ


class CountedGraphs(Graphs):
    """CUDA graphs on a simulated GPU, which counts their captures and runs a replay as the eager step."""

    captures = 0

    def _add(self, work: Callable[[], Tensor], width: int) -> None:
        self.captures += 1
        self._replays[width] = work


class SkippingEngine(BuiltinEngine):
    """The built-in generation engine on a simulated GPU, running only the passes that can set peak memory."""

    def __init__(self, meter: DecodingMeter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.meter = meter
        self.graphs = self.fused_step.graphs = CountedGraphs(self.decoder, self.batch_size)
        self._has_served = False

    @contextlib.contextmanager
    def serving(self, episodes: int, policy_version: int | None, on_progress: Callable[[], None]) -> Iterator[None]:
        before = self.graphs.captures
        with super().serving(episodes, policy_version, on_progress):
            yield
        if self._has_served:
            self.meter.later_captures = max(self.meter.later_captures or 0, self.graphs.captures - before)
        self._has_served = True

    def _new_batch(self, requests: list[Request], recording: Recording, keeps_seats: bool) -> ContinuousBatch:
        return SkippingBatch(self, requests, recording)

    def _decode_padded(self, *_: Any) -> Iterator[bool]:
        raise RunError("it cannot share prompts, and transformers' own generate needs the tokens' values")


class SkippingBatch(ContinuousBatch):
    """A generation batch on a simulated GPU, which skips most forward passes and makes up their tokens.

    It runs its first and its largest prefill, its first burst of decoding steps, and one halfway through.
    """

    def __init__(self, engine: SkippingEngine, requests: list[Request], recording: Recording) -> None:
        # The made-up text calls no tool, and the cache has the same size whether rows keep their seats or not.
        super().__init__(engine.fused_step, requests, engine.batch_size, recording, keeps_seats=False)
        self.meter = engine.meter
        stop_ids = requests[0].sampling.stop.ids
        self._texts = {row: distinct_tokens(next(self.meter.completions), stop_ids) for row in self.seating.rows}
        self._largest_prefill = 0
        self._has_decoded = False

    def _prefill(self, prompts: list[NewPrompt]) -> None:
        tokens = sum(len(prompt.model_input) for prompt in prompts)
        if tokens > self._largest_prefill or self.recording.hooks:
            super()._prefill(prompts)
            self._largest_prefill = tokens

    def _queue_burst(self, ready: dict[int, Occupant]) -> Burst:
        steps = min(STEPS_PER_BURST, max(map(self._steps_left, ready.values())))
        if not self._has_decoded:
            self._decode(ready, 2)  # the decoder's first step is its check
            self._has_decoded = True
        if self.meter.per_token is None and all(2 * (self._cached(row) + steps) > row.room for row in ready.values()):
            self.meter.per_token = self._cost_of_a_step(ready)
        rows = max(ready) + 1
        texts = [[next(self._texts[ready[seat]]) if seat in ready else 0 for seat in range(rows)] for _ in range(steps)]
        turns = {row.request: (seat, row) for seat, row in ready.items()}
        return Burst(turns, steps, torch.empty(rows, dtype=torch.long, device=META), Download(torch.tensor(texts)))

    def _cost_of_a_step(self, ready: dict[int, Occupant]) -> DecodingCost:
        """Run one decoding step, and return its operators, host syncs and bytes.

        The attention kernels find the KV cache by its address, so their reads follow from the sequences' lengths.
        """
        gpu = self.meter.gpu
        ops = gpu.ops
        syncs = gpu.syncs.total()
        moved = gpu.moved
        self._decode(ready, 1)
        cache = self.cache
        sharing = min(rows_per_tile(heads.queries // heads.keys) for heads in cache.heads)
        prompts = collections.Counter((row.slot, row.prefix) for row in ready.values())
        own_tokens = sum(self._cached(row) + 1 for row in ready.values())
        read_tokens = own_tokens + sum(prefix * math.ceil(rows / sharing) for (_, prefix), rows in prompts.items())
        least_tokens = own_tokens + sum(prefix for _, prefix in prompts)
        # Between its two kernels, attention writes and reads its partial result, and it reads its queries again.
        queries = max(heads.queries * heads.key_size * heads.dtype.itemsize for heads in cache.heads)
        between_kernels = 3 * len(ready) * len(cache.own) * queries
        states = 2 * len(ready) * cache.states.bytes_per_sequence  # read and written
        return DecodingCost(
            ops=gpu.ops - ops,
            syncs=gpu.syncs.total() - syncs,
            is_graphed=self.fused_step.decoder.is_ours,
            moved_bytes=gpu.moved - moved + between_kernels + read_tokens * cache.bytes_per_token,
            least_bytes=self._weights_read() + least_tokens * cache.bytes_per_token + states,
        )

    def _weights_read(self) -> int:
        """The bytes of the weights that a decoding step must read: all but a vision tower's, and untied embeddings."""
        model = self.policy.language_model
        weights = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        embeddings = model.get_input_embeddings().weight
        unread = 0 if embeddings is model.get_output_embeddings().weight else embeddings.nbytes
        return sum(getattr(one, "ds_numel", one.numel()) * one.element_size() for one in weights) - unread


class AbsentVllm:
    """Stands in for vLLM on a simulated GPU: it holds the memory planned for vLLM, and makes up completions."""

    def __init__(self, actor: Actor, job: Job, *_: Any) -> None:
        rollout = actor.recipe.rollout
        self.policy = actor.policy
        self.bytes = int(job.sizes.vllm_bytes)
        self.written = itertools.count()  # completions
        self.loaded_version = 0
        self.weights = adapter_weights if rollout.has_server and served_lora_rank(actor) else merged_weights
        self.awake = None if rollout.vllm.sleep else torch.empty(self.bytes, dtype=torch.uint8, device=META)

    @contextlib.contextmanager
    def serving(self, policy_version: int) -> Iterator[None]:
        collections.deque(self.weights(self.policy), maxlen=0)
        if self.awake is None:
            torch.empty(self.bytes, dtype=torch.uint8, device=META)
        yield

    def submit(self, request: VllmRequest) -> Future[Sampled]:
        length = request.options["max_tokens"]
        reply = Future[Sampled]()
        text = distinct_tokens(next(self.written), request.options["stop_token_ids"])
        reply.set_result(Sampled([*itertools.islice(text, length)], [1.0] * length))
        return reply

    def advance(self) -> bool:
        return False

    def close(self) -> None:
        self.awake = None
