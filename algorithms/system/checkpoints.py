"""Checkpoints that are whole or absent.

A checkpoint is written under a hidden name and renamed when every rank is done. Its manifest holds a checksum of
each file, so damage that comes later is found before anything is loaded.
"""

import contextlib
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from algorithms.system.atomic_folders import discard, share_weights
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from algorithms.system.run_folder import MANIFEST, checkpoints_in, step_of
from algorithms.system.thinning import steps_to_discard
from rewards.atomic_files import read_json, write_json
from rewards.errors import RunError

log = logging.getLogger(__name__)

MAKE_ROOM = "Earlier checkpoints are intact. Make room and launch again."


@dataclass
class Checkpoints:
    """Saves, verifies and prunes the checkpoints in a run's folder. All ranks call its methods together."""

    folder: Path
    ranks: DistributedContext
    control: Control
    keep: int  # how many of the newest checkpoints survive pruning
    zero_stage: int  # the ZeRO stage that writes the optimiser's state; 0 without DeepSpeed
    history: int = 0  # how many older checkpoints survive too

    def save(self, step: int, write: Callable[[Path], None], kept_steps: Iterable[int | None]) -> None:
        """Write the checkpoint of `step` with its manifest, and prune old checkpoints except those of `kept_steps`.

        Every rank calls this, and its `write` adds that rank's files to the folder that it is given.
        """
        with self.publishing(f"checkpoint-{step}") as scratch:
            write(scratch)
            self.ranks.barrier()
            written = {str(file.relative_to(scratch)) for file in scratch.rglob("*") if file.is_file()}
            # Another node's new files may not show here yet. So the ranks share out the main one's listing, and then
            # compare only what is left over: all listings together would grow with the square of their number.
            listed = self.ranks.from_main(sorted(written))
            found = self._checksums(scratch, [name for name in self.ranks.share(listed) if name in written])
            checksums = found | self._leftovers(scratch, sorted(written - found.keys()))
            if None in checksums.values():
                raise RunError(f"Files vanished from {scratch} while it was written. Is something else using it?")
            if self.ranks.is_main:
                learner = {"ranks": self.ranks.size, "zero_stage": self.zero_stage}
                manifest = {"step": step, **learner, "crc32": dict(sorted(checksums.items()))}
                write_json(scratch / MANIFEST, manifest, make_folder=False)
        if self.ranks.is_main:
            steps = [*map(step_of, checkpoints_in(self.folder))]
            for old in steps_to_discard(steps, {*steps[-self.keep :], *kept_steps}, self.history):
                discard(self.folder / f"checkpoint-{old}")

    def _leftovers(self, folder: Path, names: list[str]) -> dict[str, int | None]:
        """Return the checksums of files that only some ranks can see. The lowest rank that sees a file reads it."""
        readers = {name: rank for rank, seen in reversed([*enumerate(self.ranks.gather(names))]) for name in seen}
        return self._checksums(folder, [name for name in names if readers[name] == self.ranks.rank])

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """Yield a hidden folder that is renamed to `name` once all ranks leave the block, or removed on an error."""
        scratch = self.folder / f".{name}.partial"
        try:
            scratch.mkdir(exist_ok=True)
            yield scratch
            self.ranks.barrier()
            if self.ranks.is_main:
                share_weights(scratch)
                discard(self.folder / name)
                scratch.rename(self.folder / name)
        except Exception as error:
            refusal = why_unwritable(self.folder)
            for file in scratch.rglob("*"):  # the failed writer keeps its file open, and with it the space
                with contextlib.suppress(OSError):
                    os.truncate(file, 0)
            shutil.rmtree(scratch, ignore_errors=True)
            if refusal is None:
                raise
            raise RunError(f"Could not write {name}: {refusal}. {MAKE_ROOM}") from error

    def latest(self) -> Path | None:
        """Return the newest intact checkpoint, or None. Damaged ones are set aside, and half-written ones removed."""
        if self.ranks.is_main:
            for leftover in self.folder.glob(".*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
        found = self.ranks.from_main(checkpoints_in(self.folder))
        while found:
            checkpoint = found.pop()
            damage = self._damage(checkpoint)
            if damage is None:
                return checkpoint
            if self.ranks.is_main:
                aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
                discard(aside)
                checkpoint.rename(aside)
                fallback = found[-1].name if found else "the start"
                log.warning(
                    "%s is damaged (%s), and is now %s. Going back to %s.",
                    checkpoint.name,
                    damage,
                    aside.name,
                    fallback,
                )
        return None

    def _damage(self, checkpoint: Path) -> str | None:
        """Return how a checkpoint differs from its manifest, or None if it is intact."""
        manifest = self.ranks.from_main(read_json(checkpoint / MANIFEST))
        if manifest is None:
            return f"{MANIFEST} is missing or unreadable"
        actual = self._checksums(checkpoint, list(manifest["crc32"])[self.ranks.rank :: self.ranks.size])
        changed = [name for name, checksum in manifest["crc32"].items() if actual[name] != checksum]
        return f"{changed[0]} is missing or has changed" if changed else None

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, int | None]:
        """The checksum of each named file, read by one of the ranks and gathered from all."""
        mine = {name: self._checksum(folder / name) for name in names}
        return {name: checksum for part in self.ranks.gather(mine) for name, checksum in part.items()}

    def _checksum(self, file: Path) -> int | None:
        checksum = 0
        try:
            with file.open("rb") as stream:
                os.fsync(stream.fileno())  # the data must be on the disk before the checkpoint is renamed
                while block := stream.read(1 << 24):
                    self.control.heartbeat()
                    checksum = zlib.crc32(block, checksum)
        except FileNotFoundError:
            return None
        return checksum


def why_unwritable(folder: Path) -> str | None:
    """Return why a test file cannot be written to `folder`, or None if it can.

    torch and safetensors report a full disk with obscure errors.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(1 << 20))
            os.fsync(file.fileno())
    except OSError as error:
        return error.strerror
    return None
