"""How busy a running job's GPUs are. Each node's first rank notes it in the run's folder, for `launch status`."""

import collections
import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, NoReturn

from rewards.atomic_files import read_json, write_json

LOOK_SECONDS = 5
LOOKS = 12  # over which the share of busy time is averaged
STALE_SECONDS = 120


class GpuUse(NamedTuple):
    """The recent use of some GPUs."""

    gpus: int
    busy: float  # the mean share of the time in which a kernel ran
    used_gb: float  # on the fullest GPU
    total_gb: float

    def __str__(self) -> str:
        return f"{self.gpus} GPU(s): {self.busy:.0%} busy, up to {self.used_gb:.0f} of {self.total_gb:.0f} GB"


def look_at_the_gpus() -> GpuUse:
    """Ask nvidia-smi about this process's GPUs. Raises ValueError for a GPU that reports no use, as a MIG slice."""
    command = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    percents, used, totals = zip(*(map(float, line.split(",")) for line in listing.splitlines()), strict=True)
    return GpuUse(len(percents), statistics.fmean(percents) / 100, max(used) / 1024, max(totals) / 1024)


def keep_noting_gpu_use(logs: Path, rank: int) -> NoReturn:
    """Write the use of this node's GPUs into a run's `logs` folder every few seconds. It is a thread's target."""
    looks: collections.deque[GpuUse] = collections.deque(maxlen=LOOKS)
    while True:
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            looks.append(look_at_the_gpus())
            write_json(logs / f".gpus-{rank}", _joined(looks)._replace(gpus=looks[-1].gpus), make_folder=False)
        time.sleep(LOOK_SECONDS)


def gpu_use_in(logs: Path) -> GpuUse | None:
    """The use of all the GPUs of the run with this `logs` folder, or None if no node has noted any lately."""
    fresh = [file for file in logs.glob(".gpus-*") if time.time() - file.stat().st_mtime < STALE_SECONDS]
    nodes = [GpuUse(*values) for values in map(read_json, fresh) if values]
    return _joined(nodes) if nodes else None


def _joined(parts: Collection[GpuUse]) -> GpuUse:
    gpus, busy, used, totals = zip(*parts, strict=True)
    return GpuUse(sum(gpus), statistics.fmean(busy), max(used), max(totals))
