"""Read rows from a file, a folder of splits, or the Hub."""

import itertools
import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewards.support.errors import InputError, describe, suggest
from rewards.support.files import read_text

SUFFIXES = (".json", ".jsonl", ".parquet")


@dataclass(frozen=True)
class Row:
    source: str
    columns: dict[str, Any]

    def find(self, *names: str, kind: Any = object) -> Any:
        """The first value of this kind in these columns, whatever the case and spacing of their names."""
        values = (value for name in names for key, value in self.columns.items() if key.strip().lower() == name.lower())
        return next((value for value in values if value is not None and isinstance(value, kind)), None)

    def text(self, *names: str) -> str:
        value = self.find(*names, kind=str | int | float)  # Spider's `sql` is a parse tree
        if value is None:
            raise InputError(
                f"{self.source} needs text in a column named {' or '.join(names)}. It has: {', '.join(self.columns)}."
            )
        return str(value)


def local_file(path: str, split: str) -> Path | None:
    """The file that holds this split, or None if `path` is a Hub name."""
    given = Path(path)
    if given.is_file():
        return given
    if given.is_dir():
        files = sorted(file for file in given.iterdir() if file.suffix.lower() in SUFFIXES)
        for file in files:
            if file.stem in (split, f"{split}_spider"):
                return file
        hint = suggest(split, [file.stem for file in files]) if files else "Set dataset.path to the file."
        raise InputError(f"{path} holds no {split}.json, .jsonl or .parquet for dataset.split={split}. {hint}")
    if given.is_absolute() or given.suffix.lower() in SUFFIXES or path.count("/") > 1:
        raise InputError(f"The dataset {path} does not exist. Check dataset.path and dataset.eval_path.")
    return None


def read_rows(
    path: str, split: str, limit: int | None = None, subset: str | None = None, *, streaming: bool = False
) -> list[Row]:
    file = local_file(path, split)
    if file is None:
        rows = _read_with_datasets(f"{path} ({split})", path, name=subset, split=split, streaming=streaming)
    elif file.suffix.lower() == ".parquet":
        rows = _read_with_datasets(file.name, "parquet", split="train", data_files=str(file))
    elif file.suffix.lower() in SUFFIXES:
        rows = _read_json(file)
    else:
        raise InputError(f"{file} is not a {', '.join(SUFFIXES)} file. Save it as one of those.")
    taken = list(itertools.islice(rows, limit))
    if not taken:
        raise InputError(f"{file or path} has no rows. Check dataset.path.")
    return taken


def read_corpus(
    key: str, path: str, split: str = "train", subset: str | None = None, without: Container[str] = ()
) -> list[str]:
    """Passages: a text file's between empty lines, or each row's text. `key` is the setting that names them."""
    if path.lower().endswith(".txt"):
        texts = re.split(r"\n\s*\n", read_text(Path(path)))
    else:
        try:
            texts = [_passage(row) for row in read_rows(path, split, subset=subset) if row.source not in without]
        except InputError as error:
            raise InputError(f"{key}={path} cannot be used. {str(error).replace('dataset.path', key)}") from error
    passages = [text.strip() for text in texts if re.search(r"[^\W_]", text)]
    if not passages:
        raise InputError(f"{key}={path} holds no text. Give a file of passages.")
    return passages


def _passage(row: Row) -> str:
    question = row.find("problem", "question", "input", "title", kind=str)
    body = row.text("text", "contents", "content", "passage", "document", "solution", "output", "answer")
    return f"{question}\n{body}" if question else body


def _read_with_datasets(label: str, path: str, **options: Any) -> Iterator[Row]:
    import datasets  # a second's import, which JSON files can do without

    datasets.disable_progress_bars()
    try:
        for number, row in enumerate(datasets.load_dataset(path, **options), 1):
            yield Row(f"{label} row {number}", row)
    except Exception as error:
        raise InputError(
            f"Cannot load the dataset {label}: {describe(error.__cause__ or error)}\n"
            "Check the name, the split and the connection, or set dataset.path to a local file."
        ) from error


def _read_json(file: Path) -> Iterator[Row]:
    """One array of objects, or one object per line, whichever the suffix says.

    `datasets` cannot do this: Arrow wants one type per column, and Spider's own files break that rule.
    """
    text = read_text(file)
    is_array = text.lstrip().startswith("[")
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    chunks = [text] if is_array else text.split("\n")
    for line, chunk in enumerate(chunks, 1):
        if not chunk.strip():
            continue
        try:
            value = json.loads(chunk)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file} line {line + error.lineno - 1} is not valid JSON: {error.msg} at column {error.colno}. "
                "The file must hold one array of objects, or one object per line."
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{file} line {line} is nested too deeply or holds an endless number.") from error
        for number, columns in enumerate(value if is_array else [value], line):
            source = f"{file.name} {'row' if is_array else 'line'} {number}"
            if not isinstance(columns, dict):
                raise InputError(f"{source} is {columns!r:.40}, but each row must be an object of named columns.")
            yield Row(source, columns)
