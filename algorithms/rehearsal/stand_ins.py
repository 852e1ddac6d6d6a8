"""The parts that a rehearsal hands to the real trainer, in place of those that need a GPU, values or other ranks."""

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch

from algorithms.config.job import Optimization
from algorithms.models.policy import Policy
from algorithms.rehearsal.decoding import AbsentVllm, DecodingMeter, SkippingEngine
from algorithms.rehearsal.images import AbsentTower
from algorithms.rehearsal.meta_gpu import MetaGpu
from algorithms.rehearsal.records import Order
from algorithms.rehearsal.repeats import SkippingPasses
from algorithms.runtime.parts import Parts
from algorithms.system.checkpoints import Checkpoints
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from algorithms.system.transfers import Download
from algorithms.training.learner import Learner, create_learner

T = TypeVar("T")

PHASES_OF_A_STEP = {
    "generate": "generation",
    "reward": "scoring",
    "wait": "scoring",
    "reference": "reference pass",
    "measure": "old log-probabilities",
    "update": "update",
    "optimiser step": "optimiser step",
}
"""The names under which the plan shows the trainer's phases within a step."""


@dataclasses.dataclass(kw_only=True)
class MeasuringControl(Control):
    """A `Control` that has the simulated GPU count memory and host syncs by phase of training, such as "update"."""

    gpu: MetaGpu

    def phase(self, name: str) -> AbstractContextManager[object]:
        return self.gpu.phase(PHASES_OF_A_STEP.get(name, name))


@dataclasses.dataclass(frozen=True)
class EchoingContext(DistributedContext):
    """The distributed context of a simulated run: rank 0, whose other ranks are taken to send whatever it sends."""

    gpu: MetaGpu | None = None

    def alone(self) -> DistributedContext:
        return EchoingContext(device=self.device)

    def gather(self, value: T) -> list[T]:
        if self.gpu:
            self.gpu.sync(self.size > 1)  # NCCL carries the objects through the GPU's queue
            self.gpu.note_objects(len(pickle.dumps(value)) * (self.size - 1))
        return [value] * self.size

    def vote(self, yes: bool) -> Download:
        return Download(torch.tensor([yes * self.size]))

    def from_main(self, value: T) -> T:
        return value

    def gather_items(self, mine: Sequence[T], total: int) -> list[T]:
        return [*itertools.islice(itertools.cycle(self.gather(mine)[0]), total)]


class _LazyFuture(Future[Any]):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self.work = work

    def result(self, timeout: float | None = None) -> Any:
        return self.work()


class _LazyExecutor(Executor):
    """An executor that runs work on the caller's thread, when its result is asked for.

    The simulated GPU counts only the tensors of its own thread.
    """

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _LazyFuture(functools.partial(work, *args, **kwargs))


def rehearsed_parts(meter: DecodingMeter, order: Order) -> Parts:
    """Return the constructors of engines, optimiser, micro-batch runner and checkpoints for a simulated GPU."""

    def last_ranks_learner(policy: Policy, settings: Optimization, ranks: DistributedContext) -> Learner:
        return create_learner(policy, settings, dataclasses.replace(ranks, rank=ranks.size - 1))

    def checkpoints(folder: Path, _: DistributedContext, control: Control, *counts: int) -> Checkpoints:
        """Build a checkpoint manager for one rank. Simulated ranks leave no files, so rank 0 checks all there are."""
        return Checkpoints(folder, DistributedContext(), control, *counts)

    return Parts(
        builtin_engine=functools.partial(SkippingEngine, meter),
        start_vllm=AbsentVllm,
        create_learner=last_ranks_learner,
        passes=functools.partial(SkippingPasses, gpu=meter.gpu),
        checkpoints=checkpoints,
        image_encoder=functools.partial(AbsentTower, order),
        background=_LazyExecutor,
    )
