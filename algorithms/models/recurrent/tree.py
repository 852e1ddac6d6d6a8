"""Run a recurrent layer over segments of one row of tokens, each of which goes on from its parent's last state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from algorithms.models.recurrent.delta_net import Projected, State, empty_state, scan
from algorithms.system.transfers import upload, upload_integers

CHUNK = 64  # the delta rule pads every sequence to a multiple of this anyway
LEAST_FILL = 0.7  # of the longest segment in a batch, that another must have to be padded to it


class _Batch(NamedTuple):
    """Segments of similar length whose parents are done, and which are scanned side by side."""

    tokens: Tensor  # [segments * longest]: indices into the row. Padding has the index after its end
    lengths: Tensor
    parents: Tensor  # indices into the states so far, of which the first is the empty one


class SegmentTree:
    """The order in which a recurrent layer scans a tree of segments: level by level, in padded batches."""

    def __init__(
        self, segments: Sequence[range], paths: Sequence[Sequence[int]], row_length: int, device: torch.device
    ) -> None:
        """`paths` lists each segment's ancestors and then itself. A token in no segment gets no usable output."""
        self.batches: list[_Batch] = []
        state_of: dict[int, int] = {}
        outputs = np.zeros(row_length, dtype=np.int64)  # where each token's output is among those of all batches
        done = 0
        for members in _in_batches(segments, paths):
            starts, lengths = np.array([(segments[one].start, len(segments[one])) for one in members]).T
            steps = np.arange(max(1, lengths.max()))
            is_real = steps < lengths[:, None]
            tokens = np.where(is_real, starts[:, None] + steps, row_length)
            outputs[tokens[is_real]] = done + np.flatnonzero(is_real)
            done += tokens.size
            parents = [state_of[paths[one][-2]] if paths[one][1:] else 0 for one in members]
            for one in members:
                state_of[one] = len(state_of) + 1
            indices = (tokens.ravel(), lengths, np.array(parents))
            self.batches.append(_Batch(*(upload(torch.from_numpy(values.copy()), device) for values in indices)))
        self._outputs = upload(torch.from_numpy(outputs), device)
        self._last_states = upload_integers([state_of[one] for one in range(len(segments))], device)

    def run(self, layer: Any, inputs: Projected) -> tuple[Tensor, State]:
        """Return the layer's outputs [1, tokens, heads, value size], and the state at the end of each segment."""
        padded = [torch.nn.functional.pad(part[0], (0, 0, 0, 1)) for part in inputs]
        states = empty_state(layer, 1, inputs.mixed)
        window = torch.arange(states.window.size(1), device=inputs.mixed.device)
        outputs = []
        for batch in self.batches:
            own = Projected(*(x.index_select(0, batch.tokens).unflatten(0, (len(batch.lengths), -1)) for x in padded))
            found, matrix, read = scan(layer, own, State(*(part.index_select(0, batch.parents) for part in states)))
            rows = torch.arange(len(read), device=read.device) * read.size(1)
            latest = read.flatten(0, 1).index_select(0, ((rows + batch.lengths)[:, None] + window).flatten())
            states = State(
                torch.cat([states.window, latest.unflatten(0, (len(read), -1))]), torch.cat([states.matrix, matrix])
            )
            outputs.append(found.flatten(0, 1))
        last = State(*(part.index_select(0, self._last_states) for part in states))
        return torch.cat(outputs).index_select(0, self._outputs)[None], last


def _in_batches(segments: Sequence[range], paths: Sequence[Sequence[int]]) -> list[list[int]]:
    """Group the segments' numbers into batches of one depth and of similar lengths, parents before their children."""
    batches: list[list[int]] = []
    for number in sorted(range(len(segments)), key=lambda one: (len(paths[one]), -len(segments[one]))):
        first = batches[-1][0] if batches else number
        is_long_enough = len(segments[first]) <= max(CHUNK, len(segments[number]) / LEAST_FILL)
        if batches and len(paths[first]) == len(paths[number]) and is_long_enough:
            batches[-1].append(number)
        else:
            batches.append([number])
    return batches
