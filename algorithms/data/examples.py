"""Examples: what a dataset becomes, and all that a job knows of it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewards.rubric import Text


@dataclass
class Example:
    source: str  # the file and row, for messages
    prompt: Text
    columns: dict[str, Any]  # handed to the rewards
    prompt_ids: list[int] = field(default_factory=list)
    gold: str | None = None  # a completion that deserves full reward, if the dataset knows one


@dataclass
class Splits:
    train: list[Example]
    held_out: list[Example]

    def to_jsonl(self) -> str:
        return "".join(
            json.dumps({"split": split, **vars(example)}, default=str) + "\n"
            for split, examples in vars(self).items()
            for example in examples
        )

    @classmethod
    def read(cls, file: Path) -> "Splits":
        splits = cls([], [])
        with file.open(encoding="utf-8") as lines:
            for fields in map(json.loads, lines):
                getattr(splits, fields.pop("split")).append(Example(**fields))
        return splits
