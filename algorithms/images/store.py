"""Keep each image once, under the digest of the file that it came in. It stays that file, unless it must be turned."""

import atexit
import base64
import functools
import hashlib
import io
import shutil
import stat
import tempfile
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from algorithms.images.marks import DIGEST_LENGTH, Mark
from rewards.atomic_files import replacing
from rewards.errors import InputError, RunError, describe

IMAGES = "images"  # the name of a store's folder, beside a file of prepared examples and in a run's folder
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 200_000_000
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_ORIENTATION = 0x0112


class BadImage(InputError):
    """An image cannot be used. The message completes "the image ...", and ends with the fix."""


@dataclass(frozen=True)
class ImageStore:
    """A folder of image files that are named by their digests, with any further folders that are only read."""

    folder: Path
    read_only: tuple[Path, ...] = ()
    mode: int = 0o777  # of the folder, which is made for the first image

    def add(self, image: bytes | Image.Image) -> Mark:
        """Store an image file's bytes, or a PIL image as a PNG file, and return its mark. Raises BadImage."""
        data = image if isinstance(image, bytes) else as_png(image)
        digest = hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]
        is_new = not self.path_of(digest)
        try:
            opened = _opened(data)
            _refuse_too_many_pixels(opened)
            if is_new or opened.format == "TIFF":  # PIL turns a TIFF upright as it decodes it
                opened.load()
            orientation = opened.getexif().get(_ORIENTATION, 1)
        except BadImage:
            raise
        except Image.DecompressionBombError:
            raise BadImage(f"has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except Image.UnidentifiedImageError:
            raise BadImage(f"is no {', '.join(FORMATS)} file. Save it as one of those.") from None
        except Exception as error:
            raise BadImage(f"is broken ({describe(error):.100}). Replace it.") from error
        if is_new:
            self.folder.mkdir(self.mode, exist_ok=True)
            with replacing(self.folder / digest, make_folder=False) as scratch:
                scratch.write_bytes(data if orientation == 1 else as_png(opened))
        width, height = opened.size
        return Mark(height, width, digest) if orientation in _SIDEWAYS else Mark(width, height, digest)

    def path_of(self, digest: str) -> Path | None:
        """The file of the image with this digest, or None if the store lacks it."""
        return next((folder / digest for folder in (self.folder, *self.read_only) if (folder / digest).exists()), None)

    def open_lazily(self, digest: str) -> Image.Image:
        """An image, upright and in the colour mode of its file. Its pixels are decoded only if they are read."""
        file = self.path_of(digest)
        if file is None:
            raise RunError(f"The image {digest} is not among the run's stored images. Give its launch command again.")
        return _opened(file.read_bytes())

    def open_for_copying(self, digest: str) -> Image.Image:
        """A lazily opened image whose deep copies are lazy too. PIL would decode it for every completion."""
        image = self.open_lazily(digest)
        vars(image)["__deepcopy__"] = lambda _: self.open_lazily(digest)
        return image

    def open(self, digest: str) -> Image.Image:
        """Decode an image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
        image = self.open_lazily(digest)
        if image.mode.startswith("I;16"):  # PIL would clip its 16 bits to white
            image = image.convert("I").point(lambda value: value / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@functools.cache
def temporary_store() -> ImageStore:
    """A store that lasts as long as this process, for the images of a trial episode or a chat."""
    folder = Path(tempfile.gettempdir(), f"rl-launch-images-{uuid.uuid4().hex}")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return ImageStore(folder, mode=0o700)


def read_image_file(file: Path) -> bytes:
    """The bytes of a user's image file. Raises BadImage if it cannot be read or is too large."""
    try:
        if not stat.S_ISREG((status := file.stat()).st_mode):
            raise BadImage("is not a file. Give the path of one.")
        if status.st_size > MAX_FILE_BYTES:
            raise BadImage(f"has over {MAX_FILE_BYTES:,} bytes. Scale it down.")
        return file.read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}. Check its path and its permissions.") from None


def as_png(image: Image.Image) -> bytes:
    """The bytes of a PIL image as a PNG file. Raises BadImage if it is empty or too large."""
    _refuse_too_many_pixels(image)
    if not image.width * image.height:
        raise BadImage("has no pixels. Give it a size.")
    upright = ImageOps.exif_transpose(image)
    file = io.BytesIO()
    is_savable = upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (upright if is_savable else upright.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def with_data_urls(value: Any) -> Any:
    """A value that JSON can hold: a PIL image, alone or in a list, becomes a data URL of a PNG file."""
    if isinstance(value, list):
        return [*map(with_data_urls, value)]
    if isinstance(value, Image.Image):
        return "data:image/png;base64," + base64.b64encode(as_png(value)).decode()
    return value


def _opened(data: bytes) -> Image.Image:
    """Read only an image file's header."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(io.BytesIO(data), formats=FORMATS)


def _refuse_too_many_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}. Scale it down.")
