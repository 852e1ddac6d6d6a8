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
    rejected: str | None = None  # and a worse one
    prefix: str = ""  # what a reward wants said before the first user message
    demonstration: list[list[int]] | None = None  # if the run needs them: the ids of a prompt, and of the gold after it
    rejected_ids: list[int] = field(default_factory=list)


@dataclass
class Splits:
    train: list[Example]
    held_out: list[Example]
    corpora: dict[str, list[str]] = field(default_factory=dict)  # other texts that the job needs, by their use

    @property
    def everything(self) -> list[Example]:
        return self.train + self.held_out

    def to_jsonl(self) -> str:
        rows = [{"split": split, **vars(e)} for split in ("train", "held_out") for e in getattr(self, split)]
        rows += [{"corpus": name, "text": text} for name, texts in self.corpora.items() for text in texts]
        return "".join(json.dumps(row, default=str) + "\n" for row in rows)

    @classmethod
    def read(cls, file: Path) -> "Splits":
        splits = cls([], [])
        with file.open(encoding="utf-8") as lines:
            for fields in map(json.loads, lines):
                if "corpus" in fields:
                    splits.corpora.setdefault(fields["corpus"], []).append(fields["text"])
                else:
                    getattr(splits, fields.pop("split")).append(Example(**fields))
        return splits


def as_plain_text(prompt: Text) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
