"""A pack's folder: how its allocation is divided, and the queue of the runs that it has yet to finish.

Each of those runs has a ticket, an empty file in queue/. The pack ends by removing that folder, which fails unless it
is empty, and after which no ticket can be added. So a search can hand a running pack further trials without a lock.
"""

import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from launcher.config.schema import from_plain, to_plain
from launcher.runs.run import Attempt, Run
from rewards.atomic_files import read_json, write_json

PACKS = "packs"


@dataclass(frozen=True)
class PackRecord:
    """The content of pack.json."""

    executor: str
    slots: int  # how many runs go at once
    gpus: int  # of each run
    runs_per_gpu: int
    threads: int  # of each rank
    on_gpu: bool
    code: str  # the snapshot that its process runs from
    search: str | None = None  # the search that may add further runs


class Ticket(NamedTuple):
    """A run's place in a pack's queue."""

    file: Path
    run_folder: Path
    attempt: int


@dataclass(frozen=True)
class PackFolder:
    """The files by which launch commands and a pack's own process tell each other what is left to run."""

    folder: Path  # runs_dir/.shared/packs/NAME

    @classmethod
    def create(cls, shared: Path, record: PackRecord) -> "PackFolder":
        pack = cls(shared / PACKS / uuid.uuid4().hex[:12])
        pack.queue.mkdir(parents=True)
        write_json(pack.folder / "pack.json", asdict(record))
        return pack

    @classmethod
    def of(cls, run: Run) -> "PackFolder | None":
        """The pack of the run's latest attempt, if that was in one."""
        return cls((run.shared / run.attempt.ticket).parents[1]) if run.attempt and run.attempt.ticket else None

    @property
    def queue(self) -> Path:
        return self.folder / "queue"

    @property
    def log(self) -> Path:
        """The output of a local pack's own process."""
        return self.folder / "pack.log"

    def record(self) -> PackRecord:
        return PackRecord(**read_json(self.folder / "pack.json"))

    def note_job(self, attempt: Attempt) -> None:
        """Keep the attempt of one of the pack's runs, which says by which job or lock the pack is known to be alive."""
        write_json(self.folder / "job.json", to_plain(attempt))

    def job(self) -> Attempt | None:
        """What `note_job` has kept, or None if the pack was never started."""
        values = read_json(self.folder / "job.json")
        return from_plain(Attempt, values) if values else None

    def add(self, run: Run, attempt: Attempt) -> bool:
        """Queue a run's attempt, which the caller must then record. Returns False if the pack has ended."""
        file = self.queue / f"{time.time_ns()}.{run.id}.{attempt.number}"
        try:
            file.touch()
        except FileNotFoundError:
            return False
        attempt.ticket = str(file.relative_to(run.shared))
        return True

    def tickets(self) -> list[Ticket]:
        """The runs that are running or waiting, in the order in which they were added."""
        try:
            names = sorted(file.name for file in self.queue.iterdir() if not file.name.startswith("."))
        except FileNotFoundError:
            return []
        parts = (name.split(".") for name in names)
        runs_dir = self.folder.parents[2]
        return [Ticket(self.queue / ".".join(one), runs_dir / one[1], int(one[2])) for one in parts]

    def close(self) -> bool:
        """End the pack if no run is left in it, and return whether it has ended."""
        try:
            self.queue.rmdir()
        except OSError:
            return not self.queue.exists()
        return True
