"""The runs_dir folder: create and list runs, find them by id or name, and record the members of sweeps."""

import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from algorithms.data.stored import STATISTICS, Splits
from algorithms.images.store import IMAGES
from algorithms.system.atomic_folders import appearing_whole, link_or_copy, link_or_copy_folder
from launcher.config.schema import RunConfig
from launcher.runs import SHARED, locks, migrations
from launcher.runs.privacy import withhold
from launcher.runs.run import RECORD, Record, Run
from rewards.atomic_files import read_json, write_json
from rewards.disk_cache import digest
from rewards.errors import InputError, suggest


class Store:
    """A runs_dir: one folder for each run, and a shared folder for the files that several runs use."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.shared = self.folder / SHARED

    def lock(self) -> AbstractContextManager[int]:
        """Lock the store while deciding what to start, so that two simultaneous launches start only one job."""
        return locks.holding(self.shared / "lock")

    def runs(self) -> list[Run]:
        folders = sorted(self.folder.iterdir()) if self.folder.is_dir() else []
        return [Run(path) for path in folders if not path.name.startswith(".") and (path / RECORD).exists()]

    def generations(self) -> dict[str, int]:
        """Map each run id in the store, without its suffix, to its highest generation.

        Generation 1 is the plain ID, and --fresh repeats that run as ID-2, ID-3 and so on.
        """
        highest: dict[str, int] = {}
        for folder in self.folder.iterdir() if self.folder.is_dir() else ():
            base_id, generation = split_generation(folder.name)
            highest[base_id] = max(highest.get(base_id, 0), generation)
        return highest

    def create(
        self, record: Record, config: RunConfig, withheld: int = 0, fill: Callable[[Path], None] = lambda _: None
    ) -> Run:
        """Create a run's folder atomically, with its record and config, and without the permission bits `withheld`.

        `fill` adds further files to the folder before it appears.
        """
        scratch = Run(self.folder / f".{record.id}.partial")
        shutil.rmtree(scratch.folder, ignore_errors=True)
        scratch.logs.mkdir(parents=True)
        scratch.record = record
        scratch.save_config(config)
        scratch.save_record()
        fill(scratch.folder)
        withhold(withheld, scratch.folder, *scratch.folder.iterdir())
        run = Run(scratch.folder.rename(self.folder / record.id))
        run.record = record
        return run

    def keep_examples(self, splits: Splits, withheld: int = 0) -> str:
        """Link or copy a prepared dataset, with its statistics and images, into the runs' shared folder if it is new.

        Returns the examples' file, relative to that folder. `withheld` are permission bits to remove from the copy.
        Call while holding `Store.lock`.
        """
        file = splits.file
        name = f"data/{splits.statistics.digest}"
        if not (self.shared / name / file.name).exists():
            shutil.rmtree(self.shared / name, ignore_errors=True)
            with appearing_whole(self.shared / name) as scratch:
                link_or_copy(file, scratch)
                link_or_copy(file.with_name(STATISTICS), scratch)
                link_or_copy_folder(file.with_name(IMAGES), scratch)
                withhold(withheld, scratch)
        withhold(withheld, self.shared / name, self.shared / name / file.name)
        return f"{name}/{file.name}"

    def add_to_sweep(self, name: str, ids: list[str]) -> None:
        """Add these run ids to the sweep with this name, and create the sweep if it is new."""
        write_json(self._sweep_file(name), {"name": name, "runs": list(dict.fromkeys(self._sweep(name) + ids))})

    def _sweep(self, name: str) -> list[str]:
        return list((read_json(self._sweep_file(name)) or {}).get("runs", []))

    def _sweep_file(self, name: str) -> Path:
        return self.shared / "sweeps" / f"{digest(name)[:16]}.json"  # a name may hold anything, such as a slash

    def find(self, word: str, *, several: bool = False) -> list[Run]:
        """Return the runs of the sweep named `word`, or the run with this folder, id, name or id prefix.

        Raises InputError if nothing matches, or if a name or prefix matches more than one run and `several` is False.
        """
        for folder in (self.folder / word, Path(word).expanduser()):
            if word and (folder / RECORD).is_file():
                return [Run(folder.resolve())]
        members = [Run(self.folder / id) for id in self._sweep(word) if (self.folder / id / RECORD).exists()]
        # A search that has only just started is a sweep without runs.
        if members or (several and self._sweep_file(word).exists() and not self._sweep(word)):
            return members
        found = self.matching(word)
        if len(found) > 1 and not several:
            raise InputError(f"{word} could be any of {', '.join(run.id for run in found[:10])}. Give the id.")
        if not found:
            runs = self.runs()
            hint = suggest(word, self.known_words()) if 0 < len(runs) < 6 else "See launch status."
            if not runs:
                hint = "Set runs_dir=DIR, or name the run by its folder."
            raise InputError(f"There is no run or sweep {word} in {self.folder}. {hint}")
        return found

    def matching(self, word: str) -> list[Run]:
        """The runs with this name or, if there are none, the runs whose id starts with `word`."""
        names = self._names()
        ids = [id for id in names if word in names[id]]
        if len({split_generation(id)[0] for id in ids}) == 1:  # one run and its --fresh successors: the last counts
            ids = [max(ids, key=split_generation)]
        ids = ids or [id for id in names if word and id.startswith(word)]
        return [Run(self.folder / id) for id in ids]

    def known_words(self) -> list[str]:
        """The run ids, run names and sweep names that `find` accepts."""
        names = self._names()
        return [
            *names,
            *(str(name) for name, *_ in names.values()),
            *(read_json(file)["name"] for file in (self.shared / "sweeps").glob("*.json")),
        ]

    def _names(self) -> dict[str, list[str | None]]:
        """For each run id, the run's name, then its name in a sweep's file of configs or None, then earlier names."""
        records = {run.id: read_json(run.folder / RECORD) or {} for run in self.runs()}
        return {
            id: [found.get("name", id), found.get("point"), *migrations.names(found)] for id, found in records.items()
        }

    def find_all(self, words: list[str], *, several: bool = False) -> list[Run]:
        """Return the runs that these words name, without duplicates.

        A word is a sweep's name, or a run's folder, id, name or id prefix. Raises InputError if a word matches nothing,
        or if a name or prefix matches more than one run and `several` is False.
        """
        return list({run.folder: run for word in words for run in self.find(word, several=several)}.values())


def with_generation(base_id: str, generation: int) -> str:
    """The id of a run that --fresh may have repeated: `base_id` for generation 1, and then ID-2, ID-3 and so on."""
    return base_id if generation == 1 else f"{base_id}-{generation}"


def split_generation(id: str) -> tuple[str, int]:
    """Split a run id such as ID-2, which --fresh gives a repeated run, into (ID, 2). Without a suffix, (ID, 1)."""
    found = re.fullmatch(r"([0-9a-f]+)-(\d+)", id)
    return (found[1], int(found[2])) if found else (id, 1)
