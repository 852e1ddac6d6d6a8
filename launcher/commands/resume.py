"""`launch resume`: continue existing runs from their stored settings, optionally on other hardware or for longer."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.commands.launch import finish
from launcher.commands.selection import required_runs, split_words
from launcher.config.composition import Composer
from launcher.config.overriding import read_overrides, revise
from launcher.config.schema import TYPED_ENTRIES
from launcher.config.settings import keys_marked
from launcher.runs.follow_moved_run import followed
from launcher.runs.run import Run
from launcher.runs.search_record import searches_in
from launcher.runs.store import Store
from launcher.terminal import say
from rewards import plugins
from rewards.errors import InputError
from rewards.setting_marks import EXTENDABLE, RESUMABLE


def main(args: Namespace) -> int:
    store, names, overrides = split_words(args, overrides_allowed=True)
    runs = required_runs(store, names)
    for search in searches_in(store, names):
        raise InputError(
            f"{search.record.name} is a search, and this would train the trials that it stopped. "
            "Give its launch command again, or resume one run by its id."
        )
    if len({run.folder.parent for run in runs}) > 1:
        raise InputError("These runs are in different folders. Resume them one folder at a time.")
    composer = Composer(args.config_dir)
    _refuse_fixed_keys([override.key_or_group for override in composer.parse(overrides)])
    source = read_overrides(composer, overrides)
    from launcher.execution.dispatch import Dispatcher
    from launcher.planning.packs.choice import with_packs
    from launcher.planning.planner import Planner

    store = Store(runs[0].folder.parent)
    started = []
    ran_here = []
    runs = list(map(followed, runs))
    for wave in _parents_first(runs):
        planner = Planner()
        plans = []
        for run in wave:
            with plugins.using_copies({} if args.new_code else run.frozen_copies):
                plans.append(planner.replan(run, replace(revise(run.config(), *source), runs_dir=str(store.folder))))
        for warning in dict.fromkeys(warning for plan in plans for warning in plan.notes.warnings):
            say(f"Warning: {warning}")
        dispatcher = Dispatcher(store, planner, new_code=args.new_code)
        found, local = dispatcher.start(with_packs(plans))
        started += found
        ran_here += local
        if dispatcher.was_signalled:
            break
    return finish(started, ran_here, wait=args.wait)


def _parents_first(runs: list[Run]) -> Iterator[list[Run]]:
    """Yield the runs in waves, each run after the runs whose models it needs.

    A run can only be planned once those parent runs are under way.
    """
    while runs:
        folders = {run.folder for run in runs}
        waiting = [run for run in runs if folders.intersection(_parents_of(run))]
        yield [run for run in runs if run not in waiting]
        runs = waiting


def _parents_of(run: Run) -> list[Path]:
    """Return the folders of the runs whose saved models this run uses, as its policy or as auxiliary models."""
    return [Path(files.saved).parent for files in (run.record.model, *run.record.helpers.values()) if files.saved]


def _refuse_fixed_keys(keys: list[str]) -> None:
    """Raise InputError for a key that cannot change in an existing run."""
    changeable = [*keys_marked(EXTENDABLE), *keys_marked(RESUMABLE)]
    for key in keys:
        is_a_servers_address = key.startswith(TYPED_ENTRIES) and key.split(".")[3:] == ["env", "url"]
        if not is_a_servers_address and not any(f"{key}.".startswith(f"{allowed}.") for allowed in changeable):
            raise InputError(
                f"{key} cannot change in a run that exists. Launch a new run with it. "
                f"launch resume takes: {', '.join(changeable)}."
            )
