"""Sample groups of completions from all along a run for the report, without reading gigabytes of logs in full."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from algorithms.images.store import ImageStore
from algorithms.system.run_folder import COMPLETIONS, EVAL_COMPLETIONS
from launcher.results.logged_completions import Row, parse_rows, prompt_of, turns_of
from launcher.results.report.images import thumbnails

MAX_CHARACTERS = 6_000  # shown of one prompt, completion or message
MAX_TURNS = 40  # messages shown of one episode
# A log is read whole if it is at most this many times its byte budget. The log repeats each prompt; the page does not.
READ_WHOLE = 8

Group = dict[str, Any]


def sample_groups(
    folder: Path, room: int, encode: Callable[[Any], str], images: ImageStore
) -> tuple[list[Group], bool]:
    """Sample a run's logged completions, grouped by prompt and step. Also returns whether that is all of them.

    The groups take at most `room` bytes once serialised by `encode`. Held-out completions get up to a quarter of that.
    """
    kept: list[Group] = []
    complete = True
    for name, share in ((EVAL_COMPLETIONS, 0.25), (COMPLETIONS, 1.0)):
        if not (folder / name).exists():
            continue
        allowed = share * room
        size = (folder / name).stat().st_size
        with (folder / name).open("rb") as file:
            is_small = size <= READ_WHOLE * allowed
            complete &= is_small
            for group in _spread_out(list(_groups(file))) if is_small else _probe(file, size):
                group["heldOut"] = name == EVAL_COMPLETIONS
                texts = [
                    group["prompt"],
                    *(text for answer in group["answers"] for _, text, _ in answer.get("turns", ())),
                ]
                if shown := thumbnails(texts, images):
                    group["images"] = shown
                if (cost := len(encode(group)) + 1) > allowed:
                    complete = False
                    break
                kept.append(group)
                allowed -= cost
                room -= cost
    return sorted(kept, key=lambda group: (group["step"], group["heldOut"], group["group"] or 0)), complete


def _positions() -> Iterator[float]:
    """Yield fractions without end: 1, 0, 1/2, 3/4, 1/4 and so on, so that any prefix is spread evenly over [0, 1]."""
    yield from (1.0, 0.0)
    for depth in itertools.count(1):
        yield from (odd / 2**depth for odd in range(2**depth - 1, 0, -2))


def _spread_out(groups: list[Group]) -> Iterator[Group]:
    """Return the groups reordered so that any prefix is spread evenly over the run."""
    positions = itertools.islice(_positions(), 2 * len(groups))
    return (groups[at] for at in dict.fromkeys(round(position * (len(groups) - 1)) for position in positions))


def _probe(file: BinaryIO, size: int) -> Iterator[Group]:
    """Sample a large completions log of `size` bytes, yielding one prompt's completions from each of many offsets.

    The offsets are evenly spread. No group is yielded twice, and sampling stops when most seeks find repeats.
    """
    seen: set[object] = set()
    for tried, position in enumerate(_positions()):
        if tried > 2 * len(seen) + 8:  # mostly repeats by now
            return
        file.seek(int(0.995 * position * size))
        # A seek lands inside a group, so the next group is the first whole one.
        skipped = 1 if position > 0 else 0
        for group in itertools.islice(_groups(file), skipped, skipped + 1):
            if (key := (group["step"], group["group"], group["source"])) not in seen:
                seen.add(key)
                yield group


def _groups(file: BinaryIO) -> Iterator[Group]:
    """Yield each prompt with its completions at one step, as data for the HTML report.

    The completions log is read from the file's current position.
    """
    for (step, group, source), found in itertools.groupby(
        parse_rows(file), lambda r: (r["step"], r.get("group"), r["source"])
    ):
        rows = list(found)
        prompt = prompt_of(rows[0])
        answers = [
            {key: row.get(key) for key in ("reward", "advantage", "rewards", "truncated", "error")}
            | {"text": _clipped(row["completion"])}
            | ({"text": "", "turns": _turns(row)} if row.get("messages") else {})
            for row in rows
        ]
        yield {"step": step, "group": group, "source": source, "prompt": _clipped(prompt), "answers": answers}


def _turns(row: Row) -> list[list[str]]:
    """Return the role, clipped text and note of each message in an episode. A long one loses its middle messages."""
    turns = [[role, _clipped(text), note] for role, text, note in turns_of(row)]
    if len(turns) > MAX_TURNS:
        turns[MAX_TURNS // 2 : -MAX_TURNS // 2] = [["", f"[{len(turns) - MAX_TURNS:,} messages are left out]", ""]]
    return turns


def _clipped(text: str) -> str:
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"
