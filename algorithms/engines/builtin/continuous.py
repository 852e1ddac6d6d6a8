"""Continuous batching: every row has its own position, and the seat of one that ends goes to the next in the queue."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from algorithms.config.job import PREFILL_TOKENS
from algorithms.engines.builtin.fused_step import FusedStep
from algorithms.engines.builtin.kernel_check import trusts_decoding_kernels
from algorithms.engines.builtin.kv_cache import KVCache, Observation, Place, aligned
from algorithms.engines.builtin.plain_step import PlainStep
from algorithms.engines.builtin.prefill import NewPrompt, Prefill, in_passes
from algorithms.engines.builtin.request import Request
from algorithms.engines.builtin.seating import Occupant, Seating
from algorithms.engines.sampler import Sampler, plain_block_logsumexp
from algorithms.engines.signals.recording import Recording
from algorithms.model_input import Ids
from algorithms.models.fused.operators import block_logsumexp
from algorithms.models.packing import common_length
from algorithms.models.recurrent.delta_net import has_delta_layers
from algorithms.system.transfers import Download

SHORTEST_SPAN = 64  # the fewest places that a row attends over, if its arithmetic must not depend on other rows
STEPS_PER_BURST = 4  # on a GPU. A row that ends wastes the rest of its burst, and the next one


class Burst(NamedTuple):
    """A few decoding steps that are queued on the device, and whose tokens the host has yet to read."""

    rows: dict[Request, tuple[int, Occupant]]  # for each turn that it decodes, its index in the batch and its sequence
    steps: int
    last_tokens: Tensor  # [sequences], on the device
    tokens: Download  # [steps, sequences]


def runs_ahead(device: torch.device) -> bool:
    """Whether the device works through a queue while the host goes on, as a GPU does."""
    return device.type != "cpu"


class ContinuousBatch:
    """Decodes many sequences by continuous batching in one preallocated KV cache.

    Sequences that have the same prompt share its keys and values.
    """

    def __init__(
        self, fused_step: FusedStep, requests: Sequence[Request], width: int, recording: Recording, *, keeps_seats: bool
    ) -> None:
        """Allocate a KV cache and a sampler to decode `requests`, at most `width` at a time.

        With `keeps_seats`, an episode keeps its seat (its place in the batch and the cache) while its environment
        answers. Otherwise it leaves. Which sequences are then ready at a step depends on timing. For a resumed run on
        CPUs to be bit-identical, a sequence's arithmetic must not, so there its seat and the step's width are fixed,
        and the length of cache that it attends over follows from its own length.
        """
        self.fused_step = fused_step
        self.policy = fused_step.decoder.policy
        self.recording = recording
        self.keeps_seats = keeps_seats
        self.on_gpu = runs_ahead(self.policy.device)
        rows = [Occupant(request, index, keeps_seat=keeps_seats) for index, request in enumerate(requests)]
        self.seating = seating = Seating(rows, width, fixed=keeps_seats and not self.on_gpu)
        self.cache = KVCache(
            slots=len(seating.unfinished),
            slot_length=aligned(max(row.prefix for row in rows) + 1),
            rows_per_slot=seating.rows_per_slot,
            seats=len(seating.seats),
            seat_length=aligned(max(row.room for row in rows) + 1),
        )
        sampling = requests[0].sampling
        seeds = [row.request.sampling.seed for row in seating.rows[: len(seating.seats)]]
        self.sampler = Sampler(
            sampling.config, seeds, self.policy.device, sampling.stop.ids, self.policy.inputs.unsampled_ids
        )
        self._by_episode = {row.request.episode: row for row in rows}
        self._latest_prefill: tuple[int, Ids] = (0, ())  # its slot, and its prompt's tokens
        self._unread: Burst | None = None  # on a GPU, the burst that runs while the host reads the one before

    def run(self, on_progress: Callable[[], None], on_turn_end: Callable[[Request], None]) -> Iterator[bool]:
        """Decode until every sequence has left the batch, calling `on_turn_end` with each request that ends.

        Yields True after each burst of decoding steps, and False while all sequences wait for their environments.
        """
        seating = self.seating
        while seating.has_queue or seating.seated:
            self._refill(on_progress)
            ready = {seat: row for seat, row in seating.seated.items() if self._steps_left(row)}
            if self.keeps_seats:
                for seat, row in ready.items():
                    self._read_observation(seat, row)
            queued = self._queue_burst(ready) if ready else None
            due = self._unread if self.on_gpu else queued
            self._unread = queued if self.on_gpu else None
            if due:
                self._take_tokens(due, on_turn_end)
            yield bool(queued or due)
            for seat, row in seating.seated.items():
                if not (self._has_unread(row) or row.is_between_turns):
                    seating.release(seat)

    def resume(self, request: Request) -> bool:
        """Continue an episode with its next turn, from the KV cache that it has kept in this batch.

        Returns whether that was possible. If not, the episode leaves the batch.
        """
        row = self._by_episode.get(request.episode)
        if row is None or not row.is_between_turns:
            return False
        row.is_between_turns = False
        return row.continue_with(request)

    def release(self, episode: int) -> None:
        """Let an episode that has ended give up the place in the KV cache that it kept between turns."""
        if row := self._by_episode.get(episode):
            row.is_between_turns = False

    def _has_unread(self, row: Occupant) -> bool:
        """Whether a sequence's latest token must still go through the model.

        It must if another token is to be sampled, or if a hook has yet to record the final token's activations.
        """
        return bool(row.request.room or (self.recording.hooks and row.cached < len(row.tokens)))

    def _cached(self, row: Occupant) -> int:
        """How many of a sequence's own tokens will be in the KV cache once the device has done all that is queued."""
        if self._unread and row.request in self._unread.rows:
            return min(row.cached + self._unread.steps, self._last_place(row) + 1)
        return row.cached

    def _steps_left(self, row: Occupant) -> int:
        """The most decoding steps that a sequence may need beyond those that are queued."""
        return self._last_place(row) + 1 - self._cached(row) if self._has_unread(row) else 0

    def _refill(self, on_progress: Callable[[], None]) -> None:
        """Admit waiting sequences to the batch, prefilling their prompts, and move running ones into any gaps left."""
        seating = self.seating
        # With fixed seats each prompt has its own pass, since timing decides which prompts find a slot together.
        for prompts in in_passes(self._new_prompts(), 0 if seating.fixed else PREFILL_TOKENS[self.on_gpu]):
            on_progress()
            self._prefill(prompts)
        admitted = dict(seating.fill_seats())
        for seat, row in admitted.items():
            self.sampler.reseed(seat, row.request.sampling.seed)
            row.shift = self.policy.inputs.position_shift(row.prompt.tokens)
        if admitted and self.cache.states.own:
            self.cache.states.fork(*self.policy.tensor([[row.slot for row in admitted.values()], [*admitted]]))
        if moves := seating.close_gaps():
            moved = {seat: row for seat, row in seating.seated.items() if seat in moves.values()}
            sources, targets = self.policy.tensor([[*moves], [*moves.values()]])
            self.cache.move(sources, targets, max(map(self._cached, moved.values())))
            for seat, row in moved.items():
                self.sampler.reseed(seat, row.request.sampling.seed)

    def _new_prompts(self) -> Iterator[NewPrompt]:
        """Give waiting prompts their slots in the KV cache, and yield each with what it shares with the one before.

        Nothing is shared if a hook must record the prompts' activations, or if the model has recurrent layers, whose
        state is kept only at a prompt's end.
        """
        is_whole = self.recording.hooks or has_delta_layers(self.policy.model.config)
        for slot, prompt in self.seating.fill_slots():
            source, before = self._latest_prefill
            self._latest_prefill = slot, prompt.tokens
            yield NewPrompt(prompt, slot, source, 0 if is_whole else common_length(before, prompt.tokens[:-1]))

    def _prefill(self, prompts: list[NewPrompt]) -> None:
        """Compute these prompts' keys and values into the KV cache, in one forward pass."""
        layout = Prefill(self.cache, prompts, self.policy)
        self.policy.run_through(layout.tokens, layout, layout.positions)
        self.recording.after_prefill([prompt.model_input for prompt in prompts])

    def _read_observation(self, seat: int, row: Occupant) -> None:
        """Add a turn's last token and the environment's reply to a sequence's KV cache, in one forward pass.

        The reply's final token is left for the next decoding step. `seat` is the sequence's index in the batch.
        """
        if unread := row.tokens[row.cached : -1]:
            layout = Observation(self.cache, row.slot, row.prefix, seat, row.cached)
            inputs = self.policy.inputs
            self.policy.run_through(unread, layout, row.prefix + row.cached + row.shift + inputs.positions(unread))
            row.cached += len(unread)
            row.shift += inputs.position_shift(unread)

    def _take_tokens(self, burst: Burst, on_turn_end: Callable[[Request], None]) -> None:
        """Wait for a burst's tokens, and append each to its request unless that has ended."""
        by_seat = burst.tokens.result().T.tolist()
        for request, (seat, row) in burst.rows.items():
            if row.request is not request:  # the episode has gone on to its next turn
                continue
            for token in by_seat[seat]:
                if not self._has_unread(row):
                    break
                row.cached += 1
                if request.room:
                    row.tokens.append(token)
                    request.append(token)
                    if request.is_over:
                        row.is_between_turns = self.keeps_seats
                        on_turn_end(request)

    def _last_place(self, row: Occupant) -> int:
        """The last index, in the sequence's own part of the KV cache, at which a step may write a token's keys.

        It is one higher if hooks record activations, since the final token must then go through the model too.
        """
        return row.room if self.recording.hooks else row.room - 1

    def _queue_burst(self, ready: dict[int, Occupant]) -> Burst:
        """Queue a few decoding steps for the sequences in `ready`, by their index in the batch, without waiting."""
        steps = min(STEPS_PER_BURST if self.on_gpu else 1, max(map(self._steps_left, ready.values())))
        tokens = self._decode(ready, steps)
        return Burst({row.request: (seat, row) for seat, row in ready.items()}, steps, tokens[-1], Download(tokens))

    def _decode(self, ready: dict[int, Occupant], steps: int) -> Tensor:
        """Sample `steps` tokens for each of the batch's first sequences, and return them as [steps, sequences].

        Indices that are not in `ready` are idle, and their tokens mean nothing.
        """
        rows = len(self.seating.seats) if self.seating.fixed else max(ready) + 1
        step = self._step(ready, rows, steps)
        unread = self._unread.rows if self._unread else {}
        columns = [
            (self._last_place(row), row.start, unread.get(row.request, [-1])[0])
            if (row := ready.get(seat))
            else (-1, 0, -1)
            for seat in range(rows)
        ]
        last, starts, seats_before, seats = self.policy.tensor([*zip(*columns, strict=True), range(rows)])
        if self._unread:  # a sequence that is in the burst before goes on from a token that the host has not seen
            step.tokens.copy_(self._unread.last_tokens[seats_before].where(seats_before >= 0, step.tokens))
        sum_blocks = block_logsumexp if step is self.fused_step else plain_block_logsumexp
        owners = [ready[seat].index if seat in ready else -1 for seat in range(rows)]
        chosen = []
        for _ in range(steps):
            chosen.append(self.sampler.choose(step.logits(), seats, starts + step.cached.minimum(last), sum_blocks))
            self.recording.after_decoding(owners)
            step.tokens.copy_(chosen[-1])
            step.cached.add_(step.cached < last)  # a row that has ended stays within the model's context
        return torch.stack(chosen)

    def _step(self, ready: dict[int, Occupant], rows: int, steps: int) -> FusedStep | PlainStep:
        """Set up `steps` decoding steps over the batch's first `rows` sequences, with a GPU's kernels if they work."""
        places = {
            seat: Place(row.tokens[-1], self._cached(row), row.prefix, row.slot, row.member, row.shift)
            for seat, row in ready.items()
        }
        if self.on_gpu and all(trusts_decoding_kernels(self.policy.device, heads) for heads in self.cache.heads):
            return self.fused_step.start(self.cache, places, rows)
        if self.seating.fixed:
            spans = {max(SHORTEST_SPAN, 1 << place.cached.bit_length()) for place in places.values()}
        else:
            spans = {aligned(max(place.cached for place in places.values()) + steps)}
        within_seats = sorted({min(span, self.cache.seat_length) for span in spans})
        return PlainStep(self.fused_step.decoder, self.cache, places, rows, within_seats)
