"""Weigh the hardware that a run or a sweep asks for against the cheapest and the quickest on the same nodes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from launcher.config.derivation import AUTO
from launcher.planning.packs.shape import Shape, hours_to_finish, with_gpus
from launcher.planning.packs.sizing import Kind, estimated_hours, fitted, kinds_of, possible_packs
from launcher.planning.plan import Plan
from launcher.planning.slurm.nodes import billed_gpus, gpus_given, is_exclusive, most_node_gpus
from launcher.terminal import amount, duration
from rewards.errors import InputError

MOST_KINDS = 24  # of runs that differ in memory or time. Weighing more would slow the plan down


class Alternative(NamedTuple):
    """One way to run a command's runs, with its estimated bill and time."""

    billed_gpu_hours: float
    hours: float  # until the last run ends, without the time in the queue
    overrides: tuple[str, ...] = ()  # that choose it

    def __str__(self) -> str:
        return f"{amount(self.billed_gpu_hours)} GPU-hours billed, done in {duration(3600 * self.hours)}"


def alternatives_of(plans: Sequence[Plan]) -> dict[str, Alternative]:
    """The hardware as asked, the cheapest and the quickest, under those names.

    Empty unless the runs go to the same GPUs of a cluster and their lengths are known.
    """
    kinds = kinds_of(plans)
    first = plans[0]
    is_one_request = len({repr(replace(kind.first.config.hardware, runs_per_job=1)) for kind in kinds}) == 1
    is_known = all(kind.first.max_steps is not None for kind in kinds)
    if not (first.request and first.placement.on_gpu and is_one_request and is_known and len(kinds) <= MOST_KINDS):
        return {}
    if pack := first.pack:
        hours = sum(kind.count * estimated_hours(kind.first) for kind in kinds)
        asked = Alternative(pack.billed_gpus_per_run * hours, pack.hours)
    else:
        asked = _each_alone(kinds)
    options = [asked, *_others(kinds)]
    cheapest = min(options, key=lambda one: (round(one.billed_gpu_hours, 4), one.hours))
    quickest = min(options, key=lambda one: (round(one.hours, 4), one.billed_gpu_hours))
    return {"asked": asked, "cheapest": cheapest, "quickest": quickest}


def _others(kinds: Sequence[Kind]) -> Iterator[Alternative]:
    """Yield the runs on each number of one node's GPUs that they fit: each in a job of its own, and packed."""
    first = kinds[0].first
    hardware = replace(first.config.hardware, nodes=1, runs_per_job=AUTO)
    as_asked = replace(first.placement, gpus_per_node=hardware.gpus_per_node or 1)
    most = most_node_gpus(hardware, as_asked)
    is_a_sweep = len(kinds) > 1 or kinds[0].count > 1
    one_node = ("hardware.nodes=1",) if first.placement.nodes > 1 else ()
    for gpus in sorted({count for count in (1, 2, 4, 8, most) if count <= most}):
        with contextlib.suppress(InputError):  # a run does not fit so few
            shape = Shape(with_gpus(hardware, gpus))
            reshaped = [Kind([fitted(kind.first, shape)], kind.count) for kind in kinds]
            given = gpus_given(shape.hardware, reshaped[0].first.placement)
            if is_exclusive(hardware) and given < gpus_given(hardware, as_asked):
                continue  # a smaller node, which may not exist
            words = (*one_node, f"hardware.gpus_per_node={gpus}")
            if "gres" in hardware.sbatch:
                words += (f"++hardware.sbatch.gres='{shape.hardware.sbatch['gres']}'",)
            is_packable = is_a_sweep and (is_exclusive(hardware) or first.pack)
            yield _each_alone(reshaped)._replace(
                overrides=(*words, "hardware.runs_per_job=1") if is_packable else words
            )
            if not (is_a_sweep and is_exclusive(hardware)) or one_node:
                continue
            for pack in (pack for pack in possible_packs(reshaped) if pack.placement.gpus_per_node == gpus):
                hours = sum(kind.count * estimated_hours(kind.first) for kind in reshaped)
                packed = (*words, f"hardware.runs_per_job={pack.slots}")
                yield Alternative(pack.billed_gpus_per_run * hours, pack.hours, packed)


def _each_alone(kinds: Sequence[Kind]) -> Alternative:
    """The cost of giving each run a job of its own."""
    each = [(kind.first, estimated_hours(kind.first), kind.count) for kind in kinds]
    billed = sum(count * hours * billed_gpus(plan.config.hardware, plan.placement) for plan, hours, count in each)
    lengths = [one for _, hours, count in each for one in [hours] * count]
    return Alternative(billed, hours_to_finish(lengths, kinds[0].first.config.hardware.max_parallel))
