"""An image stands in a message's text as a mark, such as <image:640x480:5d41402abc4b2a76>.

So messages stay plain text: they are compared, stored and logged as any others, and a mark tells two images apart.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

DIGEST_LENGTH = 16  # hexadecimal digits
MARK = re.compile(rf"<image:(\d{{1,6}})x(\d{{1,6}}):([0-9a-f]{{{DIGEST_LENGTH}}})>")


class Mark(NamedTuple):
    """An image's size in pixels and the digest of its file. As a string it is the image's mark."""

    width: int
    height: int
    digest: str

    @classmethod
    def matched(cls, match: re.Match[str]) -> "Mark":
        """The mark that a match of `MARK` spells."""
        return cls(int(match[1]), int(match[2]), match[3])

    def __str__(self) -> str:
        return f"<image:{self.width}x{self.height}:{self.digest}>"


def marks_in(text: str) -> list[Mark]:
    """The marks of the images in a text, in order."""
    return list(map(Mark.matched, MARK.finditer(text)))


def marks_in_messages(prompt: str | Iterable[dict[str, Any]]) -> list[Mark]:
    """The marks of the images in a prompt, which is a text or chat messages."""
    texts = [prompt] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    return [mark for text in texts if isinstance(text, str) for mark in marks_in(text)]


def without_marks(text: str) -> str:
    """The text with a space inside whatever looks like a mark, so that a model's own words never become an image."""
    return MARK.sub(lambda match: match[0].replace(":", ": ", 1), text)


def as_blocks(text: str) -> list[dict[str, str]]:
    """A message's text as the typed blocks that the chat template of a vision-language model takes."""
    blocks = []
    for at, piece in enumerate(MARK.split(text)[:: MARK.groups + 1]):
        if at:
            blocks.append({"type": "image"})
        if piece or not text:
            blocks.append({"type": "text", "text": piece})
    return blocks
