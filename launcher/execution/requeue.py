"""Requeue a SLURM job: from rank 0 when the time limit is near, and from the batch script after a preemption.

SLURM requeues a preempted job that it has to kill. Up to 23.11, it takes one that saves and ends within a partition's
GraceTime for finished. From 24.05 it requeues that one too, but holds it the fifth time. So the job requeues itself.
"""

import itertools
import logging
import os
import shlex
import signal
import time
from pathlib import Path

from algorithms.system.control import Control
from algorithms.system.run_folder import saved_step
from launcher import scheduler
from launcher.runs.run import Attempt, Run
from rewards.errors import RunError

log = logging.getLogger(__name__)

TIME_IS_UP = "SLURM's warning signal"
_REQUEST = "requeue-"  # plus the job id: the file by which rank 0 asks the batch script to requeue


def batch_script_lines(slurm_folder: Path) -> list[str]:
    """Return the batch script's exit trap, which requeues the job after a preemption or at rank 0's request.

    The trap runs once the ranks have ended, outside any container. A cancelled job is left alone.
    """
    asked = f'{shlex.quote(str(slurm_folder / _REQUEST))}"$SLURM_JOB_ID"'
    return [
        "rl_launch_requeue() {",
        '    [ "$?" != 0 ] || return 0',
        "    local job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID} shown",
        "    job=${job:-$SLURM_JOB_ID}",
        "    unset SLURM_CLUSTERS",
        '    for _ in 1 2 3; do shown=$(scontrol --oneliner show job "$job") && break; sleep 2; done',
        '    [[ $shown == *" JobState=RUNNING "* ]] || return 0',
        f'    if rm {asked} 2>/dev/null || [[ $shown == *" PreemptTime="* && $shown != *" PreemptTime=None"* ]]; then',
        '        scontrol requeue "$job"',
        "    fi",
        "}",
        "trap rl_launch_requeue EXIT",
    ]


def requeue(run: Run, attempt: Attempt, signals: set[int]) -> bool:
    """Requeue this SLURM job at its time limit, unless it was cancelled or preempted or has used up its requeues.

    `signals` are those that this rank has received. Returns True only if the requeue is left to the batch script, which
    does it once all ranks have ended.
    """
    if signal.SIGTERM in signals or Run(run.folder).record.attempts[-1].cancelled or is_preempted():
        return False
    if not count_a_requeue(run, attempt):
        return False
    try:
        scheduler.call("scontrol", "requeue", _own_job_id(), cluster="")
    except scheduler.SchedulerError as error:
        if run.config().hardware.wrapper:  # a container seldom has SLURM's commands
            ask_the_batch_script(run.slurm_folder(attempt))
            return True
        run.say(attempt, "interrupted", f"its time was up, and SLURM would not requeue it: {error}")
    return False


def count_a_requeue(run: Run, attempt: Attempt) -> bool:
    """Record that a run goes on after its job's time limit, or else that it has no requeue left. Returns the former."""
    most = run.config().hardware.max_requeues
    requeues = sum(start.attempt == attempt.number and start.after_time_limit for start in run.outcome().starts)
    if requeues >= most:
        run.say(attempt, "interrupted", f"its time was up, and hardware.max_requeues={most} allows no more")
    else:
        run.say(attempt, "requeued", f"stopped by {TIME_IS_UP}")
    return requeues < most


def ask_the_batch_script(slurm_folder: Path) -> None:
    """Have this job's batch script requeue the job, once its tasks have ended with an error code."""
    (slurm_folder / f"{_REQUEST}{os.environ['SLURM_JOB_ID']}").touch()


def seconds_to_save(warning_seconds: int) -> float:
    """How long after SLURM's warning a job may go on saving, and still be requeued before its time limit."""
    return max(warning_seconds - 15, warning_seconds / 2)


def is_preempted() -> bool:
    """Whether SLURM shows this job as preempted. A site may announce preemption with the job's own warning signal."""
    try:
        shown = scheduler.call("scontrol", "--oneliner", "show", "job", _own_job_id(), timeout=10, cluster="")
    except scheduler.SchedulerError:
        return False
    return " PreemptTime=" in shown and " PreemptTime=None" not in shown


def before_the_limit(run: Run, attempt: Attempt, control: Control, signals: set[int]) -> None:
    """Wait for SLURM's warning signal, and requeue without saving if the ranks still run just before the time limit.

    This is the target of a background thread, for ranks that cannot stop because they are in the middle of an update.
    """
    while control.stop_reason != TIME_IS_UP:
        time.sleep(1)
    time.sleep(seconds_to_save(attempt.warning_seconds or 0))
    log.warning("No time is left to save. The run goes on from step %d.", saved_step(run.folder))
    if requeue(run, attempt, signals):
        os._exit(1)


def refuse_if_idle(run: Run, attempt_number: int, limit: int) -> None:
    """Raise RunError if the run's job has hit its time limit more than `limit` times without saving a new step.

    Only the requeues of one launch or resume, `attempt_number`, count.
    """
    starts = [start for start in run.outcome().starts if start.attempt == attempt_number]
    idle = sum(b.after_time_limit and a.step == b.step == starts[-1].step for a, b in itertools.pairwise(starts))
    if idle > limit:
        raise RunError(
            f"Requeued {idle} times without saving a new step. Raise hardware.time so that a step fits, "
            "or lower train.save_steps."
        )


def _own_job_id() -> str:
    """Return this job's SLURM id, as ARRAY_INDEX for an array task.

    The last task's plain job id is also the array's id, and requeueing that would requeue every task.
    """
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]
