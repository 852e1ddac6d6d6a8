"""launch status."""

import json
import sys
import time
from argparse import Namespace
from typing import Any

from launcher.commands.selection import split_words
from launcher.execution.following import count_states
from launcher.runs.status import Status, statuses
from launcher.runs.store import Store
from launcher.terminal import duration, say, table, warn
from rewards.support.errors import InputError

WATCH_SECONDS = 5
HEADER = ["ID", "NAME", "STATE", "STEP", "REWARD", "CUT OFF", "ETA", "STARTS", "JOB", "SWEPT", "DETAIL"]


def main(args: Namespace) -> int:
    store, names, _ = split_words(args)
    if args.json and args.watch:
        raise InputError("--json prints one document, so it cannot go with --watch.")
    while True:
        found = _look(store, names)
        if args.json:
            print(json.dumps([_as_json(status) for status in found], indent=2, allow_nan=False))
            return 0
        if args.watch and sys.stdout.isatty():
            print("\x1b[H\x1b[2J", end="")
        say(table([HEADER, *map(_as_row, found)]) if found else f"No runs in {store.folder}.")
        if len(found) > 1:
            say(count_states(found))
        if not args.watch or not any(status.busy for status in found):
            return 0
        time.sleep(WATCH_SECONDS)


def _look(store: Store, names: list[str]) -> list[Status]:
    if names:
        return statuses(store.find_all(names, several=True))
    readable = []
    for run in store.runs():
        try:
            readable.append((run.record.created, run))
        except InputError as error:  # one damaged folder must not hide the rest
            warn(f"warning: {error}")
    return statuses([run for _, run in sorted(readable, key=lambda pair: pair[0])])


def _as_json(status: Status) -> dict[str, Any]:
    record, progress = status.run.record, status.progress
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
        "attempts": len(record.attempts),
        "starts": status.starts,
        "sweep": record.sweep,
        "swept": record.swept,
    }


def _as_row(status: Status) -> list[str]:
    record, progress = status.run.record, status.progress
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
        " ".join(map("=".join, record.swept.items())),
        status.detail or "",
    ]
