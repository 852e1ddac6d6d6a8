"""Questions for SLURM. Submitting is in execution/slurm.py."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

JobKey = tuple[str, int | None]
"""A job's name and array index. Names are ours and unique, while ids repeat between clusters."""

ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
ON_NODES = {"RUNNING", "COMPLETING", "CONFIGURING", "SIGNALING", "STAGE_OUT", "STOPPED", "SUSPENDED"}


class SchedulerError(Exception):
    """A SLURM command is absent, does not answer, or says no."""


@dataclass(frozen=True)
class JobState:
    job_id: str
    state: str
    reason: str = ""


def call(*command: str, timeout: float = 60) -> str:
    # Users set these to change what the commands list, and how.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SACCT_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, env=environment, stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise SchedulerError(f"{command[0]} cannot be run here ({error.strerror})") from error
    except subprocess.TimeoutExpired as error:
        raise SchedulerError(f"{command[0]} gave no answer in {timeout:g} s") from error
    if done.returncode:
        raise SchedulerError(" ".join((done.stderr or done.stdout).split()) or f"{command[0]} failed")
    return done.stdout


@functools.cache
def ping() -> str:
    """`up`; `down` if this is a cluster whose controller is silent; or `absent`."""
    try:
        return "up" if " UP" in call("scontrol", "ping", timeout=20) else "down"
    except SchedulerError as error:
        return "down" if "DOWN" in str(error) or "no answer" in str(error) else "absent"


def queue(users: Iterable[str]) -> dict[JobKey, JobState]:
    """Their jobs, those that ended in the last minutes included."""
    listing = call(
        "squeue",
        "--noheader",
        "--array",
        "--all",
        "--states=all",
        f"--user={','.join(users)}",
        "--format=%F|%K|%T|%r|%j",
    )
    jobs: dict[JobKey, JobState] = {}
    for job, index, state, reason, name in (
        line.split("|", 4) for line in listing.splitlines() if line.count("|") >= 4
    ):
        if index.isdecimal():
            jobs[name, int(index)] = JobState(f"{job}_{index}", state, reason)
        else:
            jobs[name, None] = JobState(job, state, reason)
    return jobs


def history(job_ids: Iterable[str]) -> dict[JobKey, JobState]:
    """How jobs ended. Many clusters keep no accounts, and those that do lag, so this may know nothing."""
    arrays = ",".join({job_id.partition("_")[0] for job_id in job_ids})
    try:
        listing = call(
            "sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={arrays}", "--format=JobID%80,State,JobName"
        )
    except SchedulerError:
        return {}
    jobs: dict[JobKey, JobState] = {}
    for job_id, state, name in (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2):
        state = state.partition(" ")[0]  # CANCELLED by 1000
        if state in ENDED:
            jobs |= {(name, index): JobState(job_id, state) for index in _array_indices(job_id)}
    return jobs


def _array_indices(job_id: str) -> list[int | None]:
    """7 has none and 7_3 has one. Points that never started stay together, as 7_[4-6,9%2]."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", job_id.partition("_")[2].partition("%")[0])
    return [index for first, last in spans for index in range(int(first), int(last or first) + 1)] or [None]


@functools.cache
def partitions() -> dict[str, dict[str, str]]:
    lines = call("scontrol", "--oneliner", "--all", "show", "partition").splitlines()
    return {fields["PartitionName"]: fields for line in lines if (fields := dict(re.findall(r"(\w+)=(\S*)", line)))}


@functools.cache
def max_array_size() -> int:
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", call("scontrol", "show", "config"))
    return max(1, int(found[1])) if found else 1000


@functools.cache
def gpus(partition: str | None) -> list[tuple[str, int]]:
    """The type and number of GPUs on each kind of node in these partitions, or else in the default one."""
    found = []
    for name, _, resources in (line.partition("|") for line in call("sinfo", "--noheader", "--format=%P|%G").split()):
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            found += [(kind, int(count)) for kind, count in re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)", resources)]
    return found


def node_shapes() -> list[str]:
    listing = call("sinfo", "--noheader", "--exact", "--format=%R: %D nodes with %c CPUs, %m MB and %G")
    return listing.replace("(null)", "no GPU").splitlines()
