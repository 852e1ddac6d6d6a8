"""The `dataset` settings."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt


@dataclass
class DatasetConfig:
    _target_: str = "???"
    """The class that turns this kind of dataset's rows into examples."""
    path: str | None = None
    """A JSON, JSONL or Parquet file, a folder of them named by split, or a Hub name."""
    subset: str | None = None
    """Which of a Hub dataset's configurations."""
    split: str = "train"
    """The split to train on, if path is a folder or a Hub name."""
    db_root: str | None = None
    """Text-to-SQL: the folder of <db_id>/<db_id>.sqlite. null: look beside the questions."""
    limit: Annotated[int | None, Ge(1)] = None
    """Read only this many rows of each file or split."""
    streaming: bool = False
    """Fetch just those rows from the Hub, at each launch, instead of downloading the dataset once."""
    eval_path: str | None = None
    """Held-out rows from a source of their own."""
    eval_split: str | None = None
    """Held-out rows from this split of eval_path, or else of path."""
    eval_size: Annotated[float, Ge(0)] = 0.1
    """Without either, hold out this share of the training rows, or this many if it is 1 or more."""
    system_prompt: str | None = None
    """The system message. null: none of ours, though a chat template may add its own."""
    prompt_template: str = "{prompt}"
    """The user message, with {column} for each column of the row to insert."""
    text_template: str | None = None
    """Without a chat template: prompt and gold completion as one text, which ends with the latter's {column}."""
    max_prompt_length: Annotated[int, Gt(0)] = 1024
    """Rows whose prompt has more tokens are dropped and counted. Only a document to summarise is cut instead."""
