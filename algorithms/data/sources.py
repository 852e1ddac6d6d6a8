"""Read rows from a file, a folder of splits, a saved `datasets` folder, or the Hub."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algorithms.data import hub_rows
from algorithms.data.files.json_rows import read_json_rows
from algorithms.data.files.tables import delimiter_of, read_table
from rewards.columns import first_of, normal
from rewards.disk_cache import file_digest
from rewards.errors import InputError, MissingInput, describe, suggest

TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet")
PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction", "input", "query", "text")
USUAL_COLUMNS = (
    *PROMPT_COLUMNS,
    *("messages", "conversations", "chosen", "document", "article", "db_id", "answer", "solution"),
)


@dataclass(frozen=True)
class Row:
    """One row of a dataset as it was read, with look-ups that ignore the case and spacing of column names."""

    source: str  # the file and the place in it, such as "train.csv line 3"
    columns: dict[str, Any]
    # The row is from an Arrow table, which gives each object in a column the keys of all the others, as nulls.
    padded: bool = False
    # The row is from a CSV file with semicolons, which Excel writes in locales where 2,5 means 2.5.
    has_decimal_commas: bool = False
    folder: Path | None = None  # from which the paths of its images start. None for a row from the Hub

    def find(self, *names: str, kind: Any = object) -> Any:
        """The first value of type `kind` in the named columns, or None if there is none."""
        return first_of(self.columns, names, kind)

    def text(self, *names: str) -> str:
        """The first text or number in the named columns, as a string. Raises `InputError` if there is none."""
        value = self.find(*names, kind=str | int | float)  # Spider's `sql` is a parse tree
        if value is None:
            raise self.lacks(*names)
        return str(value)

    def lacks(self, *names: str) -> InputError:
        """Build the error which says that this row has no text in any of the named columns."""
        return InputError(
            f"{self.source} needs text in a column named {' or '.join(names)}. It has: "
            f"{', '.join(self.columns):.300}. To name another, set +dataset.columns.{names[0]}=NAME."
        )

    def text_or_empty(self, *names: str) -> str:
        """The first text or number in the named columns, as a string, or "" if the first that the row has is null.

        Raises `InputError` if there is neither.
        """
        present = {normal(name): value for name, value in self.columns.items()}
        first = next((name for name in names if name in present), None)
        return "" if first and present[first] is None else self.text(*names)


@dataclass(frozen=True)
class Source:
    """One split of a dataset: a file, a folder of splits, a saved `datasets` folder, or a Hub name."""

    path: str
    split: str = "train"
    subset: str | None = None  # this field and the following ones apply only to the Hub
    revision: str | None = None
    streaming: bool = False

    @property
    def local(self) -> Path | None:
        """The file or the saved folder that holds this split, or None if `path` is a Hub name."""
        given = Path(self.path)
        if given.is_file() or _is_saved(given):
            return given
        if given.is_dir():
            found = sorted(path for path in given.iterdir() if path.suffix.lower() in SUFFIXES or _is_saved(path))
            for path in found:
                if path.stem in (self.split, f"{self.split}_spider"):
                    return path
            hint = suggest(self.split, [path.stem for path in found]) if found else "Set dataset.path to the file."
            raise InputError(f"{self.path} holds no file named after the split {self.split}. {hint}")
        if given.is_absolute() or given.suffix.lower() in (*SUFFIXES, ".xlsx", ".txt") or self.path.count("/") > 1:
            raise InputError(f"The dataset {self.path} does not exist. Check dataset.path and dataset.eval_path.")
        return None

    def rows(self, limit: int | None = None, expected: Collection[str] = ()) -> Iterator[Row]:
        """Yield the source's rows, up to `limit`. Raises `InputError` if there are none.

        `expected` are column names besides the usual ones, by which a table's header is recognised.
        """
        file = self.local
        is_empty = True
        label = file.name if file else f"{self.path} ({self.split})"
        padded = not (file and file.suffix.lower() in TEXT_SUFFIXES)
        known = {*USUAL_COLUMNS, *expected}
        has_decimal_commas = bool(file and file.suffix.lower() == ".csv" and delimiter_of(file, known) == ";")
        for place, columns in itertools.islice(self._read(file, known, limit), limit):
            is_empty = False
            yield Row(f"{label} {place}", columns, padded, has_decimal_commas, file and file.absolute().parent)
        if is_empty:
            raise InputError(f"{file or self.path} has no rows. Check dataset.path, and that a table has a header.")

    def has_rows(self) -> bool:
        """Whether this split exists and can be read here."""
        with contextlib.suppress(InputError):
            return bool(next(self.rows(1)))
        return False

    def fingerprint(self) -> Any:
        """A cache key for this split's rows: its files' digests, or a Hub dataset's cache files.

        None if only reading the rows can tell whether they have changed.
        """
        if file := self.local:
            return [file_digest(part) for part in ([file] if file.is_file() else sorted(file.glob("*.arrow")))]
        try:
            return None if self.streaming else getattr(self._table(None), "cache_files", None)
        except Exception:
            return None  # `rows` reports the error

    def _read(self, file: Path | None, expected: set[str], limit: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
        suffix = file.suffix.lower() if file and file.is_file() else None
        if file and suffix in (".csv", ".tsv"):
            yield from read_table(file, expected)
        elif file and suffix in (".json", ".jsonl", ".ndjson"):
            yield from read_json_rows(file)
        elif suffix not in (None, ".parquet"):
            raise InputError(f"{file} is not a {', '.join(SUFFIXES)} file. Save it as one of those.")
        else:
            try:
                yield from ((f"row {number}", row) for number, row in enumerate(self._table(file, limit), 1))
            except InputError:
                raise
            except Exception as error:
                if not file and (isinstance(error, ConnectionError) or "LocalEntryNotFoundError" in str(error)):
                    raise MissingInput(
                        f"Cannot load the dataset {self.path}: it is no local file, and the Hub is out of reach. "
                        "Check the name and the connection, or set dataset.path to a file."
                    ) from error
                fix = "Save it again." if file else "Check the name and the split, or set dataset.path to a file."
                if "Dataset scripts are no longer supported" in str(error):
                    fix = "For the Hub's own Parquet copy of it, add dataset.revision=refs/convert/parquet."
                cause = describe(error.__cause__ or error)
                raise InputError(f"Cannot load the dataset {self.path} ({self.split}): {cause}\n{fix}") from error

    def _table(self, file: Path | None, limit: int | None = None) -> Iterable[dict[str, Any]]:
        if file and file.is_file():
            import pyarrow.parquet

            # A few rows and pages at a time, since rows may hold images.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            return (row for batch in table.iter_batches(64) for row in batch.to_pylist())
        if file:
            import datasets

            datasets.disable_progress_bars()
            return hub_rows.with_images_undecoded(datasets.load_from_disk(str(file)))
        options = {"name": self.subset, "split": self.split, "revision": self.revision, "streaming": self.streaming}
        return hub_rows.load(self.path, limit, **options)


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
