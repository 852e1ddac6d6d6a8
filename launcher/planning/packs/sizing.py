"""Work out what runs need and cost if they share an allocation in a given shape."""

import contextlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from launcher.config.derivation import AUTO
from launcher.config.hardware import HardwareConfig
from launcher.config.validation import MAX_RUNS_PER_JOB
from launcher.planning.packs.shape import Pack, Shape, hours_to_finish, with_gpus
from launcher.planning.plan import Plan
from launcher.planning.sizing.step_time import IMPORT_SECONDS
from launcher.planning.slurm.nodes import NodeSize, gpus_given, is_exclusive, node_size
from launcher.planning.slurm.placement import GB, local_memory
from rewards.errors import InputError

USABLE_HOST_SHARE = 0.8  # as in a job's own request for memory, which has a margin of a quarter
UNKNOWN_STEPS = 100  # assumed for a run whose data is out of reach


@dataclass(frozen=True, eq=False)
class Kind:
    """Planned runs that need the same memory and time, since they differ only in such settings as the seed."""

    plans: list[Plan]
    count: int  # how many such runs there are

    @property
    def first(self) -> Plan:
        return self.plans[0]


def kinds_of(plans: Sequence[Plan]) -> list[Kind]:
    alike = defaultdict(list)
    for plan in plans:
        alike[id(plan.workload)].append(plan)
    return [Kind(members, len(members)) for members in alike.values()]


def possible_packs(kinds: Sequence[Kind]) -> Iterator[Pack]:
    """Yield a pack for each number of GPUs that a run may have of a whole node or this machine, with no GPU shared."""
    first = kinds[0].first
    asked = first.placement.gpus_per_node
    given = gpus_given(first.config.hardware, first.placement)
    if asked:
        layouts = [(gpus, given // gpus) for gpus in range(1, asked + 1) if gpus == asked or given % gpus == 0]
    else:
        size = _size_of_the_machine(first)
        layouts = [(0, size.cores // (first.placement.ranks * _least_threads(first)) if size else 1)]
    for gpus, slots in layouts:
        with contextlib.suppress(InputError):  # the run does not fit that shape
            yield pack_of(kinds, gpus, max(slots, 1), strictly=False)


def estimated_hours(plan: Plan) -> float:
    """A run's hours by the estimate alone. A measurement exists for one shape at most, and would skew the choice."""
    forecast = plan.forecast
    steps = UNKNOWN_STEPS if forecast.max_steps is None else forecast.max_steps
    return replace(forecast, measured=None, max_steps=steps).hours() or 0.0


def pack_of(kinds: Sequence[Kind], gpus: int, slots: int, *, strictly: bool) -> Pack:
    """Plan for `slots` runs at once on `gpus` each, or for fewer if there are no more or, unless `strictly`, no room.

    Raises InputError if a run cannot work in that shape.
    """
    first = kinds[0].first
    slots = min(slots, sum(kind.count for kind in kinds))
    if first.request and slots > (most := first.config.hardware.max_parallel):
        if strictly:
            raise InputError(f"That is more than hardware.max_parallel={most}. Lower the one, or raise the other.")
        slots = most
    given = gpus_given(first.config.hardware, first.placement)
    shape = _shape_of(first, gpus, slots, given)
    plans = [fitted(kind.first, shape) for kind in kinds]
    host_bytes = max(plan.workload.host_bytes for plan in plans)
    room = _room_for(plans[0], host_bytes)
    if room < slots and not strictly:
        return pack_of(kinds, gpus, room, strictly=False)
    size = _size_of_the_machine(first)
    if size and slots * host_bytes > size.bytes and first.config.hardware.check_memory:
        raise InputError(
            f"{slots} runs need about {slots * host_bytes / GB:.0f} GB of host memory, and there are "
            f"{size.bytes / GB:.0f}. Lower it, or set hardware.check_memory=false."
        )
    placement = plans[0].placement
    threads = first.config.hardware.cpus_per_task
    if placement.executor == "local" and size:
        threads = max(1, size.cores // (slots * placement.ranks))
    checkpoint_bytes = max(plan.workload.host_and_disk.checkpoint_bytes for plan in plans)
    pack = Pack(shape, placement, slots, threads, host_bytes, checkpoint_bytes)
    return _with_costs(pack, [(plan, kind.count) for plan, kind in zip(plans, kinds, strict=True)], given)


def _shape_of(first: Plan, gpus: int, slots: int, given: int) -> Shape:
    """The hardware of each of `slots` runs with `gpus` GPUs, of the `given` ones. Runs share a GPU if they must."""
    hardware = with_gpus(first.config.hardware, gpus)
    if not gpus:
        return Shape(hardware, slots if first.placement.executor == "local" else 1)
    sharers = math.ceil(slots / given)
    if sharers > 1 and first.placement.on_gpu:
        if not first.placement.device_bytes:
            raise InputError("Runs would share a GPU, whose memory is not known. Set hardware.gpu_memory_gb.")
        hardware = replace(hardware, gpu_memory_gb=first.placement.device_bytes / GB / sharers)
    return Shape(hardware, sharers)


def fitted(plan: Plan, shape: Shape) -> Plan:
    """Plan a run in another shape. Raises InputError if it cannot work so, or if only that shape blocks its launch."""
    assert plan.in_shape
    found = plan.in_shape(shape)
    if len(found.notes.blockers) > len(plan.notes.blockers):
        raise InputError(next(note for note in found.notes.blockers if note not in plan.notes.blockers))
    if found.overflow and not plan.overflow and plan.config.hardware.runs_per_job == AUTO:
        raise InputError("The run would not fit in memory.")  # whatever hardware.check_memory says
    return found


def _with_costs(pack: Pack, counted: Sequence[tuple[Plan, int]], given: int) -> Pack:
    """The pack with its hours and its bill, for so many runs like each plan. Only a job's first runs import."""
    first = counted[0][0]
    hours = sorted((one for plan, count in counted for one in [estimated_hours(plan)] * count), reverse=True)
    importing = IMPORT_SECONDS[first.request is not None] / 3600
    jobs = pack.deal(hours)
    slots = min(pack.slots, len(jobs[0]))
    lengths = [importing + hours_to_finish([one - importing for one in job], slots) for job in jobs]
    gpus = given if first.request is None or is_exclusive(first.config.hardware) else pack.gpus_for(slots)
    billed = gpus * sum(lengths) / sum(hours)
    return replace(pack, billed_gpus_per_run=billed, hours=max(lengths), job_hours=sum(lengths), jobs=len(jobs))


def _room_for(plan: Plan, host_bytes: float) -> int:
    """How many runs like this one a machine has the memory for, and a cluster's node the cores. At least 1."""
    size = _size_of_the_machine(plan)
    if size is None:
        return MAX_RUNS_PER_JOB
    by_memory = int(USABLE_HOST_SHARE * size.bytes / host_bytes)
    cores_each = max(plan.placement.ranks, plan.placement.gpus_per_node) * _least_threads(plan)
    return max(1, min(by_memory, size.cores // cores_each))


def _least_threads(plan: Plan) -> int:
    """The cores that each rank of a run must have."""
    if plan.request:
        return plan.config.hardware.cpus_per_task
    typed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(typed)) if typed.isdecimal() else 1


def _size_of_the_machine(plan: Plan) -> NodeSize | None:
    """The cores and the memory that a pack may use, or None if they are not known."""
    hardware = plan.config.hardware
    if plan.request is None:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return NodeSize(allowed, local_memory())
    size = node_size(hardware)
    if asked := _memory_asked_for(hardware):
        return NodeSize(size.cores if size else MAX_RUNS_PER_JOB * hardware.cpus_per_task, asked)
    return size


def _memory_asked_for(hardware: HardwareConfig) -> float:
    """The bytes of a node's memory that the user has asked for, as hardware.memory_gb or SLURM's --mem, or else 0."""
    if typed := re.fullmatch(r"(\d+)([KMGT]?)B?", str(hardware.sbatch.get("mem")).upper()):
        return float(int(typed[1]) * 1024 ** (1 + "KMGT".index(typed[2] or "M")))
    return (hardware.memory_gb or 0) * GB
