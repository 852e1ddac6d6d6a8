"""Submit runs through submitit: one job, or job arrays for points with equal requests."""

import shlex
import uuid
from collections.abc import Sequence

import submitit

from launcher import scheduler
from launcher.execution.environment import python_command
from launcher.execution.packs.grouping import Allocation
from launcher.execution.packs.runner import run_pack
from launcher.execution.plain_paths import plain
from launcher.execution.requeue import batch_script_lines
from launcher.execution.worker import run_slurm_task
from launcher.planning.slurm.request import Request, outside_any_job
from rewards.errors import RunError


def submit(request: Request, pending: Sequence[Allocation]) -> None:
    """Submit jobs with the same request and code snapshot, as one job or as job arrays. All are packs, or none is.

    Arrays are split to fit the site's limits. Call under the store's lock.
    """
    size = scheduler.max_array_size(request.clusters.partition(",")[0]) if len(pending) > 1 else 1
    previous = None
    while pending:
        try:
            previous = _submit_array(request, pending[:size], after=previous)
            pending = pending[size:]
        except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError, RuntimeError) as error:
            size = min(size, len(pending)) // 2
            if size and "MaxSubmit" in str(error):  # a site's cap on queued jobs: submit as many as it takes
                continue
            # The attempts stay: an sbatch that timed out may have queued its job all the same.
            raise RunError(
                f"sbatch failed: {' '.join(str(error).split())}\n"
                "The same command, without any --fresh, submits the runs that are not in the queue."
            ) from error


def _submit_array(request: Request, pending: Sequence[Allocation], after: str | None) -> str:
    """Submit one SLURM job or job array, note the job in each run's record, and return its id.

    `after` is the id of an earlier array that must end first.
    """
    first_run, first_attempt, *_ = pending[0].members[0]
    label = first_run.id if len(pending) == 1 and not pending[0].pack else "sweep"
    name = f"rl-{label}-{uuid.uuid4().hex[:8]}"
    # Recorded before sbatch is called: if this process dies right after it, the job is still found by its name.
    for index, allocation in enumerate(pending):
        allocation.record(token=name, array_index=index if len(pending) > 1 else None)

    options = {option.replace("-", "_"): value for option, value in request.options}
    # Without this wait, each part of a split array would run its own max_parallel.
    if after and "?" not in str(options.get("dependency")):
        options["dependency"] = ",".join(map(str, filter(None, [options.get("dependency"), f"afterany:{after}"])))
    python = shlex.join(
        [*request.wrapper, *python_command(first_run.shared / first_attempt.code, python=request.python)]
    )
    folder = plain(first_run.slurm_folder(first_attempt))
    executor = submitit.SlurmExecutor(folder, python=python)
    executor.update_parameters(
        job_name=name,
        nodes=options.pop("nodes"),
        ntasks_per_node=options.pop("ntasks_per_node"),
        array_parallelism=request.max_parallel,
        setup=[*request.setup, *batch_script_lines(folder)],
        srun_args=["--kill-on-bad-exit=1", *request.srun_flags],
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters=options,
    )
    with outside_any_job():
        if packs := [str(plain(one.pack.folder)) for one in pending if one.pack]:
            jobs = executor.map_array(run_pack, packs)
        else:
            folders = [str(plain(one.members[0].run.folder)) for one in pending]
            jobs = executor.map_array(run_slurm_task, folders, [one.members[0].attempt.number for one in pending])
    for job, allocation in zip(jobs, pending, strict=True):
        allocation.record(job_id=job.job_id)
    return str(jobs[0].job_id).partition("_")[0]
