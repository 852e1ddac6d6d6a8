"""Prepared datasets are kept in the user's cache, so that only the first plan pays for reading and tokenising."""

import atexit
import contextlib
import errno
import functools
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from algorithms.data.image_files import have_changed
from algorithms.data.reader import Findings
from algorithms.data.stored import EXAMPLES, Splits, Writer
from algorithms.system.atomic_folders import appearing_whole
from rewards.atomic_files import read_json, write_json
from rewards.disk_cache import cache_dir, private_cache
from rewards.errors import InputError

KEPT_DAYS = 30  # days for which prepared data is kept after its last use. A run has a copy of its own.
_ABOUT = "about.json"


@dataclass
class Prepared:
    """A prepared dataset: its stored splits, the rows that were dropped or flagged, and measures of its content."""

    splits: Splits
    findings: Findings
    fingerprint: str = ""  # the `ContentDigest` of the examples
    longest_target: int = 0  # the most tokens of a gold or a rejected completion, if the run reads those


def cached(key: str | None, write: Callable[[Writer, Findings], None]) -> Prepared:
    """Return the prepared data that is cached under `key`, first calling `write` to create it if it is absent.

    `write` fills in the examples and the findings. Without a key, the data goes to a temporary folder that lasts as
    long as this process.
    """
    folder = _home() / key if key else Path(tempfile.mkdtemp(dir=_scratch()), "data")
    if have_changed(folder):
        _remove(folder)
    if not (folder / EXAMPLES).exists():
        _forget_unused()
        with _naming_the_cache(folder), appearing_whole(folder) as scratch:
            findings = Findings()
            writer = Writer(scratch)
            with writer.file:
                write(writer, findings)
            measures = {"fingerprint": str(writer.meaning), "longest_target": writer.longest_target}
            write_json(scratch / _ABOUT, {"measures": measures, "findings": vars(findings)})
    with contextlib.suppress(OSError):
        folder.touch()
    about = read_json(folder / _ABOUT)
    findings = Findings()
    for name, rows_by_reason in about["findings"].items():
        getattr(findings, name).update(rows_by_reason)
    return Prepared(Splits.read(folder / EXAMPLES), findings, **about["measures"])


@contextlib.contextmanager
def _naming_the_cache(folder: Path) -> Iterator[None]:
    """Turn a full disk or an exceeded quota into an `InputError` that names the folder and how to move it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        variable = "RL_LAUNCH_CACHE" if folder.is_relative_to(cache_dir()) else "TMPDIR"
        raise InputError(
            f"The prepared data does not fit into {folder.parent}: {error.strerror}. Make room there, or export "
            f"{variable}=FOLDER."
        ) from error


def _home() -> Path:
    """The folder of prepared datasets: in the user's cache, or a temporary one if that cannot be written to."""
    home = private_cache("data")
    return home if os.access(home, os.W_OK) else _scratch()


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="rl-launch-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _forget_unused() -> None:
    """Delete the prepared datasets that have not been used for `KEPT_DAYS` days."""
    with contextlib.suppress(OSError):
        for folder in _home().iterdir():
            if time.time() - folder.stat().st_mtime > KEPT_DAYS * 86_400:
                _remove(folder)


def _remove(folder: Path) -> None:
    """Delete a prepared dataset, so that no other process sees a part of it."""
    with contextlib.suppress(FileNotFoundError):  # another process was quicker
        shutil.rmtree(folder.rename(folder.with_name(f".old{uuid.uuid4().hex}")))
