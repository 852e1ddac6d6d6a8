"""Attention over a packed row: one variable-length flash attention call per layer, or else one call per segment."""

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import varlen

from algorithms.models.attention import causal_attention
from algorithms.models.kernels import disagreement, random_inputs
from algorithms.models.packing import PackedRow
from algorithms.models.pairs import Pair
from algorithms.models.recurrent.delta_net import Projected
from algorithms.models.recurrent.tree import SegmentTree
from algorithms.system.device import has_flash_attention
from algorithms.system.slow_paths import fall_back
from algorithms.system.transfers import upload, upload_integers


class PackedLayout:
    """Computes attention and recurrence over a prefix tree of prompts and completions, packed into one token sequence.

    Each segment (a node of the tree) sees its ancestors' tokens and, causally, its own.
    """

    def __init__(self, row: PackedRow, device: torch.device) -> None:
        self.row = row
        self.device = device
        self._masks: dict[object, Tensor] = {}
        self.query_lengths = [len(segment) for segment in row.segments]
        self.key_lengths = [sum(self.query_lengths[segment] for segment in path) for path in row.paths]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return (self.in_one_call if can_attend_in_one_call(query, value) else self.by_segment)(query, key, value, scale)

    def recur(self, layer: nn.Module, inputs: Projected) -> Tensor:
        return self._tree.run(layer, inputs)[0]

    @functools.cached_property
    def _tree(self) -> SegmentTree:
        return SegmentTree(self.row.segments, self.row.paths, len(self.row.tokens), self.device)

    def by_segment(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend over a packed prefix tree with one call per segment (a node of the tree).

        This is the fallback for variable-length flash attention.
        """
        # One split, not a slice each: a slice's gradient is a zero tensor as long as the whole row.
        queries, keys, values = (tensor.split(self.query_lengths, dim=2) for tensor in (query, key, value))
        outputs = []
        for own, path in zip(queries, self.row.paths, strict=True):
            seen_keys, seen_values = (torch.cat([parts[at] for at in path], dim=2) for parts in (keys, values))
            outputs.append(causal_attention(own, seen_keys, seen_values, scale, self._masks))
        return torch.cat(outputs, dim=1)

    def in_one_call(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend over a packed prefix tree in one variable-length flash attention call.

        Each segment (a node of the tree) sees its ancestors' keys and, causally, its own.
        """
        key, value = (tensor.squeeze(0).transpose(0, 1).index_select(0, self._seen) for tensor in (key, value))
        return self._sequences.attend(query.squeeze(0).transpose(0, 1), key, value, scale)[None]

    @functools.cached_property
    def _seen(self) -> Tensor:
        """The indices of the keys that each node of the prefix tree sees: its ancestors' and its own."""
        tokens = [np.arange(segment.start, segment.stop, dtype=np.int32) for segment in self.row.segments]
        seen = np.concatenate([tokens[segment] for segment in itertools.chain(*self.row.paths)])
        return upload(torch.from_numpy(seen), self.device)

    @functools.cached_property
    def _sequences(self) -> "VarlenSequences":
        return VarlenSequences(self.query_lengths, self.key_lengths, self.device)


class VarlenSequences:
    """Sequences of several lengths that lie end to end, over which flash attention takes one call."""

    def __init__(self, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> None:
        self.longest = max(query_lengths), max(key_lengths)
        self.ends = [
            upload_integers([0, *itertools.accumulate(lengths)], device, torch.int32)
            for lengths in (query_lengths, key_lengths)
        ]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend causally within each sequence, whose queries are its last tokens'. Tensors are [tokens, heads, d]."""
        query_ends, key_ends = self.ends
        found = varlen.varlen_attn(
            query,
            key,
            value,
            query_ends,
            key_ends,
            *self.longest,
            scale=scale,
            window_size=(-1, 0),  # causal
            **_grouped_query_option(),
        )
        assert isinstance(found, Tensor)
        return found


def can_attend_in_one_call(query: Tensor, value: Tensor) -> bool:
    """Whether variable-length flash attention takes these heads, and has passed its check on their device."""
    return has_flash_attention(query, value) and trusts_varlen(query.device)


def _grouped_query_option() -> dict[str, Any]:
    """The keyword that lets `varlen_attn` take fewer key heads than query heads.

    torch 2.11 has no such keyword, and hands the heads to flash attention as they are.
    """
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}


@functools.cache
def trusts_varlen(device: torch.device) -> bool:
    """Whether torch's variable-length attention passes its check on this device. Warns once if not.

    The check runs on the first call, which comes from the probe of a model's attention.
    """
    if problem := varlen_problem(device):
        fall_back("varlen_attn", problem, "Attention takes a call for each completion, and not one for each layer.")
    return not problem


def varlen_problem(device: torch.device) -> str | None:
    """Return how variable-length attention differs from one call per segment, or None if only by rounding.

    The check uses a packed row whose prefix tree has three levels.
    """
    system = [1] * 20
    texts = [([*system, 2, 3], [4] * 5), ([*system, 2, 3], [5] * 40), ([*system, 6, 7], [8]), ([9], [2, 3])]
    row = PackedRow.of([Pair.of(prompt, completion) for prompt, completion in texts])
    layout = PackedLayout(row, device)
    shapes = [(1, heads, len(row.tokens), 64) for heads in (4, 2, 2)]
    return disagreement(
        functools.partial(layout.in_one_call, scale=0.5),
        functools.partial(layout.by_segment, scale=0.5),
        *random_inputs(device, torch.bfloat16, *shapes),
    )
