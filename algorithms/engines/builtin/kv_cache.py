"""The keys and values of a batch being generated, and the layout of a pass that adds an observation to them.

The cache is allocated once. It has a slot for each prompt, which its rows share, and a seat for each row's own tokens.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from algorithms.engines.builtin.recurrent_states import RecurrentStates
from algorithms.models.attention import causal_attention

ALIGNMENT = 8  # of lengths in the cache: a GPU's quick matmuls need rows of a multiple of 16 bytes


def aligned(length: int) -> int:
    """Round a length in the KV cache up to a multiple of `ALIGNMENT`."""
    return length + -length % ALIGNMENT


class Place(NamedTuple):
    """Where one sequence stands in the KV cache at the start of a decoding step."""

    token: int  # the one that the step reads
    cached: int  # how many of its own tokens are in its seat
    prefix: int  # how many tokens of its prompt are in its slot
    slot: int
    member: int  # its number among the sequences of its slot
    shift: int = 0  # its position less its token's index, which images may make negative


class Heads(NamedTuple):
    """The shape and precision of one layer's attention heads."""

    queries: int
    keys: int
    key_size: int
    value_size: int
    dtype: torch.dtype


@dataclass
class KVCache:
    """A batch's keys and values by layer, with each prompt stored once for the sequences that share it.

    `shared` has a "slot" for each prompt. `own` has a "seat" for each sequence (row), with the tokens after its prompt.
    """

    slots: int
    slot_length: int
    rows_per_slot: int
    seats: int
    seat_length: int
    shared: dict[nn.Module, list[Tensor]] = field(default_factory=dict)  # [slots, kv_heads, slot_length, head_dim]
    own: dict[nn.Module, list[Tensor]] = field(default_factory=dict)  # [seats, kv_heads, seat_length, head_dim]
    states: RecurrentStates = field(default_factory=RecurrentStates)  # of a hybrid's other layers
    heads: set[Heads] = field(default_factory=set)  # the kinds that its layers have

    @property
    def bytes_per_token(self) -> int:
        """The bytes of one token's keys and values in all layers."""
        return sum(tensor[0, :, 0].nbytes for tensors in self.own.values() for tensor in tensors)

    def allocate(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Allocate a layer's KV cache, for prompts and for sequences, if it has none yet.

        It takes the heads and dtype of `key` and `value`. It starts as zeros, since a masked value is still multiplied
        by its weight of 0.
        """
        self.heads.add(Heads(query.size(1), key.size(1), key.size(3), value.size(3), value.dtype))
        for part, count, length in (
            (self.shared, self.slots, self.slot_length),
            (self.own, self.seats, self.seat_length),
        ):
            if layer not in part:
                part[layer] = [x.new_zeros(count, x.size(1), length, x.size(3)) for x in (key, value)]

    def move(self, sources: Tensor, targets: Tensor, length: int) -> None:
        """Copy the keys and values of sequences' first `length` own tokens from batch indices `sources` to `targets`.

        This covers every layer. The shared prompts stay where they are.
        """
        self.states.move(sources, targets)
        for tensors in self.own.values():
            for tensor in tensors:
                tensor[targets, :, :length] = tensor[sources, :, :length]


@dataclass
class Observation:
    """The attention layout of a pass that adds several tokens, such as an environment's reply, to one sequence.

    In the KV cache, `slot` holds the sequence's shared prompt and `seat` its own tokens.
    """

    cache: KVCache
    slot: int
    prefix: int  # how many tokens of the slot the row sees
    seat: int
    start: int  # how many tokens the row's seat already holds

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache = self.cache
        end = self.start + key.size(2)
        whole = []
        for shared, own, new in zip(cache.shared[layer], cache.own[layer], (key, value), strict=True):
            own[self.seat, :, self.start : end] = new[0]
            whole.append(torch.cat([shared[self.slot, :, : self.prefix], own[self.seat, :, :end]], dim=1)[None])
        return causal_attention(query, whole[0], whole[1], scale)
