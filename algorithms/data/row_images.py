"""Find a row's images, store them, and put their marks into its prompt. docs/images.md lists the layouts."""

import base64
import binascii
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from algorithms.data.examples import IMAGE_COLUMNS, Example
from algorithms.data.messages import Message, decoded
from algorithms.data.sources import Row
from algorithms.images.marks import Mark
from algorithms.images.store import BadImage, ImageStore, read_image_file
from rewards.columns import normal
from rewards.errors import InputError

PLACE = "<image>"  # where an image goes, in EasyR1's and verl's layouts
NO_IMAGE = f"the prompt has {PLACE}, and the row has no image (to name its column: +dataset.columns.images=NAME)"
_BLOCK_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")
NAMES_AN_IMAGE = re.compile(r"\Adata:image/|\.(png|jpe?g|webp|gif|bmp|tiff?|svg|avif|heic)\Z", re.IGNORECASE)
_URL = re.compile("(https?|file)://", re.IGNORECASE)


@dataclass
class RowImages:
    """Stores the images of a dataset's rows as they are read, and leaves marks in their places."""

    store: ImageStore
    on_file: Callable[[Path], None] = lambda _: None  # told of each image file that a row names
    # By the folder and name of an image column: whether it has held an image, and its first cell that held other text.
    _has_held_images: set[tuple[Path | None, str]] = field(default_factory=set)
    _first_other_cell: dict[tuple[Path | None, str], str] = field(default_factory=dict)

    def stored(self, row: Row) -> tuple[Row, list[Mark]]:
        """The row with marks in place of its images, and the marks of those that have yet to go into its prompt."""
        columns = dict(row.columns)
        unplaced: list[Mark] = []
        for name, value in row.columns.items():
            if normal(name) in IMAGE_COLUMNS and (sources := self._sources_of_cell(row, name)):
                marks = [self._add(source, row) for source in sources]
                columns[name] = [*map(str, marks)] if isinstance(decoded(value), list) else str(marks[0])
                unplaced = unplaced or marks
            elif _image_blocks_in(value):
                columns[name] = [self._with_blocks_as_text(turn, row) for turn in decoded(value)]
        if not unplaced and any(map(_has_an_empty_image_block, row.columns.values())):
            raise InputError(
                f"{row.source}: a message has an image block, and the row has no image for it. Add a column image, or "
                "name yours with +dataset.columns.images=NAME."
            )
        is_blind = not (unplaced or any(map(_image_blocks_in, row.columns.values())))
        for name, value in columns.items():
            if is_blind and _is_binary_image(value):
                raise InputError(f"{row.source}: {unseen_column(name)}")
        return replace(row, columns=without_binary_images(columns)), unplaced

    def _sources_of_cell(self, row: Row, name: str) -> list[Any]:
        """The images in a cell of an image column. Raises InputError if the column mixes images with other text."""
        column = (row.folder, name)
        sources = _sources_in(row.columns[name])
        is_image = any(_is_an_image(source, row.folder) for source in sources)
        if is_image:
            self._has_held_images.add(column)
        elif sources:  # as the name of a container image is
            self._first_other_cell.setdefault(column, f"{row.source}: the image {sources[0]:.200}")
        if column in self._has_held_images and (other := self._first_other_cell.get(column)):
            raise InputError(f"{other} does not exist. Give its path, or leave the cell empty.")
        return sources if is_image else []

    def _with_blocks_as_text(self, turn: Any, row: Row) -> Any:
        """A message whose image blocks have become marks, or `PLACE` where a block names no image of its own."""

        def as_text(block: Any) -> Any:
            if not _is_image_block(block):
                return block
            source = _source_of(block)
            return {"type": "text", "text": PLACE if source is None else str(self._add(source, row))}

        has_blocks = isinstance(turn, dict) and isinstance(turn.get("content"), list)
        return turn | {"content": [*map(as_text, turn["content"])]} if has_blocks else turn

    def _add(self, source: Any, row: Row) -> Mark:
        named = f" {source:.200}" if isinstance(source, str) and not source.startswith("data:") else ""
        try:
            return self.store.add(self._content(source, row) if isinstance(source, str) else source)
        except BadImage as error:
            raise InputError(f"{row.source}: the image{named} {error}") from None

    def _content(self, source: str, row: Row) -> bytes:
        """The bytes of the image that a data URL holds, or a path names."""
        if source.startswith("data:"):
            try:
                return base64.b64decode(source.partition(",")[2])
            except (binascii.Error, ValueError):
                raise BadImage("is a data URL whose base64 is broken. Write it again.") from None
        if re.match("https?://", source, re.IGNORECASE):
            raise BadImage("is a URL, and none is fetched. Download the images, and give their paths.")
        file = _file_named(source, row.folder)
        self.on_file(file)
        return read_image_file(file)


def unseen_column(name: str) -> str:
    """The message for a column of images under a name that does not show them to the model."""
    return (
        f"the column {name} holds images, which the model would not see. Show them with +dataset.columns.images={name},"
        f" or leave them out with +dataset.columns.{normal(name)}="
    )


def without_places_for_images(cell: Any) -> Any:
    """A cell without its image blocks and each `PLACE`, for a run that trains on a dataset's text alone."""
    if _image_blocks_in(cell):
        cell = decoded(cell)
    if isinstance(cell, dict):
        return {key: without_places_for_images(value) for key, value in cell.items()}
    if isinstance(cell, list):
        return [without_places_for_images(item) for item in cell if not _is_image_block(item)]
    return cell.replace(PLACE, "") if isinstance(cell, str) else cell


def without_binary_images(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns without those that still hold images' bytes, which no prompt shows and no stored text could hold."""
    return {name: value for name, value in columns.items() if not _is_binary_image(value)}


def place_images(example: Example, marks: list[Mark]) -> None:
    """Put a row's images into its example: each at a `PLACE`, or else all before the first user message's text."""
    found = example.conversation
    if isinstance(example.prompt, str):
        turns: list[Message] = [{"role": "user", "content": example.prompt}]
    else:
        turns = [*example.prompt, *found.gold, *found.later]
    places = sum(turn["content"].count(PLACE) for turn in turns if _may_hold_images(turn))
    if not marks:
        found.doubts += [NO_IMAGE] if places else []
        return
    if places not in (0, len(marks)):
        raise InputError(
            f"{example.source} has {len(marks)} image(s), and its prompt has places for {places}. Give it one {PLACE} "
            "for each, or none to put them all first."
        )
    following = map(str, marks)
    if places:
        turns = [_filled(turn, following) if _may_hold_images(turn) else turn for turn in turns]
    else:
        shown = "".join(turn["content"] for turn in turns if _may_hold_images(turn))  # by a block, or by the template
        absent = "".join(mark for mark in following if mark not in shown)
        first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
        turns = [turn | {"content": absent + (turn["content"] or "")} if turn is first else turn for turn in turns]
    if isinstance(example.prompt, str):
        example.prompt = turns[0]["content"]
        return
    answer = len(example.prompt)
    later = answer + len(found.gold)
    example.prompt = turns[:answer]
    found.gold = turns[answer:later]
    found.later = turns[later:]


def _file_named(path: str, folder: Path | None) -> Path:
    """The image file at a row's path, which starts from `folder`. Without one, the row is from the Hub."""
    if folder is None:
        from huggingface_hub import constants

        downloaded = Path(os.path.normpath(path))
        if any(map(downloaded.is_relative_to, (constants.HF_HOME, constants.HF_HUB_CACHE))) and _is_file(downloaded):
            return downloaded
        raise BadImage("is a path in a Hub dataset, which may not name other files here. Download the dataset first.")
    for spelling in (path.removeprefix("file://"), path.replace("\\", "/")):  # the second as Windows writes it
        if _is_file(folder / spelling):
            return folder / spelling
    raise BadImage(f"does not exist. Give its path from {folder}, the data file's folder.")


def _may_hold_images(turn: Message) -> bool:
    return turn["role"] != "assistant" and isinstance(turn["content"], str)


def _filled(turn: Message, marks: Iterator[str]) -> Message:
    return turn | {"content": re.sub(PLACE, lambda _: next(marks), turn["content"])}


def _sources_in(cell: Any) -> list[Any]:
    """The bytes, PIL images and texts in a cell of an image column."""
    value = decoded(cell)
    return [source for item in (value if isinstance(value, list) else [value]) if (source := _source_of(item))]


def _is_an_image(source: Any, folder: Path | None) -> bool:
    if not isinstance(source, str):
        return True
    return bool(NAMES_AN_IMAGE.search(source) or _URL.match(source) or (folder and _is_file(folder / source)))


def _source_of(item: Any) -> Any:
    """The bytes, PIL image, path or URL in a value, or in an object such as `datasets` stores. None without one."""
    if isinstance(item, dict):
        return next(filter(None, (_source_of(item.get(key)) for key in _SOURCE_KEYS)), None)
    if isinstance(item, str):
        return item.strip() or None
    return item if isinstance(item, bytes | Image.Image) else None


def _is_image_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in _BLOCK_TYPES


def _image_blocks_in(cell: Any) -> list[dict[str, Any]]:
    """The blocks of type image in a cell that holds messages."""
    turns = decoded(cell) if not isinstance(cell, str) or "image" in cell else None
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict)) if isinstance(turns, list) else ()
    return [block for content in contents if isinstance(content, list) for block in content if _is_image_block(block)]


def _has_an_empty_image_block(cell: Any) -> bool:
    return any(_source_of(block) is None for block in _image_blocks_in(cell))


def _is_binary_image(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, Image.Image) or (isinstance(first, dict) and first.keys() == {"bytes", "path"})


def _is_file(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):  # a text that is too long for a name, or holds a null
        return path.is_file()
    return False
