"""The patches that let torch, transformers, TRL and DeepSpeed take the meta device for a GPU.

They are for the rehearsal's own process, and are never undone.
"""

import contextlib
import functools
import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # registers the collectives' meta kernels
import torch.fx.experimental._config
from torch import Tensor
from torch.nn.attention import varlen
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel
from trl.kernels import chunked_logprob

from algorithms.models.loading import HOST
from algorithms.rehearsal.meta_gpu import META, MetaGpu


def patch_libraries(gpu: MetaGpu, ranks: int, device_bytes: float) -> None:
    """Patch torch, transformers, TRL and DeepSpeed so that this process acts as the last of `ranks` GPU ranks."""
    dist.init_process_group("fake", rank=ranks - 1, world_size=ranks, store=FakeStore())
    _cuda(gpu)
    _kernels()
    _delta_rule()
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # its check of the image tokens' count reads their values
    _deepspeed(gpu, device_bytes)
    _files(gpu)


def replace(target: str, value: Any) -> None:
    """Replace the attribute at the dotted path `target` for good. Fails if the library has no such name."""
    mock.patch(target, value).start()


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _cuda(gpu: MetaGpu) -> None:
    """Patch torch's queries and syncs of a CUDA device so that the simulated GPU on the meta device answers them."""
    replace("torch.cuda.get_device_capability", lambda *_: (9, 0))
    replace("torch.cuda.max_memory_allocated", lambda *_: max(gpu.peaks.values()))
    replace("torch.cuda.synchronize", lambda *_: gpu.sync())

    class Event:
        """A point in the GPU's queue. Waiting for it leaves the GPU idle only if nothing is queued behind it."""

        def record(self) -> None:
            self.ops = gpu.ops

        def synchronize(self) -> None:
            gpu.sync(self.ops == gpu.ops)

    replace("torch.cuda.Event", Event)
    is_autocast_enabled = torch.is_autocast_enabled  # the original does not know the meta device
    replace("torch.is_autocast_enabled", lambda *kind: kind != ("meta",) and is_autocast_enabled(*kind))
    tolist = Tensor.tolist  # the original copies to the host below the dispatcher, where the copy is not seen
    replace("torch.Tensor.tolist", lambda tensor: tolist(tensor.cpu()))
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True  # the worst case of indexing by a mask


def _kernels() -> None:
    """Replace fused CUDA kernels with stand-ins that take the same memory.

    For each, the meta device would either run a plain path that takes more memory, or have no kernel at all.
    """

    def flash_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        found: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]
        return found

    @functools.wraps(varlen.varlen_attn)
    def varlen_attention(query: Tensor, key: Tensor, *rest: Any, real: Any = varlen.varlen_attn, **options: Any) -> Any:
        """Call `varlen_attn`, and count the memory that its backward pass takes on a GPU.

        That pass first gives every query head a gradient of its own for the keys and the values.
        """
        found = real(query, key, *rest, **options)
        shape = (2, len(key), *query.shape[1:])

        def hold_gradients(gradient: Tensor) -> None:
            gradient.new_empty(shape)

        if found.requires_grad:
            found.register_hook(hold_gradients)
        return found

    replace("torch.nn.attention.varlen.varlen_attn", varlen_attention)
    replace(
        "torch.nn.functional.rms_norm", lambda inputs, _, weight=None, eps=0: inputs * (1 if weight is None else weight)
    )
    replace("torch.nn.functional.scaled_dot_product_attention", flash_attention)
    replace("torch.nn.attention.bias.causal_lower_right", _nothing)
    replace(f"{chunked_logprob.__name__}._TRITON_AVAILABLE", True)
    for in_place in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
        replace(f"{chunked_logprob.__name__}.{in_place}", _nothing)
    replace("torch.optim.adam._device_dtype_check_for_fused", _nothing)


class _DeltaRule(torch.autograd.Function):
    """Takes the memory of flash-linear-attention's chunked delta rule: its inputs, and a matrix for every 64 tokens."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        within_chunks = value.new_empty(*value.shape[:3], 64)
        context.save_for_backward(query.clone(), key.clone(), value.clone(), *others, within_chunks)
        _DeltaRule.work(key, value, copies=1)
        matrix = value.new_empty(len(value), value.size(2), key.size(3), value.size(3), dtype=torch.float32)
        return torch.empty_like(value), matrix

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, ...]:
        *inputs, _ = context.saved_tensors
        gradients = tuple(map(torch.empty_like, inputs))
        _DeltaRule.work(inputs[1], inputs[2], copies=2)
        return gradients

    @staticmethod
    def work(key: Tensor, value: Tensor, copies: int) -> None:
        value.new_empty(copies, value.numel() * (3 + key.size(3) // 64))


def _delta_rule() -> None:
    """Replace transformers' reference code for the gated delta rule, which a GPU job never runs."""

    def rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        state = options.get("initial_state")
        return _DeltaRule.apply(query, key, value, g, beta, *([] if state is None else [state]))

    for kernel in ("chunk", "recurrent"):
        replace(f"transformers.models.qwen3_5.modeling_qwen3_5.torch_{kernel}_gated_delta_rule", rule)


def _deepspeed(gpu: MetaGpu, device_bytes: float) -> None:
    """Patch DeepSpeed to take the meta device for a GPU with `device_bytes` of memory."""
    accelerator = deepspeed.get_accelerator()
    accelerator.device_name = accelerator.current_device_name = lambda *_: "meta"
    accelerator.available_memory = lambda *_: device_bytes - gpu.held
    accelerator.pin_memory = lambda tensor, *_, **__: tensor
    accelerator.is_bf16_supported = lambda: True
    initialize, zeros_like = deepspeed.initialize, torch.zeros_like

    def placeholder(like: Tensor, **options: Any) -> Tensor:
        """Act as `torch.zeros_like`, but take no memory for the meta tensors in which ZeRO only remembers shapes."""
        if options.get("device") == "meta":
            return zeros_like(like.new_empty(()), **options).expand(like.shape)
        return zeros_like(like, **options)

    replace("deepspeed.initialize", mock.patch("torch.zeros_like", placeholder)(initialize))


def _files(gpu: MetaGpu) -> None:
    """Patch model loading, torch.save and torch.load so that a simulated run reads and writes no weights.

    A checkpoint then holds only the shapes of large tensors.
    """

    def from_config(cls: Any, *_: Any, config: Any, dtype: Any = torch.float32, **options: Any) -> Any:
        # A model for the host is on the meta device too, and counts from the moment that ZeRO-3 touches each weight.
        is_for_host = options.get("device_map") == {"": HOST}
        with _disable_current_modes() if is_for_host else contextlib.nullcontext(), META:
            return cls._from_config(config, dtype=dtype, attn_implementation=options.get("attn_implementation")).eval()

    class ShapeWriter(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            is_large = isinstance(value, Tensor) and (value.is_meta or value.dim())
            return (tuple(value.shape), value.dtype) if is_large else None

    class ShapeReader(pickle.Unpickler):
        def persistent_load(self, shape_and_dtype: Any) -> Tensor:
            shape, dtype = shape_and_dtype
            return gpu.host.made_up(torch.empty((), dtype=dtype).expand(shape))

    def only_files(ours: Callable[..., Any], theirs: Callable[..., Any], at: int) -> Callable[..., Any]:
        """Return a function that calls `theirs` if the argument at index `at` is a stream, and `ours` for a path.

        Pickling a small tensor calls torch.save and torch.load too, with a buffer.
        """
        return lambda *args, **options: theirs(*args, **options) if isinstance(args[at], io.IOBase) else ours(*args)

    def save(state: Any, file: Path) -> None:
        with file.open("wb") as stream:
            ShapeWriter(stream).dump(state)

    def load(file: Path) -> Any:
        return ShapeReader(io.BytesIO(file.read_bytes())).load()

    PreTrainedModel.from_pretrained = classmethod(from_config)
    replace("torch.save", only_files(save, torch.save, 1))
    replace("torch.load", only_files(load, torch.load, 0))
    replace("transformers.modeling_utils.safe_save_file", _nothing)
    replace("peft.peft_model.safe_save_file", _nothing)
