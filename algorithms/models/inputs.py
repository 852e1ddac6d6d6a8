"""Turn token ids into the inputs of a model's forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from algorithms.models.packing import PackedRow
from algorithms.system.transfers import upload

Rows = Sequence[Sequence[int]]


class TextInputs:
    """Builds the forward pass's inputs for a model that reads only text. `vision.Vision` extends it to images."""

    unsampled_ids: frozenset[int] = frozenset()  # tokens that the model must never write

    def of(self, rows: Rows, device: torch.device, padding_side: str = "right") -> dict[str, Any]:
        """The keyword arguments with which the model reads these rows of token ids, padded to the longest."""
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=padding_side)
        return {"input_ids": upload(ids, device)}

    def gradient_anchor(self, rows: Rows) -> Tensor | float:
        """A zero to add to the result of a pass over these rows, so that every trained weight gets a gradient.

        ZeRO adds up each weight's gradient over all ranks, also over one whose rows have no image for a vision tower.
        """
        return 0.0

    def positions(self, tokens: Sequence[int]) -> Tensor:
        """The position ids of one sequence, on the host. The last dimension runs over its tokens."""
        return torch.arange(len(tokens))[None]

    def packed_positions(self, row: PackedRow) -> Tensor:
        """The position ids of a packed row, on the host. Each token has those that it has in its own sequence."""
        return torch.tensor([row.positions])

    def position_shift(self, tokens: Sequence[int]) -> int:
        """What must be added to the index of a token that follows these, to get its position."""
        return 0
