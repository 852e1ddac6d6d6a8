"""Decide whether a run is local or on SLURM, how many ranks and GPUs it has, and how much memory each rank gets."""

import functools
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from launcher import scheduler
from launcher.config.hardware import HardwareConfig
from launcher.planning.slurm.gpus import Gpu, gpu_named, memory_gb_named
from rewards.errors import InputError

GB = 2**30
LOCAL_FILE_SYSTEMS = ("btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "rootfs", "tmpfs", "xfs", "zfs")
SLURM_ONLY = ("partition", "account", "qos", "constraint", "gpu_type", "setup", "sbatch")


@dataclass(frozen=True)
class Placement:
    """The hardware that a run is planned for: its executor, nodes, ranks, GPUs and memory."""

    executor: str  # local or slurm
    nodes: int
    ranks_per_node: int
    gpus_per_node: int  # including those of a vLLM server
    on_gpu: bool
    device_bytes: float | None  # per rank; None if unknown
    host_bytes: float | None  # per node
    gpu: Gpu | None = None  # the slowest model that the run may get; None on CPUs or if unknown
    has_bfloat16: bool = False  # whether the GPUs support it; assumed where their model is unknown
    sharers: int = field(default=1, repr=False)  # the runs that use its GPU, or this machine's cores, at once

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class LocalGpu(NamedTuple):
    """One GPU of this machine."""

    name: str
    bytes: float
    generation: int  # the major number of its compute capability


def place(hardware: HardwareConfig, server_gpus: int = 0) -> Placement:
    """Resolve the hardware settings to an executor, nodes, ranks and GPUs, by asking SLURM or looking at this machine.

    `server_gpus` of each node's GPUs go to a vLLM server and get no rank.
    """
    executor = hardware.executor
    if executor == "auto":
        # A silent controller still means a login node, where nothing may train.
        executor = "local" if _inside_a_job() or scheduler.ping() == "absent" else "slurm"
    gpus = 0 if hardware.processes else hardware.gpus_per_node
    gpu_bytes = hardware.gpu_memory_gb and hardware.gpu_memory_gb * GB
    if executor == "slurm":
        gpus = 1 + server_gpus if gpus is None else gpus
        if gpus and hardware.executor == "auto" and not gpu_bytes and torch_has_cuda():
            gpu_bytes = cluster_gpus(hardware)[1]
        host_bytes = hardware.memory_gb and hardware.memory_gb * GB
        # A named GPU is planned for as a GPU even where torch has no CUDA. The launch is then refused.
        on_gpu = gpus > 0 and (torch_has_cuda() or gpu_bytes is not None or hardware.gpu_model is not None)
        candidates = possible_gpus(hardware) if on_gpu else []
        has_bfloat16 = not candidates or any(gpu is None or gpu.bfloat16_tflops for gpu in candidates)
    else:
        found = local_gpus() if gpus != 0 else []
        if hardware.nodes > 1:
            raise InputError(
                f"hardware.nodes={hardware.nodes} needs hardware=slurm. For ranks here, set hardware.processes."
            )
        if (gpus or 0) > len(found):
            raise InputError(
                f"hardware.gpus_per_node={gpus}, but torch can use {len(found)} here. Set that, or hardware=slurm."
            )
        gpus = len(found) if gpus is None else gpus
        gpu_bytes = gpu_bytes or min((gpu.bytes for gpu in found), default=None)
        host_bytes = local_memory()
        on_gpu = gpus > 0
        candidates = [gpu_named(hardware.gpu_model or gpu.name) for gpu in found]
        has_bfloat16 = all(gpu.generation >= 8 for gpu in found)
    if not (on_gpu or gpus > 0):  # on CPUs a server shares the ranks' cores
        server_gpus = 0
    if server_gpus and server_gpus >= gpus:
        raise InputError(
            f"rollout.vllm.server_gpus={server_gpus} needs at least {server_gpus + 1} GPUs a node, since a server's do "
            "not train. Raise hardware.gpus_per_node, or set it to 0."
        )
    ranks_per_node = gpus - server_gpus or hardware.processes or 1
    device_bytes = gpu_bytes if on_gpu else host_bytes and host_bytes / ranks_per_node
    has_bfloat16 = on_gpu and has_bfloat16
    usable = [gpu for gpu in candidates if gpu and bool(gpu.bfloat16_tflops) == has_bfloat16]
    slowest = min(usable, key=lambda gpu: gpu.memory_gb_per_second, default=None)
    return Placement(
        executor, hardware.nodes, ranks_per_node, gpus, on_gpu, device_bytes, host_bytes, slowest, has_bfloat16
    )


def idle_gpus(hardware: HardwareConfig, placement: Placement) -> str | None:
    """Why GPUs that the run would hold, or that this machine has, would stay idle. None if none would."""
    if placement.executor == "slurm":
        is_idle = placement.gpus_per_node and not torch_has_cuda()
        return "The installed torch has no CUDA support, and jobs use it." if is_idle else None
    is_chosen = (
        hardware.processes or hardware.gpus_per_node == 0 or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    )
    if placement.on_gpu or is_chosen:
        return None
    names = gpus_known_to_the_driver()
    if not names:
        return None
    cause = "cannot use it with this driver" if torch_has_cuda() else "has no CUDA support"
    return f"This machine has a GPU ({names[0]}), but the installed torch {cause}."


def is_local_to_this_node(folder: Path) -> bool:
    """Whether a folder is a temporary one on this machine's own disk, which jobs on other machines cannot see."""
    if not any(folder.is_relative_to(root) for root in ("/tmp", "/var/tmp", "/dev/shm", tempfile.gettempdir())):
        return False
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in LOCAL_FILE_SYSTEMS


def possible_gpus(hardware: HardwareConfig) -> list[Gpu | None]:
    """The models of GPU that a job may get, with None for one that is unknown."""
    for name in (hardware.gpu_model, hardware.gpu_type, hardware.sbatch.get("gres"), hardware.asked_for("constraint")):
        if gpus := [gpu for part in str(name).split("|") if (gpu := gpu_named(part))]:
            return list(gpus)
    return [gpu_named(name) for name, _ in partition_gpus(hardware)] if scheduler.ping() == "up" else []


def cluster_gpus(hardware: HardwareConfig) -> tuple[int, float | None]:
    """The most GPUs on a node of the partition, and the smallest GPU's bytes if the GPUs' names tell them."""
    found = partition_gpus(hardware)
    sizes = [memory_gb_named(name or hardware.gpu_model or "") for name, _ in found]
    return max((count for _, count in found), default=1), GB * min(sizes, default=0) or None


def partition_gpus(hardware: HardwareConfig) -> list[tuple[str, int]]:
    """The (name, number a node) of the partition's GPUs that match hardware.gpu_type. Empty if SLURM fails."""
    try:
        return [
            pair for pair in scheduler.gpus(hardware.asked_for("partition")) if hardware.gpu_type in (None, pair[0])
        ]
    except scheduler.SchedulerError:
        return []


def _inside_a_job() -> bool:
    """Whether this process runs on a job's node. salloc's shell does not count: it often stays on the login node."""
    salloc_shell = "SLURM_JOB_NODELIST" in os.environ and "SLURMD_NODENAME" not in os.environ
    return "SLURM_JOB_ID" in os.environ and not salloc_shell


@functools.cache
def torch_has_cuda() -> bool:
    import torch

    return torch.backends.cuda.is_built()


def torch_architectures() -> list[tuple[str, int]]:
    """The GPUs that the installed torch has kernels for, as ("sm", 90) or ("compute", 90). Empty without CUDA."""
    import torch

    # torch.cuda.get_arch_list() gives nothing without a GPU in older versions, and a login node has none.
    flags = torch._C._cuda_getArchFlags() if torch.backends.cuda.is_built() else None
    return [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", flags or "")]


@functools.cache
def gpus_known_to_the_driver() -> list[str]:
    """The names of this machine's NVIDIA GPUs, whether or not torch can use them."""
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=30, stderr=subprocess.DEVNULL).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


@functools.cache
def local_gpus() -> list[LocalGpu]:
    """The GPUs of this machine that torch may use. nvidia-smi is asked first, to avoid holding a CUDA context."""
    import torch

    count = torch.cuda.device_count()
    if not count:
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        lines = [line.rsplit(",", 2) for line in subprocess.check_output(query, text=True, timeout=30).splitlines()]
        kinds = {LocalGpu(name, float(mb) * 2**20, int(float(capability))) for name, mb, capability in lines}
    except (OSError, ValueError, subprocess.SubprocessError):
        kinds = set()
    if len(kinds) == 1 and "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        return [*kinds] * count
    devices = map(torch.cuda.get_device_properties, range(count))
    return [LocalGpu(device.name, device.total_memory, device.major) for device in devices]


@functools.cache
def local_memory() -> float:
    """This machine's total bytes of memory, or its container's limit if that is lower.

    Free memory is not used: batch sizes follow from this figure, and a resumed run should get the same ones.
    """
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    text = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdecimal() else float("inf"))
