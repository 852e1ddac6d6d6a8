"""The few places where CPUs and GPUs need different code."""

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def fused_attention_only(query: Tensor) -> AbstractContextManager[object]:
    """On CUDA, fail rather than fall to the math kernel, which holds every score: tens of GB for a long group.

    cuDNN is left out too. It compiles a plan per shape, and every completion has another length.
    """
    if query.is_cuda:
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    return contextlib.nullcontext()


def attends_with_grouped_heads(query: Tensor) -> bool:
    """Whether the fused kernel takes fewer key heads than query heads. On CUDA only flash attention does."""
    if not query.is_cuda:
        return True
    return query.dtype != torch.float32 and query.size(-1) <= 128 and torch.cuda.get_device_capability()[0] >= 8


def float_scores(query: Tensor, key: Tensor) -> Tensor:
    """query [n, q, d] times key [n, k, d], in float32: rounding attention scores to bfloat16 distorts the softmax."""
    if query.is_cuda and query.dtype != torch.float32:
        return torch.bmm(query, key.mT, out_dtype=torch.float32)
    return torch.bmm(query.float(), key.float().mT)


def vocabulary_tile(device: torch.device) -> int:
    """Logits per token that exist at a time: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return 32_768 if device.type == "cuda" else 1_024


def memory_metrics(device: torch.device) -> dict[str, float]:
    """The most that tensors have taken of a GPU so far, to hold against the plan's estimate."""
    return {"peak_memory_gb": torch.cuda.max_memory_allocated(device) / 2**30} if device.type == "cuda" else {}


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
