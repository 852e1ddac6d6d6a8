"""The command line, environment variables and rendezvous of a rank's process, both locally and on SLURM."""

import contextlib
import os
import socket
import stat
import sys
import tempfile
import time
from pathlib import Path
from typing import Protocol

from launcher.execution.plain_paths import plain
from launcher.runs.run import Run
from rewards.atomic_files import read_json, write_json
from rewards.errors import RunError

RENDEZVOUS_SECONDS = 1800  # a prologue may hold one node back for a long time

QUIET_AND_QUICK = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Generating and training want blocks of very different sizes, which would fragment the GPU's memory.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    # An idle OpenMP thread spins for milliseconds, on a core that its partner needs if other programs are busy.
    "GOMP_SPINCOUNT": "10000",
    # glibc would hand each large tensor back to the system, and fault its pages in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
}


class RankLayout(Protocol):
    """Where a run's ranks execute, how many there are, and whether they use GPUs."""

    @property
    def executor(self) -> str: ...
    @property
    def ranks(self) -> int: ...
    @property
    def ranks_per_node(self) -> int: ...
    @property
    def on_gpu(self) -> bool: ...


def python_command(*code: Path, python: str | None = None) -> list[str]:
    """Return the command that starts Python with the `code` folders first on its path, and our default variables.

    `-P` keeps the working folder off the path, where a user's rewards.py would shadow the `rewards` package.
    """
    path = os.pathsep.join(filter(None, [*(str(plain(folder)) for folder in code), os.environ.get("PYTHONPATH")]))
    defaults = [f"{name}={value}" for name, value in QUIET_AND_QUICK.items() if name not in os.environ]
    return ["env", f"PYTHONPATH={path}", *defaults, python or sys.executable, "-P"]


def local_python(run: Run, code: str) -> list[str]:
    """Return the command that starts a run's Python on this machine, under its wrapper and from the snapshot `code`."""
    hardware = run.config().hardware
    return [*hardware.wrapper_words(local=True), *python_command(run.shared / code, python=hardware.python)]


def prepare_process(layout: RankLayout, rank: int, local_rank: int) -> None:
    """Set a rank's environment variables. Call this before torch is imported."""
    os.environ |= {
        "RANK": str(rank),
        "WORLD_SIZE": str(layout.ranks),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(layout.ranks_per_node),
    }
    if layout.executor == "slurm":
        os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))
    elif layout.ranks > 1:
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cpus // layout.ranks)))
    if layout.executor == "local":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    prepare_for_imports(on_gpu=layout.on_gpu)
    # By default these caches are in the home folder, where jobs on NFS trip over each other's files.
    for variable, name in (("TRITON_CACHE_DIR", "triton"), ("VLLM_CACHE_ROOT", "vllm")):
        os.environ.setdefault(variable, str(_own_temporary_folder() / f"{name}-{local_rank}"))


def prepare_for_imports(*, on_gpu: bool) -> None:
    """Set the environment variables that libraries read as they are imported, and that are the same for every rank."""
    if not on_gpu:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    # torch would compile a few of its own operators with Triton, and fail on a node without a C compiler.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(_own_temporary_folder() / "inductor"))


def _own_temporary_folder() -> Path:
    """Return a private temporary folder on this node for caches of compiled code.

    Another user may have taken the usual name to plant code there, in which case a new folder is made.
    """
    folder = Path(tempfile.gettempdir(), f"rl-launch-compiled-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))


def find_main_rank(run: Run, rank: int, host: str, start: str) -> None:
    """Agree on rank 0's address through a file in the run's folder, and set MASTER_ADDR and MASTER_PORT.

    Rank 0 picks a port that is free on its node and writes the file, and the other ranks wait for it. `start` tells
    restarts apart.
    """
    file = run.logs / f".address-{start}"
    if rank == 0:
        for old in run.logs.glob(".address-*"):
            old.unlink(missing_ok=True)
        with socket.socket() as probe:
            probe.bind(("", 0))
            write_json(file, probe.getsockname()[1], make_folder=False)
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    # Listing the folder makes an NFS client forget that the file was absent.
    while file not in list(run.logs.iterdir()) or (port := read_json(file)) is None:
        if time.monotonic() > deadline:
            raise RunError(
                f"Rank 0 never appeared in {run.logs}. runs_dir must be on a file system that all nodes share."
            )
        time.sleep(0.1)
    os.environ |= {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
