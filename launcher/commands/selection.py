"""The arguments of commands that act on runs."""

from argparse import Namespace

from launcher.config.schema import RunConfig
from launcher.runs.run import Run
from launcher.runs.store import Store
from rewards.support.errors import InputError


def split_words(args: Namespace, *, overrides_allowed: bool = False) -> tuple[Store, list[str], list[str]]:
    """The store, the words that name runs, and the overrides other than runs_dir."""
    runs_dir, names, overrides = RunConfig.runs_dir, [], []
    for word in args.words:
        key, equals, value = word.partition("=")
        if key == "runs_dir":
            runs_dir = value.strip("'\"")
        elif equals and overrides_allowed and "/" not in key:
            overrides.append(word)
        else:
            names.append(word)
    return Store(runs_dir), names, overrides


def required_runs(store: Store, names: list[str]) -> list[Run]:
    if not names:
        raise InputError("Name a run or a sweep: its id, the start of it, its name or its folder. See launch status.")
    return store.find_all(names)


def one_run(store: Store, names: list[str]) -> Run:
    runs = required_runs(store, names)
    if len(runs) > 1:
        raise InputError(f"This command takes one run, and these are {len(runs)}. Name one: see launch status.")
    return runs[0]
