"""Refuse a column that looks meant for the model, and whose text the model will not read."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from algorithms.data.conversation import CONVERSATION_COLUMNS, SYSTEM_COLUMNS
from algorithms.data.encoding import decode
from algorithms.data.examples import IMAGE_COLUMNS, Example
from algorithms.data.messages import decoded
from algorithms.data.reader import hidden_columns
from algorithms.data.row_images import NAMES_AN_IMAGE, PLACE, unseen_column
from algorithms.images.marks import MARK, marks_in_messages
from algorithms.images.prompt_format import image_format_of
from launcher.config.schema import RunConfig
from rewards.columns import normal
from rewards.errors import InputError

LOOKED_AT = 200  # the most rows that are searched
INSERT = "insert {{{name}}} into dataset.prompt_template"
FOR_THE_PROMPT = {
    **dict.fromkeys(("instruction", "input", "context", "passage", "choices", "options", "question"), INSERT),
    **dict.fromkeys((*SYSTEM_COLUMNS, "history", "tools", "functions"), "see docs/data.md for its layout"),
    **dict.fromkeys(CONVERSATION_COLUMNS, "set +dataset.columns.prompt= to ignore the prompt column"),
    **dict.fromkeys(IMAGE_COLUMNS, "give it the paths of image files, from the data file's folder"),
    **dict.fromkeys(("audio", "video", "videos"), "give it as text or images, which are all that is read"),
}
FOR_THE_TARGET = dict.fromkeys(
    ("reasoning", "reasoning_content", "thinking", "thought", "rationale", "cot", "complex_cot", "chain_of_thought"),
    "put it into the answer's message, as reasoning_content or in a <think> block",
)


def refuse_unused_columns(config: RunConfig, examples: Sequence[Example], tokenizer: Any, rewards_source: str) -> None:
    """Raise InputError for a column whose name says that it is for the model, but whose text the model never reads.

    A column that is named in `rewards_source`, the code of the user's rewards, is taken to be for a reward.
    """
    sample = list(examples[:: len(examples) // LOOKED_AT + 1])
    advice = FOR_THE_PROMPT | (FOR_THE_TARGET if config.is_supervised else {})
    ignored = set[str]().union(*map(hidden_columns, config.dataset.parts().values()))
    if any(part.columns.get("prompt") for part in config.dataset.parts().values()):  # the user has chosen the prompt
        ignored |= {"instruction", "question", *CONVERSATION_COLUMNS}
    if image_format_of(tokenizer):
        _refuse_unseen_images(sample, ignored, rewards_source)
    unread: dict[str, str] = {}
    read: set[str] = set()
    for example in sample:
        for name, value in example.columns.items():
            is_a_switch = value in ("on", "off")  # as Nemotron's column reasoning is
            if name in read or is_a_switch or normal(name) not in advice or normal(name) in ignored:
                continue
            if first := next(filter(None, map(_words, _texts(value))), None):
                ids = itertools.chain(example.prompt_ids, *example.demonstration or (), example.rejected_ids)
                if first[:60] in _words(" ".join([decode(tokenizer, list(ids)), *_texts(example.prompt)])):
                    read.add(name)
                unread.setdefault(name, example.source)
    for name, source in unread.items():
        if name not in read and not _is_named_in(rewards_source, name):
            raise InputError(
                f"The column {name} ({source}) reaches neither the prompt nor the target. To use it, "
                f"{advice[normal(name)].format(name=name)}. If that is meant, add +dataset.columns.{normal(name)}="
            )


def _refuse_unseen_images(sample: list[Example], ignored: set[str], rewards_source: str) -> None:
    """Raise InputError for a column that names image files, where the model could see and is shown no image."""
    if any(marks_in_messages(example.prompt) for example in sample):
        return
    for example in sample:
        for name, value in example.columns.items():
            is_for_rewards = normal(name) in ignored or _is_named_in(rewards_source, name)
            if not is_for_rewards and any(NAMES_AN_IMAGE.search(text) and " " not in text for text in _texts(value)):
                raise InputError(f"{example.source}: {unseen_column(name)}")


def _is_named_in(source: str, column: str) -> bool:
    """Whether Python code names a column, as a parameter or a key."""
    return bool(re.search(rf"""["'(,]\s*{re.escape(column)}\s*["',):=]""", source))


def _texts(value: Any) -> Iterator[str]:
    """Yield the strings nested in one dataset value, skipping the dict keys `role`, `from`, `type` and `id`."""
    value = decoded(value)
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type", "id")]
    if isinstance(value, list):
        yield from itertools.chain.from_iterable(map(_texts, value))
    elif isinstance(value, str):
        yield value


def _words(text: str) -> str:
    """The words of a text joined by single spaces, so that texts compare without punctuation, layout and images."""
    return " ".join(re.findall(r"\w+", MARK.sub(" ", text).replace(PLACE, " ")))
