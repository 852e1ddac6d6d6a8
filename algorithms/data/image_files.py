"""Record the image files that a dataset's rows name, so that prepared data is not reused once one has changed."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from algorithms.data.row_images import RowImages
from algorithms.images.store import ImageStore

LISTING = "image-files.jsonl"  # in the cache's folder of a prepared dataset


@contextlib.contextmanager
def reading_images(folder: Path) -> Iterator[RowImages]:
    """Yield the `RowImages` for preparing a dataset into `folder`. It keeps every row's images until the block ends."""
    staging = folder / "all-images"
    with (folder / LISTING).open("w") as listing:
        yield RowImages(ImageStore(staging), lambda file: print(json.dumps([str(file), _stamp(file)]), file=listing))
    shutil.rmtree(staging, ignore_errors=True)


def have_changed(folder: Path) -> bool:
    """Whether an image file has been changed or removed since the dataset in `folder` was prepared."""
    with contextlib.suppress(FileNotFoundError), (folder / LISTING).open("rb") as listing:
        return any(_stamp(Path(file)) != stamp for file, stamp in map(json.loads, listing))
    return False


def _stamp(file: Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        status = file.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None
