"""Update the absolute paths in the record, the config and the examples of a run that has been moved."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from algorithms.config.job import ModelFiles
from algorithms.data.cache import cached
from algorithms.data.reader import Findings
from algorithms.data.stored import Splits, Writer, held_out_split
from launcher.config.paths import change_paths
from launcher.runs import migrations
from launcher.runs.inputs import DATABASE
from launcher.runs.moved_paths import Move, for_targets
from launcher.runs.run import Run


def followed(run: Run) -> Run:
    """Return a copy of the run whose record and config point to where its files currently are.

    The copy is in memory only. The new paths are written to the run's files when its next attempt starts.
    """
    found = Run(run.folder)
    config = copy.deepcopy(run.config())
    record = copy.deepcopy(run.record)
    here = run.folder.parent
    directory = Path(run.attempt.directory) if run.attempt else None
    # run.json and config.yaml each say where their own paths were valid, so a kill between their writes is harmless.
    move = Move(Path(record.home), here, directory)
    of_config = Move(Path(config.runs_dir), here, directory)
    change_paths(config, of_config, for_targets(of_config))
    for name in (role.removeprefix("algo.") for role in record.helpers if role.startswith("algo.")):
        setattr(config.algo, name, of_config(getattr(config.algo, name)))  # a frozen model of a user's algorithm
    migrations.add_statistics(record, run.shared)
    migrations.name_databases(record, run.shared)
    databases = [path for path, kinds in record.checksums.items() if DATABASE in kinds]
    found.moved_databases = run.moved_databases | {path: new for path in databases if (new := move(path)) != path}
    record.model = _moved(record.model, move)
    record.helpers = {role: _moved(files, move) for role, files in record.helpers.items()}
    record.checksums = {move(path): kinds for path, kinds in record.checksums.items()}
    for attempt in record.attempts[-1:]:
        attempt.directory = move(attempt.directory)
        attempt.user_code = {move(file): frozen for file, frozen in attempt.user_code.items()}
        attempt.waits_for = {move(folder): number for folder, number in attempt.waits_for.items()}
    record.home = str(here)
    found.record = record
    found.moved_config = config
    migrations.add_checksums(found)
    return found


def examples_with_databases_moved(run: Run) -> Splits:
    """Copy a run's examples, with the SQL database path in each db_path column changed to the database's current path.

    `run` must come from `followed`, which finds where a moved run's files are now.
    """
    return with_databases_at(Splits.read(run.shared / run.record.examples), run.moved_databases)


def with_databases_at(splits: Splits, paths: Mapping[str, str]) -> Splits:
    """Copy prepared examples, with each SQL database's path replaced as `paths` says."""
    parts = (name for name, size in splits.statistics.parts.items() for _ in range(size))
    held_out = [(held_out_split(name), examples) for name, examples in splits.evaluated.items()]

    def write(writer: Writer, _: Findings) -> None:
        for split, examples in (*held_out, ("train", splits.train)):
            for example in examples:
                if (path := example.columns.get("db_path", "")) in paths:
                    example.columns["db_path"] = paths[path]
                writer.add(split, example, next(parts) if split == "train" else "")
        writer.finish(splits.corpora)

    return cached(None, write).splits


def _moved(files: ModelFiles, move: Move) -> ModelFiles:
    """A copy of a model's files with `move` applied to each path."""
    return replace(files, **{name: move(value) for name, value in vars(files).items() if isinstance(value, str)})  # type: ignore[arg-type]
