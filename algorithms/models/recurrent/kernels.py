"""The kernels of the gated delta rule: on a GPU those of flash-linear-attention and causal-conv1d, else plain torch."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from algorithms.models.kernels import disagreement, random_inputs
from algorithms.system.slow_paths import fall_back
from rewards.errors import describe

PACKAGES = ("fla", "causal_conv1d")
INSTALL = 'In the checkout, run: pip install --no-build-isolation ".[hybrid]"'


class DeltaKernels(NamedTuple):
    """The functions that a gated DeltaNet layer needs, with the signatures that transformers gives them."""

    convolve: Callable[..., Tensor]
    chunked: Callable[..., tuple[Tensor, Tensor]]  # the delta rule over many tokens
    step: Callable[..., tuple[Tensor, Tensor]]  # and over one, without gradients


@functools.cache
def delta_kernels(device: torch.device) -> DeltaKernels:
    """The fast kernels if they pass a check on this device, and otherwise transformers' reference code."""
    fast = dispatching_kernels()
    plain = DeltaKernels(*(inspect.unwrap(kernel) for kernel in fast))
    if device.type == "cuda" and (problem := delta_kernel_problem(device)):
        fall_back("the kernels of recurrent layers", problem, f"Those layers are many times slower. {INSTALL}")
        return plain
    return plain if device.type == "cpu" else fast


def dispatching_kernels() -> DeltaKernels:
    """transformers' functions, each of which calls a fast kernel where its package is installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

    return DeltaKernels(
        theirs.causal_conv1d_fn, theirs.torch_chunk_gated_delta_rule, theirs.torch_recurrent_gated_delta_rule
    )


def delta_kernel_problem(device: torch.device, packages: tuple[str, ...] = PACKAGES) -> str | None:
    """How the fast kernels differ from plain torch, in values or in gradients, or None if only by rounding.

    The check includes the gradient of the first state, through which completions train their shared prompt.
    """
    try:
        for package in packages:
            importlib.import_module(package)
    except Exception as error:
        return f"importing them raised {describe(error):.200}"
    fast = dispatching_kernels()
    heads = random_inputs(device, torch.bfloat16, (2, 70, 2, 64), (2, 70, 2, 64), (2, 70, 4, 64), (2, 70, 4))
    gates = random_inputs(device, torch.float32, (2, 70, 4), (2, 4, 64, 64))
    last_token = [one[:, -1:].detach() for one in (*heads, gates[0])] + [gates[1].detach()]

    def rule(
        kernel: Any, query: Tensor, key: Tensor, value: Tensor, rate: Tensor, decay: Tensor, state: Tensor
    ) -> Tensor:
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        outputs, last = kernel(query, key, value, g=-decay.sigmoid() / 16, beta=rate.sigmoid(), **options)
        return torch.cat([outputs.flatten().float(), last.flatten()])

    def convolved(kernel: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        found: Tensor = kernel(inputs.transpose(1, 2), weight, None, activation="silu")
        return found

    def compare(function: Callable[..., Tensor], kernel: Any, *inputs: Tensor) -> str | None:
        return disagreement(
            functools.partial(function, kernel), functools.partial(function, inspect.unwrap(kernel)), *inputs
        )

    return (
        compare(rule, fast.chunked, *heads, *gates)
        or compare(lambda kernel: rule(kernel, *last_token), fast.step)
        or compare(convolved, fast.convolve, *random_inputs(device, torch.bfloat16, (2, 73, 64), (64, 4)))
    )
