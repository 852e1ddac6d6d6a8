"""A task turns a dataset's rows into examples. This one takes rows as they are; subclasses know their columns."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from algorithms.config.dataset import DatasetConfig
from algorithms.data.examples import Example
from algorithms.data.sources import Row, read_rows
from rewards.config import RewardConfig
from rewards.rubric import Text
from rewards.support.errors import InputError, suggest


@dataclass
class Findings:
    """The sources of rows that were dropped, or kept but are doubtful, by reason."""

    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    flagged: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


class Task:
    gold_separator = ""  # between a prompt and its gold completion, where no chat template parts them

    def __init__(self, config: DatasetConfig, reward: RewardConfig) -> None:
        self.config = config
        self.reward = reward

    def read(self, path: str | None, split: str) -> list[Example]:
        if path is None:
            raise InputError("dataset.path is not set. Give a JSON, JSONL or Parquet file, or a Hub name.")
        if self.config.db_root:
            raise InputError("dataset.db_root is for text-to-SQL. Use dataset=bird or dataset=spider with your file.")
        return [self.example(row) for row in self.rows(path, split)]

    def rows(self, path: str, split: str) -> list[Row]:
        return read_rows(path, split, self.config.limit, self.config.subset, streaming=self.config.streaming)

    def screen(self, examples: list[Example], findings: Findings) -> list[Example]:
        """The examples that are fit to train on."""
        return examples

    def fingerprint(self, examples: list[Example]) -> list[str]:
        """Digests of the files, besides the rows, that results depend on."""
        return []

    def shorten(self, example: Example, excess: int, tokenizer: Any) -> bool:
        """Cut about this many tokens out of the prompt, if that leaves the task the same."""
        return False

    def fields(self, columns: dict[str, Any]) -> dict[str, Any]:
        """What a template may insert."""
        return columns

    def example(self, row: Row) -> Example:
        given, gold, rejected = row.find("prompt"), row.find("chosen", "completion"), row.find("rejected")
        columns = {name: value for name, value in row.columns.items() if name != "prompt"}
        conversation = row.find("messages", "chosen", kind=list)
        if given is None and is_conversation(conversation):  # the prompt is all but the assistant's last turn
            answered = conversation[-1]["role"] == "assistant"
            given, gold = (conversation[:-1], conversation) if answered else (conversation, gold)
        if not isinstance(given, list):
            prompt = self.prompt(row.source, columns if given is None else columns | {"prompt": given})
        elif is_conversation(given):
            prompt = self._with_system_prompt(given)
        else:
            raise InputError(f"{row.source}: a prompt must be text, or a list of messages with role and content.")
        return Example(row.source, prompt, columns, gold=_last_text(gold), rejected=_last_text(rejected))

    def prompt(self, source: str, values: dict[str, Any]) -> Text:
        content = _fill("prompt_template", self.config.prompt_template, source, values)
        return self._with_system_prompt([{"role": "user", "content": content}])

    def split_text(self, example: Example, template: str) -> tuple[str, str]:
        """The filled template before its last column, and the rest. A space between them opens the latter's token."""
        at, values = template.rfind("{"), {"prompt": example.prompt} | self.fields(example.columns)
        if at < 1:
            raise InputError("dataset.text_template must be a prompt followed by the gold completion's {column}.")
        start, rest = (_fill("text_template", part, example.source, values) for part in (template[:at], template[at:]))
        return start.rstrip(" "), start[len(start.rstrip(" ")) :] + rest

    def _with_system_prompt(self, messages: list[dict[str, str]]) -> Text:
        if self.config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages


def _fill(name: str, template: str, source: str, values: dict[str, Any]) -> str:
    try:
        return template.format_map(values)
    except KeyError as error:
        column = error.args[0]
        raise InputError(
            f"dataset.{name} uses {{{column}}}, but {source} has no such column. {suggest(column, values)}"
        ) from error
    except (ValueError, IndexError, AttributeError, TypeError) as error:
        raise InputError(f"dataset.{name} is malformed ({error}). Write {{{{ for a brace.") from error


def is_conversation(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns)


def _last_text(value: Any) -> str | None:
    text = value[-1]["content"] if is_conversation(value) else value
    return str(text) if isinstance(text, str | int | float) else None
