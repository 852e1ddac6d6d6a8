"""Query SLURM about jobs, partitions and nodes. Runs are submitted in execution/slurm.py."""

import datetime
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

JobKey = tuple[str, int | None]
"""A job's name and array index. The launcher gives each job a unique name, while job ids repeat between clusters."""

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
HOW_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_CONFIG_FILES = [Path(folder, "slurm.conf") for folder in ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf")]
_NO_CONFIG = "Could not establish a configuration source"  # SLURM is installed, but not configured

last_doubt = ""
"""The output or the error of the latest `scontrol ping`, for messages that explain why SLURM seems to be down."""


class SchedulerError(Exception):
    """A SLURM command is missing, timed out, or exited with an error."""


@dataclass(frozen=True)
class JobState:
    """A job's state as squeue or sacct reports it, with the reason if the job is pending."""

    job_id: str
    state: str
    reason: str = ""
    cluster: str | None = None  # the cluster that was asked, in the form of `call`'s argument
    start: datetime.datetime | None = None  # when the job started or, by the scheduler's estimate, will


def call(*command: str, timeout: float = 60, cluster: str | None = None, with_errors: bool = False) -> str:
    """Run a SLURM command and return its stdout, followed by its stderr if `with_errors`. Raises SchedulerError.

    `cluster` is a cluster's name, or "" for this machine's own cluster. With None, SLURM_CLUSTERS decides.
    """
    # Hide the variables with which users change what the commands list, and in which format.
    hidden: tuple[str, ...] = ("SQUEUE_", "SACCT_", "SCANCEL_", "SLURM_TIME_FORMAT")
    if cluster is not None:
        hidden += ("SLURM_CLUSTERS",)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    if cluster:
        command = (command[0], f"--clusters={cluster}", *command[1:])
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, env=environment, stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise SchedulerError(f"{command[0]} cannot be run here ({error.strerror})") from error
    except subprocess.TimeoutExpired as error:
        raise SchedulerError(f"{command[0]} gave no answer in {timeout:g} s") from error
    if done.returncode:
        silence = f"{command[0]} failed" if done.returncode > 0 else f"{command[0]} was killed"
        raise SchedulerError(" ".join((done.stderr or done.stdout).split()) or silence)
    return done.stdout + done.stderr if with_errors else done.stdout


@functools.cache
def ping() -> str:
    """Return SLURM's state: `up`, `down`, or `absent` if SLURM is clearly not set up on this machine.

    Any doubt gives `down`, since the machine may be a login node.
    """
    global last_doubt
    try:
        last_doubt = " ".join(call("scontrol", "ping", timeout=20, cluster=_first_of_the_users_clusters()).split())
        return "up" if " UP" in last_doubt else "down"
    except SchedulerError as error:
        last_doubt = f"{error!s:.300}"
    is_configured = any(map(os.environ.get, HOW_TO_REACH_SLURM)) or any(file.exists() for file in _CONFIG_FILES)
    is_unknown_here = not shutil.which("scontrol") or last_doubt == "scontrol failed" or _NO_CONFIG in last_doubt
    return "absent" if is_unknown_here and not is_configured else "down"


def _first_of_the_users_clusters() -> str | None:
    """The first cluster in SLURM_CLUSTERS, if any. scontrol accepts only one cluster."""
    return os.environ.get("SLURM_CLUSTERS", "").partition(",")[0] or None


def queue(users: Iterable[str], cluster: str | None = None) -> dict[JobKey, JobState]:
    """List these users' jobs with squeue, including the jobs that ended in the last few minutes."""
    listing = call(
        "squeue",
        "--noheader",
        "--array",
        "--all",
        "--states=all",
        f"--user={','.join(users)}",
        "--format=%F|%K|%T|%r|%S|%j",
        cluster=cluster,
    )
    jobs: dict[JobKey, JobState] = {}
    rows = (line.split("|", 5) for line in listing.splitlines() if line.count("|") >= 5)
    for job, index, state, reason, time, name in rows:
        start = datetime.datetime.fromisoformat(time) if re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}", time) else None
        if index.isdecimal():
            jobs[name, int(index)] = JobState(f"{job}_{index}", state, reason, cluster, start)
        else:
            jobs[name, None] = JobState(job, state, reason, cluster, start)
    return jobs


def history(job_ids: Iterable[str], cluster: str | None = None) -> dict[JobKey, JobState]:
    """Look up with sacct the final states of the jobs that have ended.

    The result may be empty, since many clusters have no accounting, and on the others it lags.
    """
    arrays = ",".join({job_id.partition("_")[0] for job_id in job_ids})
    try:
        options = ["--noheader", "--parsable2", "--allocations", "--format=JobID%80,State,JobName"]
        listing = call("sacct", *options, f"--jobs={arrays}", cluster=cluster)
    except SchedulerError:
        return {}
    jobs: dict[JobKey, JobState] = {}
    for job_id, state, name in (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2):
        state = state.partition(" ")[0]  # sacct appends the user, as in "CANCELLED by 1000"
        if state in ENDED:
            jobs |= {(name, index): JobState(job_id, state) for index in _array_indices(job_id)}
    return jobs


def _array_indices(job_id: str) -> list[int | None]:
    """The array indices in a job id: [None] for 7, and [3] for 7_3.

    sacct lists the array tasks that never started under one id, such as 7_[4-6,9%2].
    """
    spans = re.findall(r"(\d+)(?:-(\d+))?", job_id.partition("_")[2].partition("%")[0])
    return [index for first, last in spans for index in range(int(first), int(last or first) + 1)] or [None]


@functools.cache
def partitions(cluster: str | None = None) -> dict[str, dict[str, str]]:
    """The fields that `scontrol show partition` gives for each partition, by the partition's name."""
    lines = call("scontrol", "--oneliner", "--all", "show", "partition", cluster=cluster).splitlines()
    return {fields["PartitionName"]: fields for line in lines if (fields := dict(re.findall(r"(\w+)=(\S*)", line)))}


@functools.cache
def max_array_size(cluster: str | None = None) -> int:
    """The cluster's MaxArraySize, which limits the tasks in a job array, or 1000 if it is not reported."""
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", call("scontrol", "show", "config", cluster=cluster))
    return max(1, int(found[1])) if found else 1000


@functools.cache
def gpus(partition: str | None) -> list[tuple[str, int]]:
    """The GPU type and count of each kind of node in these comma-separated partitions, or in the default partition."""
    found = []
    for line in call("sinfo", "--noheader", "--format=%P|%G").split():
        name, _, resources = line.partition("|")
        if _is_among(name, partition):
            found += [(kind, int(count)) for kind, count in re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)", resources)]
    return found


@functools.cache
def node_sizes(partition: str | None) -> list[tuple[int, int]]:
    """The CPUs and the MB of memory of each kind of node in these comma-separated partitions, or in the default one."""
    rows = (line.split("|") for line in call("sinfo", "--noheader", "--exact", "--format=%P|%c|%m").split())
    return [(int(cpus), int(memory)) for name, cpus, memory in rows if _is_among(name, partition)]


def _is_among(listed: str, partition: str | None) -> bool:
    """Whether a partition as sinfo lists it is one of these, or without any, the default."""
    return listed.rstrip("*") in partition.split(",") if partition else listed.endswith("*")


@functools.cache
def is_all_on_this_machine() -> bool:
    """Whether every node's slurmd runs here, as on a workstation, so that all jobs see this machine's folders."""
    import psutil

    try:
        nodes = set(call("sinfo", "--noheader", "--all", "--Node", "--format=%N").split())
    except SchedulerError:
        return False
    daemons = sum(process.info["name"] == "slurmd" for process in psutil.process_iter(["name"]))
    return 0 < len(nodes) <= daemons


def node_shapes() -> list[str]:
    """One line of text for each kind of node in each partition, with its count, CPUs, memory and GPUs."""
    listing = call("sinfo", "--noheader", "--exact", "--format=%R: %D nodes with %c CPUs, %m MB and %G")
    return listing.replace("(null)", "no GPU").splitlines()
