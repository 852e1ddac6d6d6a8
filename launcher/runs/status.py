"""Work out the status of runs, from their files and one query of SLURM's queue."""

import datetime
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from algorithms.system.run_folder import Progress
from launcher import scheduler
from launcher.runs import locks
from launcher.runs.run import PILOT_IS_DONE, RECORD, Attempt, Outcome, Run
from launcher.runs.waiting import why_it_waits
from launcher.scheduler import JobKey, JobState

HEARTBEAT_SECONDS = 120
ELSEWHERE = "on another cluster, or hidden from this queue"
SLURM_CAUSES = {
    "OUT_OF_MEMORY": "out of host memory: raise hardware.memory_gb",
    "TIMEOUT": "time limit reached before the run could save and requeue: raise hardware.signal_seconds",
    "NODE_FAIL": "node failure",
    "BOOT_FAIL": "node failure",
    "DEADLINE": "the job's deadline passed",
}


@dataclass(frozen=True)
class Status:
    """A run's state and progress at one moment, as `launch status` shows them."""

    run: Run
    state: str  # queued, running, completed, failed, cancelled or interrupted
    detail: str | None  # why the run waits, or what ended it
    busy: bool  # the run's processes exist or may yet start, so it must not be started again
    job_id: str | None
    starts: int
    progress: Progress
    job: JobState | None = None  # the run's job, as SLURM has just reported it

    @property
    def max_steps(self) -> int | None:
        return self.run.attempt.sizes.max_steps if self.run.attempt else None

    @property
    def is_piloted(self) -> bool:
        """Whether the run has stopped at the end of its --pilot steps."""
        return self.detail == PILOT_IS_DONE

    @property
    def expected_start(self) -> datetime.datetime | None:
        """When SLURM expects a queued run's job to start, if it has an estimate."""
        return self.job.start if self.job and self.state == "queued" else None

    @property
    def seconds_left(self) -> float | None:
        """The estimated seconds until a running run reaches its last step or its pilot's end. None if unknown."""
        if self.state != "running" or not self.max_steps or self.progress.step_seconds is None:
            return None
        last = (self.run.attempt and self.run.attempt.pause_at) or self.max_steps
        return (last - self.progress.step) * self.progress.step_seconds


def lock_file(shared: Path, token: str) -> Path:
    """The path of the lock file that a launch without SLURM holds while its runs execute.

    `token` is the lock's name, which those runs record.
    """
    return shared / "locks" / token


def statuses(runs: Sequence[Run]) -> list[Status]:
    """Return the status of each run, in order. Each cluster's queue is queried once for all the runs."""
    unfinished = [run for run in runs if run.attempt and not _is_completed(run.attempt, run.outcome())]
    # Query the jobs before reading the files: a job that ends in between has written its outcome by then.
    by_cluster: dict[str | None, list[Attempt]] = defaultdict(list)
    for run in unfinished:
        if run.attempt and run.attempt.executor == "slurm":
            for cluster in _clusters_of(run.attempt):
                by_cluster[cluster].append(run.attempt)
    found = [_slurm_jobs(attempts, cluster) for cluster, attempts in by_cluster.items()]
    jobs = None if None in found else {key: job for part in found for key, job in (part or {}).items()}
    is_held = functools.cache(locks.is_held)
    return [_status(run, jobs, is_held) for run in runs]


def is_alive(attempt: Attempt, shared: Path) -> bool:
    """Whether the SLURM job of an attempt is queued or running, or its local launch goes on. False in any doubt."""
    if attempt.executor == "local":
        return locks.is_held(lock_file(shared, attempt.token))
    found = (_slurm_jobs([attempt], cluster) or {} for cluster in _clusters_of(attempt))
    jobs = (jobs.get((attempt.token, attempt.array_index)) for jobs in found)
    return any(job and job.state in ("PENDING", "CONFIGURING", "RUNNING") for job in jobs)


def _is_completed(attempt: Attempt, outcome: Outcome) -> bool:
    return outcome.attempt == attempt.number and outcome.state == "completed"


def _clusters_of(attempt: Attempt) -> list[str | None]:
    """The SLURM clusters that may hold the job of this attempt (one launch of a run). [None] if it names none."""
    return [None] if attempt.clusters is None else [*attempt.clusters.split(",")]


def _slurm_jobs(attempts: list[Attempt], cluster: str | None) -> dict[JobKey, JobState] | None:
    """The states of the SLURM jobs of these attempts (launches of runs), or None if SLURM does not answer.

    They come from squeue, which adds the same users' other jobs, and from sacct for jobs that have left the queue.
    """
    try:
        jobs = scheduler.queue({attempt.user for attempt in attempts}, cluster)
    except scheduler.SchedulerError:
        return None
    gone = [a.job_id for a in attempts if a.job_id and not a.cancelled and (a.token, a.array_index) not in jobs]
    return (scheduler.history(gone, cluster) if gone else {}) | jobs


def _status(run: Run, jobs: dict[JobKey, JobState] | None, is_held: Callable[[Path], bool]) -> Status:
    """Work out one run's status from its files, its lock and SLURM's `jobs`, which is None if SLURM is silent."""
    attempt = run.attempt
    if attempt is None:
        return Status(run, "interrupted", "never started", False, None, 0, Progress())
    held = attempt.executor == "local" and is_held(lock_file(run.shared, attempt.token))
    # Accounting knows no indices for an array that was cancelled in its first seconds.
    job = jobs.get((attempt.token, attempt.array_index), jobs.get((attempt.token, None))) if jobs else None
    has_left_its_pack = bool(attempt.ticket) and not (run.shared / str(attempt.ticket)).exists()
    outcome = run.outcome()
    said = outcome.state if outcome.attempt == attempt.number else ""
    failure = None if said == "completed" else run.failure(attempt.number)
    cause = failure and failure.partition("\n")[0]
    over = bool(cause) or said in ("interrupted", "pruned")

    detail = None
    busy = False
    if said == "completed":
        state = "completed"
    elif has_left_its_pack:  # whose job says nothing of this run
        job = None
        state, detail = _ending(None, cause, said, outcome.reason)
    elif attempt.ticket and job and job.state in scheduler.ON_NODES and said != "running":
        state = "queued"
        busy = True
        detail = "its job has started, and it waits for its turn there"
    elif job and job.state not in scheduler.ENDED:
        state = "running" if job.state in scheduler.ON_NODES else "queued"
        busy = True
        detail = why_it_waits(job) if state == "queued" else None
    elif held and not over:
        state = "running" if said else "queued"
        busy = True
    elif attempt.executor == "slurm" and jobs is None and not over:
        state = "running" if said == "running" else "queued"
        busy = True
        detail = "unknown: SLURM does not answer, so this is what the run last wrote"
    elif attempt.executor == "slurm" and job is None and said == "running" and not over and _is_beating(run):
        state = "running"
        busy = True
        detail = ELSEWHERE
    else:
        state, detail = _ending(job, cause, said, outcome.reason)
    if attempt.waits_for and not (said or cause):
        state, detail = _behind_parents(attempt, state, detail, jobs, is_held)
    if attempt.cancelled and state != "completed":
        is_under_way = state == "running"
        state = "cancelled"
        has_a_job_to_end = attempt.executor == "slurm" and not attempt.ticket
        busy = busy and (has_a_job_to_end or is_under_way)  # a run that only waits for its turn is skipped
        detail = "still stopping: it saves first" if busy and said == "running" else None
    progress = Progress.read(run.folder)
    if state in ("queued", "running"):
        detail = "; ".join(filter(None, [detail, _requeue_warning(attempt, outcome, progress, state)])) or None
    job_id = attempt.job_id or (job.job_id if job else None)
    return Status(run, state, detail, busy, job_id, len(outcome.starts), progress, job)


def _requeue_warning(attempt: Attempt, outcome: Outcome, progress: Progress, state: str) -> str | None:
    """A warning if, at its current pace, the run cannot finish within its time limit and hardware.max_requeues."""
    if not (attempt.job_seconds and progress.step_seconds):
        return None
    per_job = int(attempt.job_seconds / progress.step_seconds)
    if per_job < 1:
        return "warning: a step takes longer than a job may. Cancel, and resume with a longer hardware.time"
    starts = [start for start in outcome.starts if start.attempt == attempt.number]
    if starts and state == "running":
        earlier = len(starts) - 1
        since = starts[-1].step
    else:
        earlier = len(starts)
        since = progress.step
    last_step = attempt.pause_at or attempt.sizes.max_steps
    needed = earlier + math.ceil((last_step - since) / per_job) - 1
    if needed <= attempt.max_requeues:
        return None
    return (
        f"warning: it will need about {needed} requeues, over hardware.max_requeues={attempt.max_requeues}. "
        "Resume it when it stops, with that or hardware.time raised"
    )


def _behind_parents(
    attempt: Attempt,
    state: str,
    detail: str | None,
    jobs: dict[JobKey, JobState] | None,
    is_held: Callable[[Path], bool],
) -> tuple[str, str | None]:
    """Refine the state and its explanation for a run whose job waits for the models of other runs.

    SLURM only says that the job is pending or cancelled. This names the run that it waits for, or that did not
    complete.
    """
    for folder, number in attempt.waits_for.items():
        if not (Path(folder) / RECORD).exists():
            continue
        parent = _status(Run(Path(folder)), jobs, is_held)
        if state == "queued" and parent.busy:
            return state, f"waiting for run {parent.run.id}"
        was_resumed = len(parent.run.record.attempts) > number
        if state not in ("queued", "running") and (was_resumed or not (parent.busy or parent.state == "completed")):
            return "failed", f"run {parent.run.id}, whose model it needs, did not complete: resume that, then this"
    return state, detail


def _is_beating(run: Run) -> bool:
    return run.heartbeat.exists() and time.time() - run.heartbeat.stat().st_mtime < HEARTBEAT_SECONDS


def _ending(job: JobState | None, cause: str | None, said: str, reason: str | None) -> tuple[str, str | None]:
    """The state (failed, cancelled or interrupted) of a run that stopped without completing, and its explanation.

    `cause` is the recorded failure, if any. `said` is the last state that the workers recorded, and `reason` is why
    they stopped.
    """
    slurm_said = job.state if job else ""
    if said == "pruned":
        return "cancelled", reason
    if slurm_said == "CANCELLED" and not cause:
        return "cancelled", None
    if slurm_said in SLURM_CAUSES:
        return "failed", SLURM_CAUSES[slurm_said]
    if slurm_said == "PREEMPTED":
        return "interrupted", "preempted and not requeued"
    if cause:
        return "failed", cause
    if said in ("interrupted", "requeued"):
        return "interrupted", reason
    if slurm_said == "FAILED":
        return "failed", "a rank was killed" if said else "the job failed before training began: see launch logs"
    return "interrupted", "it ended without recording a result; see launch logs" if said else "never started"
