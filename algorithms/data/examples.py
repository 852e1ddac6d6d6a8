"""Examples: what a dataset becomes, and all that a job knows of it."""

from dataclasses import dataclass, field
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


def as_plain_text(prompt: Text) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] or "" for message in prompt)
