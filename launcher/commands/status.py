"""`launch status`: show the state, progress and diagnosis of runs, sweeps and searches."""

import contextlib
import json
import sys
import time
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from algorithms.system.rollbacks import rollbacks_of
from algorithms.system.run_folder import TRAINER_STATE, CollapseRecord
from algorithms.system.slow_paths import slow_paths_of
from launcher.commands.selection import split_words
from launcher.execution.following import count_states
from launcher.execution.summary import say_slow_paths
from launcher.results.finding import COLLAPSED
from launcher.runs.gpu_use import gpu_use_in
from launcher.runs.run import Run
from launcher.runs.search_record import searches_in
from launcher.runs.status import Status, statuses
from launcher.runs.store import Store
from launcher.terminal import as_overrides, duration, say, table, warn
from rewards.errors import InputError

if TYPE_CHECKING:
    from launcher.results.loading import RunResult

WATCH_SECONDS = 5
HEADER = ["ID", "NAME", "STATE", "STEP", "REWARD", "CUT OFF", "ETA", "STARTS", "JOB", "SWEPT", "DIAGNOSIS", "DETAIL"]
MAX_EXPLAINED = 3
MAX_DRAWN = 6
MAX_DIAGNOSED = 100
DIAGNOSED_BYTES = 64 * 2**20


def main(args: Namespace) -> int:
    store, names, _ = split_words(args)
    if args.json and args.watch:
        raise InputError("--json prints one document, so it cannot go with --watch.")
    while True:
        found = _look(store, names)
        results = _diagnosable(found)
        if args.json:
            print(json.dumps([_as_json(s, results.get(s.run)) for s in found], indent=2, allow_nan=False))
            return 0
        if args.watch and sys.stdout.isatty():
            print("\x1b[H\x1b[2J", end="")
        rows = [_as_row(status, results.get(status.run)) for status in found]
        say(table([HEADER, *rows]) if found else f"No runs in {store.folder}.")
        if len(found) > 1:
            say(count_states(found))
        if args.watch:
            _show_curves(found, results)
        for result in results.values():
            if result.findings and len(found) <= MAX_EXPLAINED:
                say(f"\n{result.explanation}")
        if len(found) > MAX_EXPLAINED:
            _say_the_ways_back(results)
        say_slow_paths([status.run for status in found])
        if len(results) < sum(status.progress.step > 0 for status in found):
            say("Some runs are not diagnosed here. launch compare reads them all.")
        searches = {search: search.state() for search in searches_in(store, names)}
        for search, state in searches.items():
            say(f"\n{search.describe(state)}")
        if not args.watch or not (any(status.busy for status in found) or "running" in searches.values()):
            return 0
        time.sleep(WATCH_SECONDS)


def _show_curves(found: list[Status], results: dict[Run, "RunResult"]) -> None:
    """Print small curves and the GPUs' use for a few of the runs: the running ones first, and then the newest."""
    started = [status for status in reversed(found) if status.run in results or status.state == "running"]
    for status in sorted(started, key=lambda status: status.state != "running")[:MAX_DRAWN]:
        lines: list[str] = []
        if result := results.get(status.run):
            from launcher.results.sparklines import curves_as_text

            lines += curves_as_text(result.history)
        if status.state == "running" and (use := gpu_use_in(status.run.logs)):
            lines.append(str(use))
        if lines:
            say("\n  ".join([f"\n{status.run.record.name} ({status.run.id})", *lines]))


def _say_the_ways_back(results: dict[Run, "RunResult"]) -> None:
    """Print the command that branches from before its collapse for each collapsed run, among too many to explain."""
    for run, result in results.items():
        if (collapse := CollapseRecord.read(run.folder)) and any(one.label == COLLAPSED for one in result.findings):
            say(f"Run {run.id} has collapsed. Go back with: {collapse.way_back(run.id)}")


def _look(store: Store, names: list[str]) -> list[Status]:
    """Return the statuses of the named runs or, without names, of every readable run in the store, oldest first."""
    if names:
        return statuses(store.find_all(names, several=True))
    readable = []
    for run in store.runs():
        try:
            readable.append((run.record.created, run))
        except InputError as error:  # one damaged folder must not hide the rest
            warn(f"warning: {error}")
    return statuses([run for _, run in sorted(readable, key=lambda pair: pair[0])])


def _diagnosable(found: list[Status]) -> dict[Run, "RunResult"]:
    """Load the results of as many runs as MAX_DIAGNOSED and DIAGNOSED_BYTES allow, so that status stays quick.

    Queued and running runs are loaded first, and then the newest.
    """
    results: dict[Run, RunResult] = {}
    room = DIAGNOSED_BYTES
    for status in sorted(found, key=lambda status: (status.busy, status.run.record.created), reverse=True):
        if status.progress.step and len(results) < MAX_DIAGNOSED:
            from launcher.results.loading import result_of  # imports NumPy, so only once there is a log to read

            with contextlib.suppress(InputError, OSError):  # launch compare reports an unreadable log
                size = (status.run.folder / TRAINER_STATE).stat().st_size
                if size <= room:
                    results[status.run] = result_of(status)
                    room -= size
    return {status.run: results[status.run] for status in found if status.run in results}


def _as_json(status: Status, result: "RunResult | None") -> dict[str, Any]:
    record = status.run.record
    progress = status.progress
    return {
        "id": status.run.id,
        "state": status.state,
        "step": progress.step,
        "max_steps": status.max_steps,
        "dir": str(status.run.folder),
        "job_id": status.job_id,
        "name": record.name,
        "detail": status.detail,
        "reward": progress.reward,
        "clipped_ratio": progress.truncated,
        "eta_seconds": status.seconds_left,
        "expected_start": status.expected_start and status.expected_start.astimezone().isoformat(),
        "gpus": use._asdict() if status.state == "running" and (use := gpu_use_in(status.run.logs)) else None,
        "branch": asdict(record.branch) if record.branch.step else None,
        "rollbacks": len(rollbacks_of(status.run.folder)),
        "attempts": len(record.attempts),
        "starts": status.starts,
        "sweep": record.sweep,
        "swept": record.swept,
        "diagnosis": result and [asdict(finding) for finding in result.findings],
        "slow_paths": [path._asdict() for path in slow_paths_of(status.run.folder)],
    }


def _as_row(status: Status, result: "RunResult | None") -> list[str]:
    record = status.run.record
    progress = status.progress
    return [
        status.run.id,
        record.name,
        status.state,
        f"{progress.step}/{'?' if status.max_steps is None else status.max_steps}",
        "" if progress.reward is None else f"{progress.reward:.3f}",
        "" if progress.truncated is None else f"{progress.truncated:.0%}",
        "" if status.seconds_left is None else duration(status.seconds_left),
        str(status.starts),
        status.job_id or "",
        as_overrides(record.swept),
        "; ".join(finding.label for finding in result.findings) if result else "",
        status.detail or "",
    ]
