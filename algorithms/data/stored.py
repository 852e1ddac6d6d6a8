"""Write and read prepared examples on disk. Only line offsets stay in memory, so a million rows take a few MB."""

import functools
import hashlib
import itertools
import json
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from algorithms.data.examples import Example
from algorithms.images.marks import marks_in, marks_in_messages
from algorithms.images.store import IMAGES, ImageStore
from algorithms.images.tokens import ImageTokens, image_spans
from algorithms.system.atomic_folders import link_or_copy
from rewards.atomic_files import read_json, write_json
from rewards.config import DATASET_COLUMN
from rewards.disk_cache import digest, file_digest, private_cache, remember
from rewards.errors import InputError

EXAMPLES = "examples.jsonl"
STATISTICS = "census.json"  # in the same folder as EXAMPLES
_SET = "set:"
_COUNTED = ("split", "prompt", "columns", "rejected_ids", "gold_mask", "corpus", "text")


def held_out_split(name: str) -> str:
    """The name of the split that stores the held-out set `name`: one of eval.sets, or "" for the run's own rows."""
    return _SET + name if name else "held_out"


class Stored(Sequence[Example]):
    """A sequence of examples that are read from a JSONL file on demand, by their lines' byte offsets."""

    def __init__(self, file: Path, offsets: "array[int]") -> None:
        self.file = file
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: Any) -> Any:
        offsets = self.offsets[index] if isinstance(index, slice) else array("q", [self.offsets[index]])
        found = list(Stored(self.file, offsets))
        return found if isinstance(index, slice) else found[0]

    def __iter__(self) -> Iterator[Example]:
        images = ImageStore(self.file.with_name(IMAGES))
        with self.file.open("rb") as lines:
            for offset in self.offsets:
                lines.seek(offset)
                fields = json.loads(lines.readline())
                del fields["split"]
                yield Example(**fields, images=images)

    def __add__(self, other: "Stored") -> "Stored":
        return Stored(self.file, self.offsets + other.offsets)

    def cut(self, sizes: Mapping[str, int]) -> dict[str, "Stored"]:
        """Divide these examples into consecutive parts of the given sizes, by name."""
        edges = itertools.pairwise([0, *itertools.accumulate(sizes.values())])
        return {name: Stored(self.file, self.offsets[slice(*edge)]) for name, edge in zip(sizes, edges, strict=True)}

    def largest(self) -> Example:
        """The example whose prompt and columns take the most bytes."""
        sizes = []
        with self.file.open("rb") as lines:
            for offset in self.offsets:
                lines.seek(offset)
                sizes.append(len(lines.readline()))
        example: Example = self[sizes.index(max(sizes))]
        return example

    def by_part(self) -> dict[str, "Stored"]:
        """A mixture's examples by the name of their part. They are stored part after part, and all are read."""
        return self.cut(Counter(example.columns[DATASET_COLUMN] for example in self))


@dataclass
class ImageStatistics:
    """Counts of the images in a prepared dataset's examples. All are 0 if it has none."""

    count: int = 0  # an image counts once for each example that has it
    tokens: int = 0  # of all of those
    most_tokens: int = 0  # of all the images of one example
    largest: int = 0  # the most tokens of one image
    examples: int = 0  # that have any

    def add(self, images: list[ImageTokens]) -> None:
        """Count the images of one example."""
        sizes = [image.size for image in images]
        self.count += len(sizes)
        self.tokens += sum(sizes)
        self.most_tokens = max(self.most_tokens, sum(sizes))
        self.largest = max([self.largest, *sizes])
        self.examples += bool(sizes)


@dataclass
class DatasetStatistics:
    """Statistics of a prepared dataset, stored beside it so that reading them takes no pass over the examples."""

    lengths: list[list[int]]  # [length in tokens, number of prompts with that length], shortest first
    highest_token: int  # the highest token id in any prompt
    parts: dict[str, int]  # the number of training examples of each dataset of a mixture, in stored order
    digest: str  # of the bytes of the file of examples
    images: ImageStatistics = field(default_factory=ImageStatistics)

    @property
    def longest_prompt(self) -> int:
        return self.lengths[-1][0] if self.lengths else 0

    @property
    def median_prompt(self) -> int:
        left = sum(count for _, count in self.lengths) / 2
        return next(length for length, count in self.lengths if (left := left - count) <= 0)


@dataclass
class Splits:
    """The contents of a file of prepared examples: training rows, held-out rows, eval.sets and corpora."""

    train: Stored
    held_out: Stored
    statistics: DatasetStatistics
    corpora: dict[str, list[str]] = field(default_factory=dict)  # other texts that the job needs, by their use
    sets: dict[str, Stored] = field(default_factory=dict)  # the rows of each of eval.sets

    @property
    def everything(self) -> Stored:
        return sum(self.sets.values(), self.train + self.held_out)

    @property
    def evaluated(self) -> dict[str, Stored]:
        """The examples to evaluate on, by set: each of eval.sets, and under "" the run's own held-out rows, if any."""
        return ({"": self.held_out} if self.held_out else {}) | self.sets

    @property
    def file(self) -> Path:
        return self.train.file

    @property
    def train_parts(self) -> dict[str, Stored]:
        """The training examples of each part of a mixture, by name, or else all of them under ""."""
        return self.train.cut(self.statistics.parts)

    @classmethod
    def read(cls, file: Path) -> "Splits":
        """Index a file of prepared examples by split, and load its corpora and statistics."""
        counts = read_json(file.with_name(STATISTICS))
        if counts is None:
            raise InputError(f"{file.with_name(STATISTICS)} is missing. Restore it, or launch into another runs_dir.")
        statistics = DatasetStatistics(**counts | {"images": ImageStatistics(**counts.get("images", {}))})
        splits = cls(Stored(file, array("q")), Stored(file, array("q")), statistics)
        offset = 0
        with file.open("rb") as lines:
            for line in lines:
                if line.startswith(start := b'{"split": "' + _SET.encode()):
                    name = line[len(start) : line.index(b'"', len(start))].decode()
                    splits.sets.setdefault(name, Stored(file, array("q"))).offsets.append(offset)
                elif line.startswith(b'{"split": '):
                    split = splits.train if line.startswith(b'{"split": "train"') else splits.held_out
                    split.offsets.append(offset)
                else:
                    passage = json.loads(line)
                    splits.corpora.setdefault(passage["corpus"], []).append(passage["text"])
                offset += len(line)
        return splits


class ContentDigest:
    """A digest of the examples' prompts, columns and targets, by which runs are found to have the same data.

    It leaves out the names of files, and a prompt's token ids, since some chat templates write the date.
    """

    def __init__(self, moved_databases: Mapping[str, str] | None = None) -> None:
        self._hash = hashlib.sha256()
        self._database = functools.cache(lambda path: _database_digest((moved_databases or {}).get(path, path)))

    def add(self, line: dict[str, Any]) -> None:
        """Add one line of the examples' file to the digest: the fields of an example, or of a passage of a corpus."""
        counted = {name: line.get(name) or None for name in _COUNTED}
        if demonstration := line.get("demonstration"):
            counted["target"] = demonstration[1]
        if isinstance(path := line.get("columns", {}).get("db_path"), str):
            counted["columns"] = line["columns"] | {"db_path": self._database(path)}
        self._hash.update(json.dumps(counted, sort_keys=True, default=str).encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def digest_of_stored(file: Path, moved_databases: Mapping[str, str]) -> str:
    """Hash the prompts, columns and targets in a file of prepared examples, to tell if runs have the same data.

    The result is cached, since computing it takes a pass over the file. `moved_databases` maps a stored SQLite path to
    where that database is now.
    """
    entry = private_cache("digests") / digest([file_digest(file), _COUNTED])
    if known := read_json(entry):
        return str(known)
    found = ContentDigest(moved_databases)
    has_databases = False
    with file.open("rb") as lines:
        for line in lines:
            found.add(json.loads(line))
            has_databases |= b'"db_path": ' in line
    if not has_databases:  # a database may change while the file of examples stays the same
        remember(entry, str(found))
    return str(found)


def _database_digest(path: str) -> str:
    return file_digest(Path(path)) if Path(path).is_absolute() and Path(path).is_file() else path


class Writer:
    """Writes prepared examples to a folder's JSONL file, and gathers their statistics and digests on the way."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = (folder / EXAMPLES).open("wb")
        self.content = hashlib.sha256()
        self.lengths: Counter[int] = Counter()
        self.parts: Counter[str] = Counter()
        self.highest_token = 0
        self.longest_target = 0  # the most tokens of a gold or a rejected completion
        self.meaning = ContentDigest()
        self.image_counts = ImageStatistics()
        self._images = ImageStore(folder / IMAGES)

    def add(self, split: str, example: Example, part: str = "") -> None:
        """Write one example under `split`. `part` is the name of its dataset in a mixture."""
        self._write({"split": split, **example.stored()})
        self.lengths[len(example.prompt_ids)] += 1
        self._keep_images(example)
        if split == "train":
            self.parts[part] += 1
        self.highest_token = max(self.highest_token, max(example.prompt_ids, default=0))
        if example.demonstration:
            self.longest_target = max(self.longest_target, len(example.demonstration[1]), len(example.rejected_ids))

    def finish(self, corpora: dict[str, list[str]]) -> DatasetStatistics:
        """Write the passages of each text corpus that tools and rewards read, and close the examples' file.

        Then write the dataset's statistics beside it, and return them.
        """
        for name, texts in corpora.items():
            for text in texts:
                self._write({"corpus": name, "text": text})
        self.file.close()
        lengths = [list(pair) for pair in sorted(self.lengths.items())]
        of_the_file = self.content.hexdigest()[:16]
        statistics = DatasetStatistics(lengths, self.highest_token, dict(self.parts), of_the_file, self.image_counts)
        write_json(self.folder / STATISTICS, asdict(statistics))
        return statistics

    def _keep_images(self, example: Example) -> None:
        """Count an example's images, and link their files beside the examples."""
        ids = list(itertools.chain(*example.demonstration)) if example.demonstration else example.prompt_ids
        images = [span.image for span in image_spans(ids)]
        self.image_counts.add(images)
        in_columns = [mark for name in example.image_columns for mark in marks_in(str(example.columns[name]))]
        marks = [*marks_in_messages(example.prompt), *in_columns]
        for digest_of_image in {image.digest for image in images} | {mark.digest for mark in marks}:
            file = example.images and example.images.path_of(digest_of_image)
            if not file:
                raise InputError(f"{example.source} has a text that reads like the mark of an image. Remove it.")
            if not self._images.path_of(digest_of_image):
                self._images.folder.mkdir(exist_ok=True)
                link_or_copy(file, self._images.folder)

    def _write(self, fields: dict[str, Any]) -> None:
        line = json.dumps(fields, default=str).encode() + b"\n"
        self.file.write(line)
        self.content.update(line)
        self.meaning.add(fields)
