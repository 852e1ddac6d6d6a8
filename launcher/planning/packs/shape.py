"""How runs divide an allocation, and what that asks of SLURM."""

import functools
import heapq
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from launcher.config.hardware import HardwareConfig
from launcher.planning.slurm.placement import Placement
from launcher.planning.slurm.request import Request, build_request

T = TypeVar("T")


@dataclass(frozen=True)
class Shape:
    """The hardware on which one run is planned, in place of that which its config asks for."""

    hardware: HardwareConfig
    sharers: int = 1  # the runs that use its GPU, or this machine's cores, at the same time


@dataclass(frozen=True, eq=False)
class Pack:
    """How some runs of a sweep share allocations. Each job runs up to `slots` at once, and the next as one ends."""

    shape: Shape
    placement: Placement  # of each run
    slots: int
    threads: int  # of each rank
    host_bytes: float  # that the largest run needs
    checkpoint_bytes: float
    billed_gpus_per_run: float = 0.0  # the GPU-hours that the jobs are billed for, over the hours of all their runs
    hours: float = 0.0  # until the last run ends, if no job waits in the queue
    jobs: int = 1
    job_hours: float = 0.0  # of all jobs together

    @functools.cached_property
    def full_request(self) -> Request:
        """The request of a job in which every slot is used."""
        return self.request(self.slots)

    def __str__(self) -> str:
        gpus = self.placement.gpus_per_node
        each = f"{gpus} GPU(s)" if gpus else f"{self.placement.ranks * self.threads} core(s)"
        shared = f", {self.placement.sharers} to a GPU" if gpus and self.placement.sharers > 1 else ""
        jobs = f", in {self.jobs} job(s)" if self.placement.executor == "slurm" else ""
        return f"up to {self.slots} runs side by side on {each} each{shared}{jobs}"

    def deal(self, longest_first: Sequence[T]) -> list[Sequence[T]]:
        """Divide runs among jobs: as many as let all start at once, within `hardware.max_parallel`."""
        most = 1 if self.placement.executor == "local" else max(1, self.shape.hardware.max_parallel // self.slots)
        jobs = min(most, math.ceil(len(longest_first) / self.slots))
        each = math.ceil(len(longest_first) / jobs)
        if each <= self.slots:  # a job lasts as long as its longest run, so those of a length go together
            return [longest_first[start : start + each] for start in range(0, len(longest_first), each)]
        return [longest_first[job::jobs] for job in range(jobs)]

    def gpus_for(self, slots: int) -> int:
        """The GPUs of a job that runs so many runs at once."""
        return math.ceil(slots / self.placement.sharers) * self.placement.gpus_per_node

    def request(self, slots: int) -> Request:
        """The request of a job that runs so many runs at once. It has one task, which starts all their ranks."""
        gpus = self.gpus_for(slots)
        each = self.placement
        hardware = with_gpus(self.shape.hardware, gpus)
        whole = replace(each, ranks_per_node=1, gpus_per_node=gpus)
        request = build_request(hardware, whole, slots * self.host_bytes, slots * self.checkpoint_bytes)
        cores = slots * max(each.ranks_per_node, each.gpus_per_node) * hardware.cpus_per_task
        options = ((name, cores if name == "cpus-per-task" else value) for name, value in request.options)
        return replace(request, options=tuple(options))


def with_gpus(hardware: HardwareConfig, gpus: int) -> HardwareConfig:
    """These settings with so many GPUs on a node, also in a `gres` option that asks for them."""
    sbatch = dict(hardware.sbatch)
    if "gres" in sbatch:
        sbatch["gres"] = re.sub(r"(?<![^,])(gpu(?::[^,]*?)??)(?::\d+)?(?![^,])", rf"\1:{gpus}", str(sbatch["gres"]))
    return replace(hardware, gpus_per_node=gpus, sbatch=sbatch) if gpus else hardware


def hours_to_finish(hours: Sequence[float], slots: int) -> float:
    """How long runs of these lengths take in this order, if `slots` go at once and each starts as one ends."""
    ends = [0.0] * slots
    for length in hours:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)
