"""What a job is given of a node, and so billed for: all of it, where the site or the job makes nodes exclusive."""

import contextlib
import os
from typing import NamedTuple

from launcher import scheduler
from launcher.config.hardware import HardwareConfig
from launcher.planning.slurm.placement import Placement, partition_gpus

USUAL_NODE_GPUS = 8  # assumed where SLURM cannot be asked, unless the job asks for at least half as many


class NodeSize(NamedTuple):
    """The cores and the bytes of memory of a node."""

    cores: int
    bytes: float


def is_exclusive(hardware: HardwareConfig) -> bool:
    """Whether a job gets whole nodes, by its own option or by its partition's rule."""
    if hardware.sbatch.get("exclusive", "SBATCH_EXCLUSIVE" in os.environ) is True:
        return True
    if scheduler.ping() != "up":
        return False
    with contextlib.suppress(scheduler.SchedulerError):
        named = hardware.asked_for("partition")
        for name, rules in scheduler.partitions(str(hardware.sbatch.get("clusters", "")) or None).items():
            is_chosen = name in named.split(",") if named else rules.get("Default") == "YES"
            if is_chosen and (rules.get("OverSubscribe") == "EXCLUSIVE" or rules.get("Exclusive") == "NODE"):
                return True
    return False


def gpus_given(hardware: HardwareConfig, placement: Placement) -> int:
    """The GPUs that the job holds on each of its nodes."""
    asked = placement.gpus_per_node
    if placement.executor != "slurm" or not asked or not is_exclusive(hardware):
        return asked
    return min(_counts_of_at_least(asked, hardware), default=_usual_count(asked))


def most_node_gpus(hardware: HardwareConfig, placement: Placement) -> int:
    """The most GPUs that the job could have on one node."""
    return max(_counts_of_at_least(placement.gpus_per_node, hardware), default=_usual_count(placement.gpus_per_node))


def _counts_of_at_least(asked: int, hardware: HardwareConfig) -> list[int]:
    return [count for _, count in partition_gpus(hardware) if count >= asked] if scheduler.ping() == "up" else []


def _usual_count(asked: int) -> int:
    return asked if 2 * asked >= USUAL_NODE_GPUS else USUAL_NODE_GPUS


def billed_gpus(hardware: HardwareConfig, placement: Placement) -> int:
    """The GPUs that a run with a job of its own is charged for."""
    return placement.nodes * gpus_given(hardware, placement)


def node_size(hardware: HardwareConfig) -> NodeSize | None:
    """The size of the largest nodes in the job's partition, or None if SLURM does not say."""
    with contextlib.suppress(scheduler.SchedulerError, ValueError):
        if scheduler.ping() == "up":
            cores, megabytes = max(scheduler.node_sizes(hardware.asked_for("partition")))
            return NodeSize(cores, megabytes * 2**20)
    return None
