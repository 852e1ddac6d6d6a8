"""`Reader`, the base class that turns a dataset's rows into examples, and `Findings`, its record of bad rows."""

import contextlib
import itertools
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from algorithms.config.dataset import DatasetConfig
from algorithms.data.conversation import SYSTEM_COLUMNS, Cells, Conversation, read_context, read_conversation
from algorithms.data.examples import Example
from algorithms.data.messages import Message, has_calls
from algorithms.data.question_parts import CHOICE_COLUMNS, CONTEXT_COLUMNS, with_its_parts
from algorithms.data.row_images import RowImages, place_images, without_binary_images, without_places_for_images
from algorithms.data.sources import Row, Source
from algorithms.images.store import temporary_store
from rewards.columns import Columns, first_of, normal
from rewards.config import RewardConfig
from rewards.errors import InputError, suggest
from rewards.maths.gold import ANSWER_COLUMNS, with_a_decimal_point
from rewards.rubric import Text, messages_of

PLAIN_TEMPLATE = "{prompt}"
_BESIDE_A_PROMPT = (*SYSTEM_COLUMNS, *CONTEXT_COLUMNS, *CHOICE_COLUMNS)
BAD_ANSWER = "its label is false (to learn such rows too: +dataset.columns.label=)"


@dataclass
class Findings:
    """The rows that data preparation dropped, or kept but flagged as doubtful.

    Each field maps a reason to where its rows came from (file and row).
    """

    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    flagged: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The rows that were dropped as too long, by the key of the setting whose limit they exceed.
    too_long: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def hidden_columns(config: DatasetConfig) -> set[str]:
    """The names, made normal, that dataset.columns maps to nothing. `images` stands for `image` too."""
    hidden = {normal(name) for name, theirs in config.columns.items() if not theirs}
    return hidden | {"image"} if "images" in hidden else hidden


class Reader:
    """Turns the rows of one dataset into examples. Each subclass knows the columns of one kind of dataset."""

    gold_separator = ""  # the text between a prompt and its gold completion, where there is no chat template
    reads_databases = False
    needs_prompt = True  # false in an environment, whose reset may write the whole prompt
    keeps_rows = False  # true for an agent, whose task is the whole row
    # A column that dataset.columns maps to a key here also gets the value as a name, since that is looked up first.
    outranking: ClassVar[dict[str, str]] = {"answer": "gold_answer"}

    def __init__(self, config: DatasetConfig, reward: RewardConfig) -> None:
        self.config = config
        self.reward = reward
        self.images = RowImages(temporary_store())
        # The columns that the prompt template inserts.
        self.inserted = set(map(normal, re.findall(r"\{([^{}:!]+)", config.prompt_template)))
        # The columns that dataset.columns maps to nothing. Only the rewards see them.
        self.hidden = hidden_columns(config)
        # The template inserts these columns itself, so they are not added to the prompt a second time.
        self.ignored = self.inserted & {"input", "history", "tools", "conversation", "conversations", *_BESIDE_A_PROMPT}

    def rows(self, path: str | None, split: str) -> Iterable[Row]:
        """The rows of one split, up to dataset.limit, with their columns renamed as dataset.columns says."""
        if path is None:
            raise InputError("dataset.path is not set. Give a CSV, JSON, JSONL or Parquet file, or a Hub name.")
        if self.config.db_root and not self.reads_databases:
            raise InputError("dataset.db_root is for text-to-SQL. Use dataset=bird or dataset=spider with your file.")
        named = {*map(normal, filter(None, self.config.columns.values())), *self.inserted}
        rows = self.source(path, split).rows(self.config.limit, named)
        return map(self._renamed, rows) if self.config.columns else rows

    def source(self, path: str, split: str) -> Source:
        """The `Source` of this path and split, with the dataset's Hub options."""
        config = self.config
        return Source(path, split, config.subset, config.revision, config.streaming)

    def _renamed(self, row: Row) -> Row:
        columns = Columns(row.columns)
        found: dict[str, Any] = {}
        for ours, theirs in self.config.columns.items():
            try:
                if theirs:
                    found[ours] = columns[theirs]
            except KeyError:
                raise InputError(
                    f"dataset.columns.{ours}={theirs}, but {row.source} has no such column. {suggest(theirs, columns)}"
                ) from None
        found |= {first: found[name] for name, first in self.outranking.items() if name in found and first not in found}
        others = {name: value for name, value in columns.items() if normal(name) not in found}
        return replace(row, columns=found | others)

    def inputs(self) -> Any:
        """The fingerprints of the dataset's sources, as a cache key that changes when the rows do.

        None if that cannot be told without reading the rows.
        """
        config = self.config
        if config.path is None or self.reads_databases:
            return None
        sources = [self.source(config.path, config.split)]
        if config.eval_path or config.eval_split:
            sources.append(self.source(config.eval_path or config.path, config.eval_split or "validation"))
        with contextlib.suppress(InputError):  # a source that the run does not read may be absent
            found = [source.fingerprint() for source in sources]
            return found if all(found) else None
        return None

    def screen(self, examples: list[Example], findings: Findings) -> list[Example]:
        """Return the examples that are fit to train on, and record the others in `findings` as dropped."""
        if not self.needs_prompt:
            return examples
        is_empty = [not any(str(turn["content"] or "").strip() for turn in _said(example)) for example in examples]
        for example in itertools.compress(examples, is_empty):
            findings.dropped["the prompt is empty"].append(example.source)
        return [example for example, empty in zip(examples, is_empty, strict=True) if not empty]

    def without_bad_answers(self, examples: list[Example], findings: Findings) -> list[Example]:
        """Drop the examples that a `label` of false marks as bad answers, as in KTO's layout, and return the rest."""
        kept = []
        for example in examples:
            if "label" not in self.hidden and str(first_of(example.columns, ("label",))).lower() == "false":
                findings.dropped[BAD_ANSWER].append(example.source)
            else:
                kept.append(example)
        return kept

    def shorten(self, example: Example, excess: int, tokenizer: Any) -> bool:
        """Cut about `excess` tokens out of the example's prompt, in place, and return whether that was possible.

        The base class never cuts. A subclass does so where the task stays the same.
        """
        return False

    def fields(self, columns: dict[str, Any]) -> dict[str, Any]:
        """The value for each {placeholder} that a dataset's templates may use, given an example's columns."""
        return columns

    def read(self, row: Row) -> Example:
        """Turn a row into an example, adding the images, system message, history and tools of other columns."""
        hidden = {name: value for name, value in row.columns.items() if normal(name) in self.hidden}
        if hidden:
            row = replace(row, columns={name: value for name, value in row.columns.items() if name not in hidden})
        if "images" in self.hidden:
            row = replace(row, columns=without_places_for_images(row.columns))
        row, unplaced = self.images.stored(row)
        example = self.example(row)
        if hidden:
            example.columns = without_binary_images(hidden) | example.columns
        stated = row.find(*ANSWER_COLUMNS, kind=str) if row.has_decimal_commas else None
        if stated and (gold := with_a_decimal_point(stated)):
            example.columns["gold_answer"] = gold  # the maths reward reads this column first
        found = example.conversation
        read_context(Cells(row, self.ignored), found)
        if found.earlier and not isinstance(example.prompt, str):
            example.prompt = self._after(found.earlier, example.prompt)
            if self.config.system_prompt and found.earlier[0]["role"] == "system":
                found.doubts.append("its own system column takes the place of dataset.system_prompt")
        place_images(example, unplaced)
        example.images = self.images.store
        if self.keeps_rows:
            example.columns = row.columns | example.columns
            if self.config.system_prompt or self.config.prompt_template != PLAIN_TEMPLATE:
                messages = messages_of(example.prompt)
                example.columns["prompt_messages"] = [one for one in messages if one["content"] or has_calls(one)]
        return example

    def example(self, row: Row) -> Example:
        """Build an example from a row's prompt and answer columns. Each kind of dataset overrides this."""
        cells = Cells(row, self.ignored)
        inserts_prompt = PLAIN_TEMPLATE in self.config.prompt_template
        try:  # an agent's row need not have a prompt, but one that it has is kept out of the held-out rows
            found = read_conversation(cells, needs_prompt=inserts_prompt and (self.needs_prompt or self.keeps_rows))
        except InputError:
            if not self.keeps_rows:
                raise
            found = Conversation()
        if found.prompt is None and inserts_prompt:
            found.prompt = ""
        if isinstance(found.prompt, str) and not found.is_transcript:
            found.prompt = with_its_parts(found.prompt, cells)
        columns = {name: value for name, value in row.columns.items() if normal(name) != "prompt"}
        return self.from_conversation(row.source, found, columns)

    def from_conversation(self, source: str, found: Conversation, columns: dict[str, Any]) -> Example:
        """Build an example from a row's parsed conversation, applying the prompt template and the system prompt."""

        def built(prompt: Text | None) -> Text:
            if isinstance(prompt, list):
                return self._with_system_prompt(prompt)
            return self.prompt(source, columns if prompt is None else columns | {"prompt": prompt})

        is_as_it_is = found.is_transcript and self.config.prompt_template == PLAIN_TEMPLATE
        return Example(
            source,
            f"{self.config.system_prompt or ''}{found.prompt}" if is_as_it_is else built(found.prompt),
            columns,
            gold=found.gold[-1]["content"] if found.gold else None,
            rejected=found.rejected[-1]["content"] if found.rejected else None,
            conversation=found,
        )

    def prompt(self, source: str, values: dict[str, Any]) -> Text:
        """The prompt's messages: the system prompt, if any, and dataset.prompt_template filled with `values`."""
        is_blank = PLAIN_TEMPLATE in self.config.prompt_template and not str(values.get("prompt", "?")).strip()
        content = "" if is_blank else _fill("prompt_template", self.config.prompt_template, source, values)
        return self._with_system_prompt([{"role": "user", "content": content}])

    def split_text(self, example: Example, template: str) -> tuple[str, str]:
        """Fill dataset.text_template from an example, and return (prompt, gold completion).

        The text is split before the template's last {column}. A space between the two goes to the completion, whose
        first token it opens.
        """
        at = template.rfind("{")
        values = {"prompt": example.prompt} | self.fields(example.columns)
        if at < 1:
            raise InputError("dataset.text_template must be a prompt followed by the gold completion's {column}.")
        start, rest = (_fill("text_template", part, example.source, values) for part in (template[:at], template[at:]))
        return start.rstrip(" "), start[len(start.rstrip(" ")) :] + rest

    def _with_system_prompt(self, messages: list[Message]) -> Text:
        if self.config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages

    def _after(self, earlier: list[Message], prompt: list[Message]) -> list[Message]:
        """Put the `earlier` messages, from a row's system and history columns, before the prompt's messages.

        One system message is kept: the prompt's own, or else the column's, or else dataset.system_prompt.
        """
        theirs = earlier[:1] if earlier[0]["role"] == "system" else []
        history = earlier[len(theirs) :]
        own = prompt[:1] if prompt[0]["role"] == "system" else []
        is_the_setting = own and own[0]["content"] == self.config.system_prompt
        system = (theirs or own) if is_the_setting else (own or theirs)
        return [*system, *history, *prompt[len(own) :]]


class _DottedNames(string.Formatter):
    """A formatter for which {a.b} is the column named a.b, or the field b of the column a, and not an attribute."""

    def get_field(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return super().get_field(name, args, kwargs) if "[" in name else (kwargs[name], name)


def _fill(name: str, template: str, source: str, values: dict[str, Any]) -> str:
    """Fill the template of the setting `dataset.<name>` with a row's values. A bad template raises `InputError`."""
    columns = Columns({name: "" if value is None else value for name, value in values.items()})
    try:
        return _DottedNames().vformat(template, (), columns) if "." in template else template.format_map(columns)
    except KeyError as error:
        column = error.args[0]
        is_a_name = re.fullmatch(r"\w[\w .-]*", column)  # and not the start of JSON or LaTeX
        advice = f"{suggest(column, values)} " if is_a_name else ""
        raise InputError(
            f"dataset.{name} uses {{{column}}}, but {source} has no such column. {advice}"
            "For braces that are text, double them: {{ and }}."
        ) from error
    except (ValueError, IndexError, AttributeError, TypeError) as error:
        raise InputError(f"dataset.{name} is malformed ({error}). Write {{{{ for a brace.") from error


def _said(example: Example) -> list[dict[str, str]]:
    """The messages of an example's prompt, without system messages."""
    turns = messages_of(example.prompt)
    return [turn for turn in turns if turn["role"] != "system"]
