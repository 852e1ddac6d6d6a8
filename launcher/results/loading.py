"""Load the results that a user names: rl-launch runs with their settings, or any trainer's trainer_state.json."""

import functools
import multiprocessing
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from algorithms.system.rollbacks import Rollback, rollbacks_of
from algorithms.system.run_folder import TRAINER_STATE, checkpoints_in
from launcher.config.schema import RunConfig
from launcher.results.finding import Finding
from launcher.results.history import History, read_history
from launcher.results.run_findings import findings_of_a_log, findings_of_a_run
from launcher.runs.run import RECORD, Run
from launcher.runs.status import Status, statuses
from launcher.runs.store import Store
from launcher.terminal import paragraph, warn
from rewards.errors import InputError

MAX_DEPTH = 3
BYTES_PER_PROCESS = 100 * 2**20  # for less input than this, starting a process costs more than it saves
MAX_PROCESSES = 4  # a login node is shared


@dataclass(eq=False)
class RunResult:
    """One run's metric history, with the run's status and config if rl-launch started it."""

    name: str
    file: Path  # the trainer_state.json
    history: History
    status: Status | None = None  # None for another trainer's run
    config: RunConfig | None = None  # None for another trainer's run

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """The diagnosis of the run."""
        if self.status and self.config:
            return findings_of_a_run(self.history, self.status.run, self.config)
        return findings_of_a_log(self.history)

    @functools.cached_property
    def rollbacks(self) -> list[Rollback]:
        return rollbacks_of(self.status.run.folder) if self.status else []

    def history_to_draw(self, others: Collection["RunResult"]) -> History:
        """The run's metrics for a plot. If it is a branch of one of the `others`, they begin on that run's line."""
        if not (self.status and (branch := self.status.run.record.branch).step):
            return self.history
        has_its_parent = any(other.file.parent == self.file.parent.with_name(branch.parent) for other in others)
        return self.history.onwards_from(branch.step) if has_its_parent else self.history

    @property
    def held_out_data(self) -> tuple[object, ...]:
        """The settings that select the run's held-out rows, for comparing runs. Empty for another trainer's run."""
        if not self.config:
            return ()
        data = self.config.dataset
        sets = sorted(self.config.eval.sets.items())
        own = data._target_, data.path, data.subset, data.eval_path, data.eval_split
        drawn = () if data.eval_path or data.eval_split else (data.split, data.limit, data.eval_size, data.split_seed)
        return own, drawn, *((name, one.path, one.subset, one.split) for name, one in sets)

    @property
    def explanation(self) -> str:
        """The run's name and findings as terminal text, with `!` before a problem and `+` before good news."""
        title = self.name + (f" ({self.status.run.id})" if self.status else "")
        return "\n".join([title, *(paragraph(str(one), "  ! " if one.advice else "  + ") for one in self.findings)])


def load_results(store: Store, words: Sequence[str], also: Sequence[Path] = ()) -> list[RunResult]:
    """Load the results of the runs, sweeps, folders or files that `words` name, and of the files in `also`.

    Without words, all runs in the store are loaded. An unreadable file is an error if a word names that file alone.
    Otherwise, as in a folder of runs, the file is skipped with a warning.
    """
    found = {word: _find(store, word) for word in words} or {"": files_named(store, ())}
    named = {files[0] for word, files in found.items() if word and len(files) == 1}
    files = list(dict.fromkeys(file for files in (*found.values(), also) for file in files))
    results = []
    for file, name, history in zip(files, _names(files), _read_all(files), strict=True):
        try:
            if isinstance(history, InputError):
                raise history
            results.append(RunResult(name, file, history))
            if file.name == TRAINER_STATE and Run(file.parent).config_file.exists() and (file.parent / RECORD).exists():
                results[-1].config = Run(file.parent).config()
        except InputError as error:
            if file in named:
                raise
            warn(f"warning: {error}")
    if not results:
        raise InputError(f"There are no runs in {' '.join(words) or store.folder}. Name some, or set runs_dir=DIR.")
    ours = [result for result in results if result.config]
    for result, status in zip(ours, statuses([Run(result.file.parent) for result in ours]), strict=True):
        result.status = status
        result.name = status.run.record.name
    return results


def files_named(store: Store, words: Sequence[str]) -> list[Path]:
    """Return the trainer_state.json files of the runs, sweeps, folders or files that command-line `words` name.

    Without words, returns those of all runs in the store.
    """
    if words:
        return [file for word in words for file in _find(store, word)]
    return [run.folder / TRAINER_STATE for run in store.runs()]


def result_of(status: Status) -> RunResult:
    file = status.run.folder / TRAINER_STATE
    return RunResult(status.run.record.name, file, read_history(file), status, status.run.config())


def _find(store: Store, word: str) -> list[Path]:
    """Return the trainer state files that one word names, trying it as a file, a folder, and then a run or sweep."""
    path = Path(word).expanduser()
    if path.is_file():
        return [path.resolve().with_name(TRAINER_STATE) if path.name == RECORD else path.resolve()]
    if word and path.is_dir() and (files := list(_states_in(path.resolve(), MAX_DEPTH))):
        return files
    try:
        return [run.folder / TRAINER_STATE for run in store.find(word, several=True)]
    except InputError as error:
        if path.is_dir():
            raise InputError(f"{word} holds no {TRAINER_STATE}, down to {MAX_DEPTH} levels. Name the file.") from error
        if "/" in word or path.suffix in (".json", ".txt"):
            raise InputError(f"{word} does not exist. Check the path.") from error
        raise


def _states_in(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the trainer state file of each run in a folder, searching `depth` levels of subfolders."""
    if (folder / RECORD).is_file() or (folder / TRAINER_STATE).is_file():
        yield folder / TRAINER_STATE
    elif saved := [path for path in checkpoints_in(folder) if (path / TRAINER_STATE).is_file()]:
        yield saved[-1] / TRAINER_STATE  # transformers writes this file only into checkpoints
    elif depth:
        for child in sorted(folder.iterdir()):
            if not child.name.startswith(".") and os.access(child, os.R_OK | os.X_OK) and child.is_dir():
                yield from _states_in(child, depth - 1)
            elif depth == MAX_DEPTH and "trainer_state" in child.name and child.suffix in (".json", ".txt"):
                yield child


def _names(files: list[Path]) -> list[str]:
    """Return a display name for each file: the shortest end of its path that tells it from the other files."""
    paths = [file.parent if file.name == TRAINER_STATE else file for file in files]
    lengths = [2 if path.name.startswith("checkpoint-") else 1 for path in paths]
    while True:
        names = ["/".join(path.parts[-length:]) for path, length in zip(paths, lengths, strict=True)]
        counts = Counter(names)
        if len(counts) == len(names):
            return names
        lengths = [length + 1 if counts[name] > 1 else length for length, name in zip(lengths, names, strict=True)]


def _read_all(files: list[Path]) -> list[History | InputError]:
    """Return each file's history, or the error from reading it. Large inputs are read by several processes."""
    size = sum(file.stat().st_size for file in files if file.exists())
    processes = min(size // BYTES_PER_PROCESS, len(files), os.cpu_count() or 1, MAX_PROCESSES)
    if processes < 2:
        return list(map(_read, files))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(_read, files))


def _read(file: Path) -> History | InputError:
    try:
        return read_history(file) if file.exists() else History()  # a run that has yet to start
    except InputError as error:
        return error
    except OSError as error:
        return InputError(f"Cannot read {file}: {error.strerror}.")
