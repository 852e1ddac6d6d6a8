"""Read the completions in a dataset as rewards take them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from algorithms.config.dataset import DatasetConfig
from algorithms.data.chat_format import ChatFormat, Rejected, opening_of
from algorithms.data.conversation import Cells
from algorithms.data.examples import Example, as_plain_text
from algorithms.data.opening import open_reader
from algorithms.data.sources import Row
from launcher.config.schema import RunConfig
from launcher.scoring.scorer import TokensOnDemand
from launcher.terminal import warn
from rewards.columns import first_of, normal
from rewards.config import DATASET_COLUMN
from rewards.errors import InputError
from rewards.rubric import Answer, is_built_in, messages_of


def read_examples(config: RunConfig) -> list[Example]:
    """The examples of the config's dataset, or of each part of its mixture."""
    return [example for name, part in config.dataset.parts().items() for example in _read(name, part, config)]


def answers_in(examples: list[Example], config: RunConfig, tokenizer: Callable[[], Any]) -> list[Answer]:
    """The completion of each example. `tokenizer` loads the tokenizer, and is called only if that is needed."""
    answers = [_answer(example, config, tokenizer) for example in examples]
    if _is_for_a_base_model(config, tokenizer):
        return [replace(answer, prompt=as_plain_text(answer.prompt)) for answer in answers]
    return answers


def _is_for_a_base_model(config: RunConfig, tokenizer: Callable[[], Any]) -> bool:
    """Whether training would pass a user's reward strings instead of messages, as the model has no chat template."""
    if config.reward.completions != "auto" or all(map(is_built_in, config.reward.all_components().values())):
        return False
    try:
        return not tokenizer().chat_template
    except InputError as error:
        warn(f"warning: Completions are handed over as messages, as for a chat model. {error}")
        return False


def _read(name: str, dataset: DatasetConfig, config: RunConfig) -> Iterator[Example]:
    """Yield the examples of one dataset. A named part of a mixture gets its name as a column."""
    task = open_reader(dataset, config.reward)
    for example in map(task.read, task.rows(dataset.path, dataset.split)):
        if name:
            example.columns |= {DATASET_COLUMN: name}
        yield example


def _answer(example: Example, config: RunConfig, tokenizer: Callable[[], Any]) -> Answer:
    """Build the rewards' input from an example's completion column, or else from its gold answer.

    `tokenizer` loads the tokenizer, and is called only if it is needed.
    """
    columns = dict(example.columns)
    name = next((name for name in columns if normal(name) == "completion"), None)
    if name is None and not example.conversation.gold:
        raise InputError(
            f"{example.source} has no completion column to score. Name it with +dataset.columns.completion=NAME."
        )
    value = columns.pop(name) if name else example.conversation.gold
    turns = Cells(Row(example.source, {"completion": value}), ()).answer("completion", to=example.conversation.prompt)
    if isinstance(value, list | dict) and not turns:
        raise InputError(f"{example.source}: a completion must be text, or messages with role and content.")
    if turns:
        text = turns[-1]["content"] or ""
    elif value is None:
        text = ""
    else:
        text = str(value)
    # Only a completion that closes a think block which it did not open is worth loading a tokenizer for.
    opening = _opening(example, config, tokenizer) if "</think>" in text and "<think>" not in text else ""
    return Answer(
        example.prompt,
        text,
        TokensOnDemand(text, tokenizer),
        columns | {name: example.user_columns[name] for name in example.image_columns},
        opening=opening,
        is_cut_off=_is_cut_off(columns),
    )


def _is_cut_off(columns: dict[str, Any]) -> bool:
    """Whether a row is marked as truncated, by completions.jsonl's `truncated` or OpenAI's `finish_reason`."""
    truncated = str(first_of(columns, ("truncated",))).lower()
    reason = str(first_of(columns, ("finish_reason",))).lower()
    return truncated == "true" or reason == "length"


def _opening(example: Example, config: RunConfig, tokenizer: Callable[[], Any]) -> str:
    """Return the start of the `<think>` block if the example's rendered prompt would hold it, or else ""."""
    last = messages_of(example.prompt)[-1]
    content = last["content"] or ""
    prefill = content if last["role"] == "assistant" else ""
    if opening := opening_of(content, prefill):
        return opening
    with contextlib.suppress(InputError, Rejected):  # a file can be scored without the model
        chat = ChatFormat(tokenizer(), config.model.chat_template_kwargs)
        return opening_of(chat.prompt(messages_of(example.prompt), example.conversation))
    return ""
