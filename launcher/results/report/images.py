"""Small copies of a run's images, which the report shows beside the completions."""

import base64
import contextlib
import io
from collections.abc import Iterable

from algorithms.images.marks import marks_in
from algorithms.images.store import IMAGES, ImageStore
from launcher.runs.run import Run
from rewards.errors import RunError

LONGEST_SIDE = 320  # pixels
MOST_IMAGES = 8  # of one prompt, or of one message


def store_of(run: Run) -> ImageStore:
    """The store of a run's images: those that its environment has returned, and those of its dataset."""
    return ImageStore(run.folder / IMAGES, ((run.shared / run.record.examples).with_name(IMAGES),))


def thumbnails(texts: Iterable[str], store: ImageStore) -> dict[str, str]:
    """A small JPEG, as a data URL, for the mark of each image in these texts. One whose file is gone is left out."""
    found = {}
    for mark in dict.fromkeys(mark for text in texts for mark in marks_in(text)[:MOST_IMAGES]):
        with contextlib.suppress(RunError, OSError):
            image = store.open(mark.digest)
            image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            file = io.BytesIO()
            image.save(file, "JPEG", quality=70)
            found[str(mark)] = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return found
