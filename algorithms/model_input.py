"""What a language model reads: the token ids of a prompt or of a conversation."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

Ids = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ModelInput:
    """The token ids that a model reads before it writes: a prompt, or a conversation so far.

    An image's tokens have ids of their own, which name the image (see `images.tokens`). So where two inputs' ids begin
    alike, the model computes the same for both.
    """

    chunks: tuple[Ids, ...]  # an episode's inputs share these, so its memory grows only with its length

    @classmethod
    def of(cls, tokens: Iterable[int]) -> Self:
        """The input that consists of these token ids."""
        return cls((tuple(tokens),))

    @property
    def tokens(self) -> Ids:
        """All of the input's token ids, in order."""
        return self.chunks[0] if len(self.chunks) == 1 else tuple(itertools.chain(*self.chunks))

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelInput) and self.tokens == other.tokens

    def __hash__(self) -> int:
        return hash(self.tokens)

    def followed_by(self, tokens: Iterable[int]) -> Self:
        """This input with more tokens at its end."""
        chunk = tuple(tokens)
        return replace(self, chunks=(*self.chunks, chunk)) if chunk else self

    def extends(self, earlier: "ModelInput") -> bool:
        """Whether this input begins with all of `earlier`, so that what was computed for `earlier` still holds."""
        return self.tokens[: len(earlier)] == earlier.tokens
