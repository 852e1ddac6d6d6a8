"""When a job's time is up, rank 0 puts it back into the queue. SLURM itself does that for a preempted job."""

import logging
import os
import signal
import time

from algorithms.control import Control
from algorithms.run_folder import saved_step
from launcher import scheduler
from launcher.runs.run import Attempt, Run
from rewards.support.errors import RunError

log = logging.getLogger(__name__)

TIME_IS_UP = "SLURM's warning signal"


def requeue(run: Run, attempt: Attempt, signals: set[int]) -> None:
    """`signals` are those that this rank has received."""
    if signal.SIGTERM in signals or Run(run.folder).record.attempts[-1].cancelled:
        return  # preempted or cancelled meanwhile
    limit = run.config().hardware.max_requeues
    if sum(start.attempt == attempt.number for start in run.outcome().starts) > limit:
        run.say(attempt, "interrupted", f"its time was up, and hardware.max_requeues={limit} allows no more")
        return
    try:
        scheduler.call("scontrol", "requeue", _own_job_id())
        run.say(attempt, "requeued", f"stopped by {TIME_IS_UP}")
    except scheduler.SchedulerError as error:
        run.say(attempt, "interrupted", f"its time was up, and SLURM would not requeue it: {error}")


def before_the_limit(run: Run, attempt: Attempt, control: Control, signals: set[int]) -> None:
    """For a thread. A slow reward or a second update cannot be dropped: better lose them than run into the limit."""
    warning = attempt.warning_seconds or 0
    while control.stop_reason != TIME_IS_UP:
        time.sleep(1)
    time.sleep(max(warning - 15, warning / 2))
    log.warning("No time is left to save. The run goes on from step %d.", saved_step(run.folder))
    requeue(run, attempt, signals)


def refuse_if_idle(run: Run, attempt_number: int, limit: int) -> None:
    *earlier, latest = run.outcome().starts
    idle = sum(start.attempt == attempt_number and start.step == latest.step for start in earlier)
    if idle > limit:
        raise RunError(
            f"Requeued {idle} times without saving a new step. Raise hardware.time so that a step fits, "
            "or lower train.save_steps."
        )


def _own_job_id() -> str:
    """The last point of an array has the array's own id, and requeueing that would requeue every point."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]
