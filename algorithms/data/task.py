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
    def __init__(self, config: DatasetConfig, reward: RewardConfig) -> None:
        self.config = config
        self.reward = reward

    def read(self, path: str | None, split: str) -> list[Example]:
        if path is None:
            raise InputError("dataset.path is not set. Give a JSON, JSONL or Parquet file, or a Hub name.")
        if self.config.db_root:
            raise InputError("dataset.db_root is for text-to-SQL. Use dataset=bird or dataset=spider with your file.")
        return [self.example(row) for row in read_rows(path, split, self.config.limit, self.config.subset)]

    def screen(self, examples: list[Example], findings: Findings) -> list[Example]:
        """The examples that are fit to train on."""
        return examples

    def fingerprint(self, examples: list[Example]) -> list[str]:
        """Digests of the files, besides the rows, that results depend on."""
        return []

    def example(self, row: Row) -> Example:
        given = row.find("prompt")
        columns = {name: value for name, value in row.columns.items() if name != "prompt"}
        if not isinstance(given, list):
            values = columns if given is None else columns | {"prompt": given}
            return Example(row.source, self.prompt(row.source, values), columns)
        if not given or not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in given):
            raise InputError(f"{row.source}: a prompt must be text, or a list of messages with role and content.")
        return Example(row.source, self._with_system_prompt(given), columns)

    def prompt(self, source: str, values: dict[str, Any]) -> Text:
        try:
            content = self.config.prompt_template.format_map(values)
        except KeyError as error:
            name = error.args[0]
            raise InputError(
                f"dataset.prompt_template uses {{{name}}}, but {source} has no such column. {suggest(name, values)}"
            ) from error
        except (ValueError, IndexError, AttributeError, TypeError) as error:
            raise InputError(f"dataset.prompt_template is malformed ({error}). Write {{{{ for a brace.") from error
        return self._with_system_prompt([{"role": "user", "content": content}])

    def _with_system_prompt(self, messages: list[dict[str, str]]) -> Text:
        if self.config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages
