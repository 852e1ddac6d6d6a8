"""A decoding step on a GPU, with Triton kernels that read each cached key once, replayed as a CUDA graph."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from algorithms.engines.builtin.cuda_graph import Graphs
from algorithms.engines.builtin.decoders import Decoder
from algorithms.engines.builtin.kv_cache import KVCache, Place
from algorithms.engines.builtin.recurrent_states import RecurrentStates
from algorithms.models.fused import operators
from algorithms.models.recurrent.delta_net import Projected
from algorithms.system.transfers import upload_integers

IDLE = Place(token=0, cached=-1, prefix=1, slot=0, member=0)  # it reads token 0 at position 0, and caches nothing


@dataclass
class FusedLayout:
    """The attention layout of a decoding step that runs on `operators.cached_attention`, which explains its fields."""

    caches: Mapping[nn.Module, Tensor]
    places: Tensor
    states: RecurrentStates

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
        return operators.cached_attention(query, key, value, self.caches[layer], self.places, scale)[None]

    def recur(self, layer: nn.Module, inputs: Projected) -> Tensor:
        return self.states.step(layer, inputs)


def cache_table(cache: KVCache) -> list[list[int]]:
    """For each layer, the addresses and lengths by which `operators.cached_attention` finds the KV cache."""
    lengths = [cache.slot_length, cache.seat_length]
    return [
        [tensor.data_ptr() for tensor in (*cache.shared[layer], *own)] + lengths for layer, own in cache.own.items()
    ]


def fused_state(places: Mapping[int, Place], rows: int) -> list[tuple[int, ...]]:
    """For each of `rows` sequences its token, the `places` of `operators.cached_attention`, and its first position."""
    sharing: list[tuple[int, int, int]] = []
    by_slot = sorted((place.slot, seat) for seat, place in places.items())
    for _, members in itertools.groupby(by_slot, key=lambda pair: pair[0]):
        seats = [seat for _, seat in members]
        sharing += [(seat, before, len(seats) - before) for before, seat in enumerate(seats)]
    sharing += [(0, 0, 0)] * (rows - len(sharing))
    own = [places.get(seat, IDLE) for seat in range(rows)]
    columns = [(*place[:4], *shared, place.prefix + place.shift) for place, shared in zip(own, sharing, strict=True)]
    return [*zip(*columns, strict=True)]


@dataclass
class FusedStep:
    """Computes the next-token logits of a batch's sequences on a GPU. The caller advances `tokens` and `cached`.

    One serves all of an engine's batches. Its graphs read only its two small tensors and the weights, so they outlive
    the KV cache, whose memory the update needs.
    """

    decoder: Decoder
    graphs: Graphs
    _state: Tensor | None = None  # [8, the most sequences]: see `fused_state`
    _table: Tensor | None = None  # [layers, 6]: see `cache_table`
    _caches: dict[nn.Module, Tensor] = field(default_factory=dict)  # each layer's row of `_table`
    _states: Callable[[], RecurrentStates | None] = lambda: None  # a weak reference, so that they end with their batch
    tokens: Tensor = field(init=False)
    cached: Tensor = field(init=False)

    def start(self, cache: KVCache, places: Mapping[int, Place], rows: int) -> "FusedStep":
        """Make the next steps decode the sequences of `places`, by their indices among the batch's first `rows`."""
        device = self.decoder.policy.device
        table = upload_integers(cache_table(cache), device)
        state = upload_integers(fused_state(places, self.graphs.widths[-1]), device)
        self._table = table if self._table is None else self._table.copy_(table)
        self._state = state if self._state is None else self._state.copy_(state)
        self._caches = dict(zip(cache.own, self._table, strict=True))
        self._states = weakref.ref(cache.states)
        self.tokens, self.cached = self._state[:2, :rows]
        return self

    def logits(self) -> Tensor:
        decoder = self.decoder
        rows = len(self.tokens)
        if not decoder.is_checked or decoder.ours is None:
            return decoder(*self._inputs(rows), with_kernels=True)
        layers = functools.partial(decoder.ours.hidden_states, with_kernels=True)
        hidden = self.graphs.run(lambda width: layers(*self._inputs(width)), rows)
        return decoder.ours.head(hidden)

    def _inputs(self, rows: int) -> tuple[Tensor, Tensor, FusedLayout]:
        """The tokens, positions and attention layout of a step over the batch's first `rows` sequences."""
        states = self._states()
        assert self._state is not None and states is not None
        state = self._state[:, :rows]
        return state[0], torch.add(state[1], state[-1]), FusedLayout(self._caches, state[1:-1], states)
