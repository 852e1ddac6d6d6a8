"""Say in words why a SLURM job waits, and when it should start."""

import datetime

from launcher.scheduler import JobState

MEANINGS = {
    "BeginTime": "it may not start yet, as for two minutes after a requeue",
    "JobArrayTaskLimit": "hardware.max_parallel runs of its sweep go at once",
    "JobHeldAdmin": "an administrator holds it",
    "JobHeldUser": "it is held until scontrol release",
    "Priority": "other jobs come first",
    "Resources": "it is next, once nodes are free",
}


def why_it_waits(job: JobState) -> str | None:
    """The scheduler's estimate of a pending job's start, and its reason with what that means. None without either."""
    parts = []
    now = datetime.datetime.now()  # squeue writes local times
    if job.start and job.start > now:
        day = "" if job.start.date() == now.date() else "%a %d %b "
        parts.append(f"should start at {job.start:{day}%H:%M}")
    if job.reason not in ("", "None"):
        parts.append(f"{job.reason}: {MEANINGS[job.reason]}" if job.reason in MEANINGS else job.reason)
    return "; ".join(parts) or None
