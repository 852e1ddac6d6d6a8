"""The `hardware` section of the config, and the parser of SLURM time limits."""

import math
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from algorithms.config.intervals import parse_duration
from rewards.errors import InputError
from rewards.setting_marks import (
    Automatic,
)

_CLOCK = re.compile(r"(?:(?P<days>\d{1,4})-)?(?P<clock>\d{1,6}(?::\d\d?){0,2})")


@dataclass
class HardwareConfig:
    """Where a run executes, on how many nodes and GPUs, and what its job requests from SLURM."""

    executor: Annotated[str, Literal["auto", "local", "slurm"], Automatic()] = "auto"
    """Where the run executes. auto: submit to SLURM if it answers and this is not inside a job, else run here."""
    nodes: Annotated[int, Ge(1)] = 1
    """The number of nodes of a SLURM job."""
    gpus_per_node: Annotated[int | None, Ge(0), Automatic()] = None
    """GPUs per node, a rank each. null: all visible here; on SLURM 1, or with hardware=auto the fewest that fit."""
    processes: Annotated[int | None, Ge(1)] = None
    """Ranks per node when training on CPUs. null: 1."""
    runs_per_job: Annotated[int | str, Automatic()] = "auto"
    """How many of a sweep's runs divide this hardware at once. auto: the cheapest, on whole nodes or this machine."""
    gpu_memory_gb: Annotated[float | None, Gt(0)] = None
    """Memory of one GPU, from which batch sizes are derived. null: measured here, unknown on SLURM."""
    gpu_model: str | None = None
    """The GPU to plan speed and precision for, such as h100 or v100. null: what gpu_type, sinfo or the driver says."""
    zero_stage: Annotated[int, Ge(2), Le(3)] = 2
    """2 keeps the whole model on each GPU. 3 shards the weights too: slower, but for models that do not fit."""
    offload_optimizer: bool = False
    """Keep the optimiser and its float32 weights in host memory."""
    check_memory: bool = True
    """Refuse a run that is estimated not to fit in memory. false: start it anyway."""
    stall_timeout: str = "30m"
    """End the run when no rank has made progress for this long."""
    wrapper: str | None = None
    """A command under which each rank runs, as 'apptainer exec --nv image.sif', or srun's options for pyxis."""
    python: str | None = None
    """The ranks' Python, if the wrapper's image has its own. null: the one that runs launch."""
    partition: str | None = None
    """SLURM: the partition. null: the site's default."""
    account: str | None = None
    """SLURM: the account to charge."""
    qos: str | None = None
    """SLURM: the quality of service."""
    constraint: str | None = None
    """SLURM: features that the nodes must have."""
    gpu_type: str | None = None
    """SLURM: the site's name for the GPU, as in sinfo -o %G."""
    cpus_per_task: Annotated[int, Ge(1)] = 2
    """SLURM: CPUs per rank."""
    memory_gb: Annotated[float | None, Gt(0)] = None
    """SLURM: host memory per node. null: the plan's estimate and a margin."""
    time: str = "4h"
    """SLURM: the limit of one job, as 12h or in SLURM's syntax in quotes. A run that needs longer is requeued."""
    signal_seconds: Annotated[int | None, Ge(1)] = None
    """SLURM: save and requeue this long before the limit. null: derived from the checkpoint's size."""
    max_requeues: Annotated[int, Ge(0)] = 50
    """SLURM: after this many time limits, a job whose time is up saves and ends. Launch again to go on."""
    max_idle_requeues: Annotated[int, Ge(0)] = 3
    """SLURM: give up after this many time limits in a row that saved no new step."""
    max_parallel: Annotated[int, Ge(1)] = 64
    """SLURM: how many of a sweep's runs go at once, in all its jobs."""
    setup: list[str] = field(default_factory=list)
    """SLURM: shell lines to run first in the job, such as module load."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """SLURM: any other sbatch option, as +hardware.sbatch.exclusive=true. null removes one of ours."""

    @property
    def shards_weights(self) -> bool:
        """Whether the model's weights are sharded across ranks (ZeRO stage 3)."""
        return self.zero_stage == 3

    def asked_for(self, option: str) -> str | None:
        """Return the job's value of an sbatch option such as `partition`, or None if it has none.

        `hardware.sbatch` comes first, then the setting of that name, and then the `SBATCH_*` environment variable.
        """
        value = self.sbatch.get(option, getattr(self, option, None) or os.environ.get(f"SBATCH_{option.upper()}"))
        return str(value) if value else None

    def wrapper_words(self, *, local: bool) -> list[str]:
        """Split `hardware.wrapper` into shell words and, if `local`, check that its command exists on this machine.

        Options at the wrapper's start go to srun, which they follow on a job's command line.
        """
        try:
            words = shlex.split(self.wrapper or "")
        except ValueError as error:
            raise InputError(f"hardware.wrapper is not a command line: {error}. Check its quotes.") from error
        if local and words and not shutil.which(words[0]):
            what = "options of srun, which need hardware=slurm" if words[0].startswith("-") else "no command here"
            raise InputError(f"hardware.wrapper starts with {words[0]}: {what}. Correct it, or set it to null.")
        return words


def parse_minutes(text: str) -> int | None:
    """Convert a time limit, such as `12h` or SLURM's `1-12:00:00`, to minutes, rounded up.

    Returns None for a bare number, for zero and for any other text.
    """
    seconds = parse_duration(text)
    if seconds is None and not text.isdecimal() and (match := _CLOCK.fullmatch(text)):
        parts = [int(part) for part in match["clock"].split(":")]
        units = (3600, 60, 1) if match["days"] or len(parts) == 3 else (60, 1)
        seconds = int(match["days"] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) if seconds else None
