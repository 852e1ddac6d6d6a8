"""Plan, launch and load runs from Python, as the `launch` command does.

    from launcher import api

    run = api.launch("model=smol135m", "train.max_steps=10")
    print(run.state, run.history[-1]["reward"])

Overrides are the command's words, one string each. Refused input raises InputError, whose text says what to change.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algorithms.system.run_folder import COMPLETIONS, EVAL_COMPLETIONS, TRAINER_STATE
from launcher.config.schema import RunConfig
from launcher.execution.following import wait_for
from launcher.results.logged_completions import read_rows
from launcher.runs.run import Run
from launcher.runs.status import Status, statuses
from launcher.runs.store import Store
from launcher.terminal import warn
from launcher.workflow.order import Order
from launcher.workflow.planning import Planned, plan_order
from rewards.atomic_files import read_json
from rewards.errors import InputError, RunError
from rewards.user_code import forget_imported_files

__all__ = ["InputError", "LoadedRun", "RunError", "launch", "load", "plan", "sweep"]

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class LoadedRun:
    """A run's folder. Each property reads the files anew, so it follows a run that is still going."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def state(self) -> str:
        """One of queued, running, completed, failed, cancelled and interrupted."""
        return self._status().state

    @property
    def detail(self) -> str | None:
        """Why the run waits, or what has ended it."""
        return self._status().detail

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings, as nested dictionaries."""
        return Run(self.folder).config_values()

    @property
    def history(self) -> list[dict[str, float]]:
        """The metrics of each logged step, which is the `log_history` of trainer_state.json."""
        return list((read_json(self.folder / TRAINER_STATE) or {}).get("log_history", []))

    @property
    def completions(self) -> list[dict[str, Any]]:
        """The logged training completions, each with its step, prompt, text and rewards."""
        return list(read_rows(self.folder / COMPLETIONS))

    @property
    def eval_completions(self) -> list[dict[str, Any]]:
        """The same for the held-out prompts."""
        return list(read_rows(self.folder / EVAL_COMPLETIONS))

    def wait(self) -> "LoadedRun":
        """Wait until the run is neither queued nor running, and return it. Raises RunError unless it has completed."""
        [status] = wait_for([Run(self.folder)])
        if status.state != "completed":
            raise RunError(f"Run {self.id} {status.state}: {status.detail or f'see launch logs {self.id}'}")
        return self

    def _status(self) -> Status:
        return statuses([Run(self.folder)])[0]


def plan(
    *overrides: str, origin: Name | None = None, checkpoint: int | str | None = None, config_dir: Name | None = None
) -> dict[str, Any]:
    """Check a run without starting it, and return what `launch plan --json` says of it.

    `origin` is a run or a bundle to take the settings from, and with a `checkpoint` the new run branches from that run.
    """
    from launcher.planning.explanation import all_as_json

    plans = _planned(overrides, origin, checkpoint, config_dir, multirun=False).plans
    found: dict[str, Any] = json.loads(json.dumps(all_as_json(plans)[0]))
    return found


def launch(
    *overrides: str,
    origin: Name | None = None,
    checkpoint: int | str | None = None,
    config_dir: Name | None = None,
    fresh: bool = False,
) -> LoadedRun:
    """Train a run on this machine or submit it, unless it is finished or under way, and return it.

    A local run has ended by then, and raises RunError unless it completed. For a SLURM job, call the result's `wait`.
    The options are those of `plan`, and `fresh` starts a new run even if this one exists.
    """
    [run] = _started(_planned(overrides, origin, checkpoint, config_dir, multirun=False), fresh)
    return run if run.state in ("queued", "running") else run.wait()


def sweep(
    *overrides: str,
    origin: Name | None = None,
    checkpoint: int | str | None = None,
    config_dir: Name | None = None,
    fresh: bool = False,
) -> list[LoadedRun]:
    """Launch a run for each combination of the overrides' values, as `launch -m` does. Look at each one's `state`."""
    planned = _planned(overrides, origin, checkpoint, config_dir, multirun=True)
    if planned.search:
        raise InputError("A search is started with the command: launch -m search.trials=N ...")
    return _started(planned, fresh)


def load(run: Name, runs_dir: Name = RunConfig.runs_dir) -> LoadedRun:
    """Find a run by its id, its name or its folder."""
    found = Store(os.fspath(runs_dir)).find(os.fspath(run))
    if len(found) > 1:
        raise InputError(
            f"{os.fspath(run)} is a sweep. Load one of its runs: {', '.join(one.id for one in found[:10])}."
        )
    return LoadedRun(found[0].folder)


def _planned(
    overrides: tuple[str, ...],
    origin: Name | None,
    checkpoint: int | str | None,
    config_dir: Name | None,
    multirun: bool,
) -> Planned:
    if odd := [word for word in overrides if not isinstance(word, str)]:
        raise InputError(f'Give each override as a string of its own, as "seed=1", and not {odd[0]!r:.60}.')
    if checkpoint is not None and origin is None:
        raise InputError("checkpoint= needs the run to branch from, as origin=.")
    order = Order(
        overrides=list(overrides),
        multirun=multirun,
        config_dir=None if config_dir is None else os.fspath(config_dir),
        origin=None if origin is None else os.fspath(origin),
        checkpoint=None if checkpoint is None else str(checkpoint),
    )
    forget_imported_files()  # they may have been edited since the last call
    with _outside_any_event_loop():
        return plan_order(order)


def _started(planned: Planned, fresh: bool) -> list[LoadedRun]:
    from launcher.workflow.starting import start

    for warning in dict.fromkeys(warning for one in planned.plans for warning in one.notes.warnings):
        warn(f"warning: {warning}")
    runs, _ = start(planned, fresh=fresh)
    return [LoadedRun(run.folder) for run in runs]


@contextlib.contextmanager
def _outside_any_event_loop() -> Iterator[None]:
    """Hide a notebook's running event loop, since the plan runs its own to try environments and async rewards."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)
