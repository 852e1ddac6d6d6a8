"""How a model family writes an image into a prompt. The families are in `models/vision`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from PIL import Image

from algorithms.images.marks import MARK, Mark, marks_in
from algorithms.images.store import ImageStore
from algorithms.images.tokens import ImageTokens


class Expansion(NamedTuple):
    """The text that a model reads in place of one image, and the grid of the image tokens in that text."""

    text: str
    rows: int
    columns: int


@dataclass
class ImageFormat:
    """A vision-language model's way with images: its image processor, and the tokens that stand for an image.

    A tokenizer carries its model's format, as a transformers processor does: see `image_format_of`.
    """

    processor: Any  # transformers' image processor
    settings: dict[str, Any]  # of the model's processor_config.json
    store: ImageStore

    in_template: ClassVar[str]  # what the chat template writes for an image
    image_token: ClassVar[str]  # the token that is repeated for the image's content

    def expansion(self, width: int, height: int) -> Expansion:
        """The text that replaces `in_template` for an image of this size. Raises BadImage if the model takes none."""
        raise NotImplementedError

    def problem(self) -> str | None:
        """Why the image processor's settings cannot be used, with the fix. None if they can."""
        return None

    def add(self, image: bytes | Image.Image) -> Mark:
        """Store an image and return its mark. Raises BadImage if it cannot be read, or if the model cannot take it."""
        mark = self.store.add(image)
        self.expansion(mark.width, mark.height)
        return mark

    def with_marks(self, rendered: str, marks: Sequence[Mark]) -> str:
        """Put each image's mark where the chat template has written an image. Raises ValueError if they differ."""
        pieces = rendered.split(self.in_template)
        if len(pieces) > len(marks) + 1 or any(self.image_token in piece for piece in pieces):
            token = self.in_template if len(pieces) > len(marks) + 1 else self.image_token
            raise ValueError(f"its text has {token}, which this model reads as an image, where there is none")
        if len(pieces) <= len(marks):
            raise ValueError(f"it leaves an image out, or does not write it as {self.in_template}")
        return "".join(f"{piece}{mark}" for piece, mark in zip(pieces, [*marks, ""], strict=True))

    def expanded(self, text: str) -> str:
        """The text that is tokenised, in which each mark has become the model's tokens for its image."""

        def expand(match: re.Match[str]) -> str:
            return self.expansion(*Mark.matched(match)[:2]).text

        return MARK.sub(expand, text)

    def with_image_ids(self, ids: list[int], text: str, placeholder: int) -> list[int]:
        """Give the images of `text` their own token ids. `ids` are those of the expanded text.

        `placeholder` is the id of `image_token`.
        """
        images = [ImageTokens(mark.digest, *self.expansion(*mark[:2])[1:]) for mark in marks_in(text)]
        own = (token for image in images for token in image.ids)
        return [next(own, token) if token == placeholder else token for token in ids] if images else ids


def image_format_of(tokenizer: Any) -> ImageFormat | None:
    """The image format that `load_tokenizer` has given a tokenizer, or None if its model reads only text."""
    found: ImageFormat | None = getattr(tokenizer, "__dict__", {}).get("image_format")
    return found
