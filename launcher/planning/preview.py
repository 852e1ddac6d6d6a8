"""Preview the first training rows, decoded from the very token ids that the model will read."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from algorithms.data.encoding import decode
from algorithms.data.examples import Example
from algorithms.data.stored import Splits

ROWS = 3


class Preview(NamedTuple):
    """One training row as text, special tokens included."""

    prompt: str
    target: str | None = None  # the completion that the model learns to imitate, if there is one
    rejected: str | None = None  # the rejected completion of a preference pair
    # The target as (is learnt, text) pieces, if a user or a tool wrote some of it.
    turns: tuple[tuple[bool, str], ...] = ()
    part: str = ""  # the name of its dataset in a mixture


def previews_of(splits: Splits, tokenizer: Any) -> list[Preview]:
    """Preview the first few rows that a run trains or is evaluated on. Of a mixture, the first row of each part."""
    firsts = {name: rows[0] for name, rows in splits.train_parts.items() if name and rows}
    if firsts:
        return [previews([row], tokenizer)[0]._replace(part=name) for name, row in firsts.items()]
    return previews((splits.train or splits.held_out or splits.everything)[:ROWS], tokenizer)


def previews(examples: Sequence[Example], tokenizer: Any) -> list[Preview]:
    """Decode examples into the text that the model will read."""

    def text(ids: Sequence[int]) -> str:
        return decode(tokenizer, ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def after(prompt: Sequence[int], ids: Sequence[int]) -> str | None:
        """Decode the ids that follow a prompt, or return None if they hold no text.

        They are decoded together with the prompt, since a SentencePiece text alone would lose its leading space.
        """
        start = text(prompt)
        whole = text([*prompt, *ids])
        return (whole.removeprefix(start) if whole.startswith(start) else text(ids)) or None

    found = []
    for example in examples:
        prompt, target = example.demonstration or (example.prompt_ids, [])
        turns = []
        at = 0
        for is_learnt, piece in itertools.groupby(example.gold_mask or ()):
            end = at + len(list(piece))
            turns.append((bool(is_learnt), after([*prompt, *target[:at]], target[at:end]) or ""))
            at = end
        rejected = after(prompt, example.rejected_ids)
        found.append(Preview(text(prompt), after(prompt, target), rejected, tuple(turns)))
    return found
