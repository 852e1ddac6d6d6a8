"""The token ids of an image: negative numbers that hold the image's digest and each token's row and column.

A model's own ids give every image the same placeholder token, so two images of one size would look like a common
prefix. With these ids, all code that compares, packs or caches tokens is right for images too.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from algorithms.images.marks import DIGEST_LENGTH

_SIDE = 2**12  # more than the rows or the columns of any image's tokens


class ImageTokens(NamedTuple):
    """One image as a model reads it: a grid of tokens. For a model that cuts images into tiles, a row is a tile."""

    digest: str
    rows: int
    columns: int

    @property
    def ids(self) -> list[int]:
        """The ids of the image's tokens, row after row."""
        first = -1 - int(self.digest, 16) * _SIDE * _SIDE
        return [first - row * _SIDE - column for row in range(self.rows) for column in range(self.columns)]

    @property
    def size(self) -> int:
        """The number of the image's tokens."""
        return self.rows * self.columns


class ImageSpan(NamedTuple):
    """Where an image stands among token ids. Text tokens may stand between its rows."""

    image: ImageTokens
    start: int  # the index of its first token
    end: int  # the index after its last token


def has_images(tokens: Iterable[int]) -> bool:
    """Whether any of these token ids is an image's."""
    return min(tokens, default=0) < 0


def count_image_tokens(tokens: Sequence[int]) -> int:
    """How many of these token ids are an image's."""
    return sum(token < 0 for token in tokens) if has_images(tokens) else 0


def image_spans(tokens: Sequence[int]) -> list[ImageSpan]:
    """Find the images among token ids, in order. The ids must not begin or end within an image."""
    if not has_images(tokens):
        return []
    places = [at for at, token in enumerate(tokens) if token < 0]
    firsts = [number for number, at in enumerate(places) if not (-1 - tokens[at]) % (_SIDE * _SIDE)]
    spans = []
    for first, following in itertools.pairwise([*firsts, len(places)]):
        last = places[following - 1]
        digest, cell = divmod(-1 - tokens[last], _SIDE * _SIDE)
        row, column = divmod(cell, _SIDE)
        spans.append(
            ImageSpan(ImageTokens(f"{digest:0{DIGEST_LENGTH}x}", row + 1, column + 1), places[first], last + 1)
        )
    return spans


def without_images(tokens: Iterable[int]) -> list[int]:
    """Only the ids of text, which a tokenizer can decode."""
    return [token for token in tokens if token >= 0]


def with_placeholders(tokens: Iterable[int], placeholder: int) -> list[int]:
    """The ids as the model's own forward pass takes them, with `placeholder` for each token of an image."""
    return [placeholder if token < 0 else token for token in tokens]
