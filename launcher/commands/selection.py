"""Read the arguments that commands have in common: run names, `runs_dir=` and the output file."""

from argparse import Namespace
from pathlib import Path

from algorithms.system.run_folder import TRAINER_STATE
from launcher.config.schema import RunConfig
from launcher.runs.run import RECORD, Run
from launcher.runs.store import Store
from rewards.errors import InputError


def split_words(args: Namespace, *, overrides_allowed: bool = False) -> tuple[Store, list[str], list[str]]:
    """Split a command's words into the store that `runs_dir=` selects, the run names and the other overrides.

    Without `overrides_allowed`, any other `key=value` or `~key` word counts as a name.
    """
    runs_dir = RunConfig.runs_dir
    names = []
    overrides = []
    for word in args.words:
        key, equals, value = word.partition("=")
        if key == "runs_dir":
            runs_dir = value.strip("'\"")
        elif (equals or key.startswith("~")) and overrides_allowed and "/" not in key:
            overrides.append(word)
        else:
            names.append(word)
    return Store(runs_dir), names, overrides


def required_runs(store: Store, names: list[str]) -> list[Run]:
    """Return the runs that the names match. Raises InputError if no name is given."""
    if not names:
        raise InputError("Name a run or a sweep: its id, the start of it, its name or its folder. See launch status.")
    return store.find_all(names)


def one_run(store: Store, names: list[str]) -> Run:
    """Return the single run that the names match, or raise InputError."""
    runs = required_runs(store, names)
    if len(runs) > 1:
        raise InputError(f"This command takes one run, and these are {len(runs)}. Name one: see launch status.")
    return runs[0]


def output_file(given: str, suffixes: tuple[str, ...]) -> Path:
    """Check the value of `-o`, and return the path of the file to write or replace.

    The name must end in one of `suffixes`, so that a slip such as a swapped argument does not overwrite another file. A
    run's own files are refused too.
    """
    file = Path(given).expanduser()
    if file.suffix not in suffixes or file.is_dir():
        raise InputError(f"-o {given} must be a file whose name ends in {' or '.join(suffixes)}.")
    if file.name == TRAINER_STATE or (file.with_name(RECORD).exists() and file.suffix == ".json" and file.exists()):
        raise InputError(f"-o {given} would replace a run's own file. Choose another name.")
    return file
