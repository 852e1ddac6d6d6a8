"""Build a folder of data or weights so that other processes see all of it or none of it."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that is renamed to `folder` if the block succeeds. Of racing processes, the first wins."""
    scratch = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        share_weights(scratch)
        try:
            scratch.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def discard(folder: Path) -> None:
    """Delete a folder if it exists. It is renamed first, so that a kill leaves no half checkpoint under its name."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f".old-{folder.name}.partial")), ignore_errors=True)


def share_weights(folder: Path) -> None:
    """Give the safetensors files in a folder the read and write permissions that the umask gave the folder.

    safetensors writes its files for their owner alone.
    """
    mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*.safetensors"):
        with contextlib.suppress(OSError):  # a link to someone else's file, or a file system without permissions
            file.chmod(mode)


def link_or_copy(file: Path, folder: Path) -> None:
    """Hard-link a file into a folder, or copy it there if it cannot be linked."""
    try:
        os.link(file, folder / file.name)
    except OSError:  # another file system, or someone else's file
        shutil.copy(file, folder)


def link_or_copy_folder(source: Path, parent: Path) -> None:
    """Make a folder like `source` in `parent`, with links to its files or copies. Nothing is made if it is absent."""
    if source.is_dir():
        (parent / source.name).mkdir()
        with os.scandir(source) as files:
            for file in files:
                link_or_copy(Path(file), parent / source.name)
