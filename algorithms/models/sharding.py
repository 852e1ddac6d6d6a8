"""Shard weights for ZeRO-3: each rank keeps a slice of every layer, and the ranks gather a layer when it runs.

So every forward pass is a collective, and all ranks must run equally many. The weights outside the layers, which are
the embeddings, the heads and a vision tower, stay whole between optimiser steps: the fused output head reads its own
directly, and ranks run the tower for different numbers of images.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from algorithms.models.loading import decoder_layers
from algorithms.system.distributed import DistributedContext


def shard(owner: nn.Module, model: Any, device: torch.device) -> Callable[[], None]:
    """Shard the weights of `owner` from the host over the ranks' devices, a weight at a time.

    `model` is the transformers model inside `owner`. The hooks added here gather each layer until a DeepSpeed engine
    takes over, which for a frozen model never happens. Returns a function that gathers the weights outside the layers.
    """
    from algorithms.system.uncompiled_deepspeed import deepspeed

    layers = decoder_layers(model)
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    outer = [*dict.fromkeys(owner.parameters()).keys() - in_layers]
    for weight in owner.parameters():
        if weight.requires_grad:  # as an engine casts adapters and the value head under ZeRO-2
            weight.data = weight.data.to(model.dtype)
    for module in owner.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    deepspeed.zero.Init(module=owner, dtype=model.dtype, mem_efficient_linear=False)
    for body in {model.base_model, model.get_decoder()}:
        body.register_forward_pre_hook(lambda *_: _keep_whole(outer))
    for layer in layers:
        layer.register_forward_pre_hook(_before_layer)
        layer.register_forward_hook(_after_layer, always_call=True)
    return lambda: _keep_whole(outer)


def is_sharded(module: nn.Module) -> bool:
    return hasattr(next(module.parameters()), "ds_status")


@contextlib.contextmanager
def gathered(weights: Iterable[Any]) -> Iterator[None]:
    """Within the block these weights are whole, sharded or not, and may be read. Every rank must enter it."""
    missing = _missing(weights)
    _keep_whole(missing)
    try:
        yield
    finally:
        for weight in missing:
            weight.is_external_param = False
            weight.partition()


@contextlib.contextmanager
def in_lockstep(body: nn.Module, dummy_pass: Callable[[], object], ranks: DistributedContext) -> Iterator[None]:
    """Within the block, let each rank run a different number of forward passes through the sharded `body`.

    A rank that is done runs dummy passes until the others are too. The block may hold no other collective.
    """

    def announce(*_: object) -> None:
        ranks.gather(True)

    def help_the_others() -> None:
        with torch.no_grad():
            while any(ranks.gather(False)):
                dummy_pass()

    try:
        with body.register_forward_pre_hook(announce, prepend=True):
            yield
    except BaseException as error:
        # A stop request comes between passes. An error may come within one, where the ranks are out of step.
        if not isinstance(error, Exception):
            help_the_others()
        raise
    help_the_others()


def stop_tracing(engine: Any) -> None:
    """Stop a DeepSpeed ZeRO-3 engine from recording the order of modules, which it does in order to prefetch.

    DeepSpeed fails if the ranks' orders differ, as a dummy pass and a real one do, and has no setting against that.
    """
    engine.optimizer.parameter_offload.fwd_pre_hook.remove()


def _missing(weights: Iterable[Any]) -> list[Any]:
    """The weights that this rank has only a slice of, in the same order on every rank."""
    sliced = (one for one in weights if hasattr(one, "ds_status") and one.ds_status.name == "NOT_AVAILABLE")
    return sorted(sliced, key=lambda weight: weight.ds_id)


def _gather(weights: Iterable[Any]) -> None:
    if missing := _missing(weights):
        missing[0].all_gather(param_list=missing)


def _keep_whole(weights: list[Any]) -> None:
    """Gather these weights, and have no hook release them. An optimiser step still does."""
    for weight in weights:
        weight.is_external_param = True
    _gather(weights)


def _has_an_engine(layer: nn.Module) -> bool:
    return hasattr(layer, "ds_id")


def _before_layer(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if not _has_an_engine(layer):
        _gather(layer.parameters())
    elif torch.is_grad_enabled():
        # DeepSpeed collects a layer's gradients when that of its input is ready, so the first layer's needs one too.
        inputs[0].requires_grad_()


def _after_layer(layer: Any, *_: object) -> None:
    if _has_an_engine(layer):
        return
    for weight in layer.parameters():
        if not weight.is_external_param:
            weight.partition()
