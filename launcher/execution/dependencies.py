"""Make a run wait for its parents: the other runs whose saved models it needs."""

from collections.abc import Sequence
from dataclasses import replace

from algorithms.models.parent_weights import pin
from launcher.execution.following import wait_for
from launcher.planning.plan import Plan
from launcher.planning.slurm.request import Request
from launcher.runs import parents
from launcher.runs.run import Attempt
from launcher.runs.status import Status, statuses
from launcher.terminal import say
from rewards.errors import RunError


def settle_parents(plans: Sequence[Plan]) -> dict[str, Status]:
    """Pin the parent runs' models that the plans need, and return the parents that SLURM must wait for, by folder.

    Pinning links a model's files so that they cannot be pruned. If a model is not saved yet and SLURM cannot wait for
    its run, this call blocks until that run ends.
    """
    needs = {
        (source.inherited, plan.request is not None)
        for plan in plans
        for source in plan.sources.all
        if source.inherited
    }
    awaited = {}
    for files, on_slurm in needs:
        if pin(files) or not files.saved:
            continue
        parent = parents.parent_of(files)
        [status] = statuses([parent])
        if status.busy and status.job_id and on_slurm:
            awaited[str(parent.folder)] = status
            continue
        say(f"Waiting here for run {parent.id}, whose model is needed.")
        [status] = wait_for([parent])
        if not pin(files):
            raise RunError(f"Run {parent.id} {status.state}, so its model is missing. Resume it, then launch again.")
    return awaited


def after_parents(plan: Plan, attempt: Attempt, awaited: dict[str, Status]) -> Request | None:
    """Return the plan's SLURM request with a dependency on the unfinished runs whose models it needs.

    `awaited` has such runs' statuses by folder, and this plan's are recorded in `attempt.waits_for`. If one fails,
    SLURM removes the job rather than hold it for ever. Returns None for a local run.
    """
    folders = {str(parents.parent_of(source.from_run).folder) for source in plan.sources.all if source.from_run}
    mine = sorted(folders & awaited.keys())
    if plan.request is None or not mine:
        return plan.request
    attempt.waits_for = {folder: len(awaited[folder].run.record.attempts) for folder in mine}
    options = dict(plan.request.options)
    ours = ",".join(dict.fromkeys(_dependency_on(awaited[folder]) for folder in mine))
    options["dependency"] = f"{options['dependency']},{ours}" if "dependency" in options else ours
    return replace(plan.request, options=tuple((options | {"kill-on-invalid-dep": "yes"}).items()))


def _dependency_on(parent: Status) -> str:
    """The dependency on a run's job. How a pack's job ends says nothing of one run, so its child checks for itself."""
    is_packed = parent.run.attempt and parent.run.attempt.ticket
    return f"{'afterany' if is_packed else 'afterok'}:{parent.job_id}"
