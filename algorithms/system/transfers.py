"""Copy tensors between the host and a GPU without waiting for the GPU's queued work.

torch's ordinary copies wait until the GPU is idle, and the GPU then waits while Python prepares its next work.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Queue the copy of a host tensor to `device`, and return the copy."""
    if device.type == "cuda":
        values = values.contiguous().pin_memory()  # which cannot write into an expanded tensor's layout
    return values.to(device, non_blocking=True)


def upload_integers(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Queue the copy of whole numbers, in a list or in nested lists, to `device`, and return them as a tensor."""
    return upload(torch.tensor(values, dtype=dtype), device)


class Download:
    """A tensor on its way to the host. The copy is queued behind the work that computes it."""

    def __init__(self, values: Tensor) -> None:
        self._on_host = values.detach().to("cpu", non_blocking=True)
        self._has_arrived = None
        if not values.is_cpu:
            self._has_arrived = torch.cuda.Event()
            self._has_arrived.record()

    def result(self) -> Tensor:
        """Wait for the copy, but not for any work that was queued after it, and return the tensor on the host."""
        if self._has_arrived is not None:
            self._has_arrived.synchronize()
        return self._on_host
