"""A bundle's file: a gzipped tar of a runs_dir with one run, whose paths all start from a made-up folder."""

import gzip
import shutil
import tarfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from algorithms.system.atomic_folders import appearing_whole
from rewards.atomic_files import replacing
from rewards.errors import InputError, describe

HOME = Path("/bundle")  # the runs_dir that the packed run names. Unpacked, it is followed like any run that was moved
MANIFEST = "bundle.json"
MAX_FILES = 1_000_000


@dataclass
class Manifest:
    """The content of bundle.json."""

    run: str  # the id of the packed run
    left_out: list[str] = field(default_factory=list)  # the settings that named files which the bundle lacks


def is_a_bundle(file: Path) -> bool:
    """Whether a file begins as a bundle does."""
    try:
        with tarfile.open(file, "r:gz") as archive:
            first = archive.next()
            return first is not None and first.name == MANIFEST
    except (tarfile.TarError, EOFError, zlib.error):
        return False


def write_archive(folder: Path, file: Path) -> None:
    """Pack a folder's files, and those that its links lead to, without their owners' names."""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    with (
        replacing(file) as scratch,
        scratch.open("wb") as raw,
        tarfile.open("", "w:gz", raw, compresslevel=1) as archive,
    ):
        for name in sorted(names, key=lambda name: name != MANIFEST):
            member = tarfile.TarInfo(name)
            status = (folder / name).stat()
            member.size = status.st_size
            member.mode = 0o755 if status.st_mode & 0o100 else 0o644
            with (folder / name).open("rb") as content:
                archive.addfile(member, content)


def unpack(file: Path, folder: Path) -> None:
    """Unpack a bundle into `folder`, whole or not at all. It may hold only plain files inside that folder."""
    try:
        with tarfile.open(file, "r:gz") as archive, appearing_whole(folder) as scratch:
            room = shutil.disk_usage(scratch).free
            for count, member in enumerate(archive):
                path = PurePosixPath(member.name)
                if not member.isfile() or path.is_absolute() or ".." in path.parts:
                    raise InputError(f"{file} is refused: its {member.name!r:.100} is a link, or lies outside it.")
                room -= member.size
                if room < 0 or count >= MAX_FILES:
                    raise InputError(
                        f"{file} has over {MAX_FILES:,} files, or more bytes than {folder.parent} has free."
                    )
                (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                with archive.extractfile(member) as content, (scratch / path).open("wb") as copy:  # type: ignore[union-attr]
                    shutil.copyfileobj(content, copy)
                if member.mode & 0o100:
                    (scratch / path).chmod((scratch / path).stat().st_mode | 0o100)
            while archive.fileobj.read(1 << 20):  # gzip checks its checksum at the end
                pass
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file} is damaged or cut short ({describe(error):.100}). Copy it again.") from error
