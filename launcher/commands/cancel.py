"""`launch cancel`: stop runs and searches, and wait until each run has saved its last finished step."""

import contextlib
import time
from argparse import Namespace
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from algorithms.system.run_folder import saved_step
from launcher import scheduler
from launcher.commands.selection import required_runs, split_words
from launcher.runs.pack_folder import PackFolder
from launcher.runs.run import Run
from launcher.runs.search_record import Search, searches_in
from launcher.runs.status import ELSEWHERE, statuses
from launcher.runs.store import Store
from launcher.terminal import say
from rewards.errors import RunError

PATIENCE_SECONDS = 120  # the longest wait for cancelled runs to save
LOOK_SECONDS = 1  # between polls of their status


def main(args: Namespace) -> int:
    store, names, _ = split_words(args)
    searches = searches_in(store, names) if names else []
    for search in searches:  # before the runs, or a search would start more of them
        _cancel_search(search)
    runs = store.find_all(names, several=True) if len(names) == 1 and searches else required_runs(store, names)
    stopping = []
    for folder in dict.fromkeys(run.folder.parent for run in runs):
        with Store(folder).lock():
            stopping += _cancel([Run(run.folder) for run in runs if run.folder.parent == folder])
    _report_when_saved(stopping)
    return 0


def _report_when_saved(runs: list[Run]) -> None:
    """Wait up to PATIENCE_SECONDS for cancelled runs to save and end, and print each one's state.

    A run is reported only once it has ended, since its folder is in use until then.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS
    if runs:
        say(f"Waiting for {'the run' if len(runs) == 1 else f'{len(runs)} runs'} to save. Ctrl-C only ends this wait.")
    while runs and time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS)
        found = statuses([Run(run.folder) for run in runs])
        for status in (status for status in found if not status.busy):
            say(f"Run {status.run.id}: {status.state}, with step {saved_step(status.run.folder)} saved")
        runs = [status.run for status in found if status.busy]
    for run in runs:
        say(f"Run {run.id}: still stopping. See launch status {run.id}")


def _cancel_search(search: Search) -> None:
    """Mark a running search as cancelled, and cancel its controller's SLURM jobs."""
    with search.store.lock():
        if search.state() != "running":
            return
        search.save_record(replace(search.record, cancelled=True))
    with contextlib.suppress(scheduler.SchedulerError):  # a surviving controller sees the mark and ends
        if job_ids := search.jobs():
            scheduler.call("scancel", *job_ids)
    say(f"Search {search.record.name}: cancelled")


def _cancel(runs: list[Run]) -> list[Run]:
    """Cancel the runs, and return those that have yet to save.

    Each run's record is marked as cancelled, which its ranks heed. A SLURM job that has no other run left is stopped
    with `scancel`, and the mark keeps it from requeueing.
    """
    found = statuses(runs)
    folders = {run.folder for run in runs}
    by_cluster: dict[str | None, list[str]] = defaultdict(list)
    try:
        for status in found:
            if _leaves_others_in_its_pack(status.run, folders):
                continue
            if status.busy and status.job:  # the job was found by name, since SLURM may have reused its id
                by_cluster[status.job.cluster].append(status.job.job_id)
            elif status.busy and status.job_id and ELSEWHERE not in (status.detail or ""):
                raise scheduler.SchedulerError("SLURM does not answer")
        for cluster, job_ids in by_cluster.items():
            scheduler.call("scancel", *dict.fromkeys(job_ids), cluster=cluster)
    except scheduler.SchedulerError as error:
        raise RunError(f"Could not cancel: {error}. Try again on a login node.") from error
    for status in found:
        if status.busy and status.run.attempt:
            status.run.mark_cancelled()
        if not status.busy:
            say(f"Run {status.run.id}: {status.state}, so there is nothing to cancel")
        elif status.state == "queued":
            if status.run.attempt and status.run.attempt.ticket:
                (status.run.shared / status.run.attempt.ticket).unlink(missing_ok=True)
            say(f"Run {status.run.id}: cancelled")
    return [status.run for status in found if status.busy and status.state != "queued"]


def _leaves_others_in_its_pack(run: Run, cancelled: set[Path]) -> bool:
    """Whether the run shares a job with runs that go on. `cancelled` are the folders of those that do not."""
    pack = PackFolder.of(run)
    return bool(pack and any(ticket.run_folder not in cancelled for ticket in pack.tickets()))
