"""Read a run's completions.jsonl or eval_completions.jsonl, a line at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def parse_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    """Yield the completion row in each JSON line, skipping other lines. NaN and infinity become None."""
    for line in lines:
        try:
            row = json.loads(line, parse_constant=lambda _: None)
        except ValueError:  # the line that a seek landed in, or one that is being written
            continue
        if isinstance(row, dict) and row.keys() >= {"step", "source", "prompt", "completion"}:
            yield row


def read_rows(file: Path, step: int | None = None) -> Iterator[Row]:
    """Yield all rows of a completions log, or only those of `step`. A missing file yields nothing."""
    if file.exists():
        with file.open("rb") as lines:
            start = b"" if step is None else b'{"step": %d,' % step
            yield from parse_rows(line for line in lines if line.startswith(start))


def last_rows(file: Path) -> list[Row]:
    """The rows in the last megabyte of a completions log. A missing file has none."""
    if not file.exists():
        return []
    with file.open("rb") as lines:
        lines.seek(max(0, file.stat().st_size - 2**20))
        return list(parse_rows(lines))


def prompt_of(row: Row) -> str:
    """Return a row's prompt as text. A chat prompt becomes one `[role] content` paragraph for each message."""
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"[{message.get('role')}] {message.get('content')}" for message in prompt)


def turns_of(row: Row) -> list[list[str]]:
    """Return the role, the text and a note of each message after the prompt. The text has reasoning and tool calls.

    The note of a model's turn gives its reward, and says if the context was rewritten before it. The list is empty for
    a single-turn completion.
    """
    notes = {at: _note_on(row, turn) for turn, at in enumerate(row.get("turn_messages") or ())}
    turns = []
    for at, message in enumerate(row.get("messages") or ()):
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        lines = [message.get("reasoning_content") or message.get("thinking"), message.get("content")]
        lines += [f"{call.get('name')}({json.dumps(call.get('arguments'), ensure_ascii=False)})" for call in calls]
        turns.append([str(message.get("role")), "\n".join(map(str, filter(None, lines))), notes.get(at, "")])
    return turns


def _note_on(row: Row, turn: int) -> str:
    facts = ["after a rewritten context"] if turn in row.get("rewritten_before", ()) else []
    if (rewards := row.get("turn_rewards")) and rewards[turn] is not None:
        facts.append(f"reward {rewards[turn]:.3g}")
    return ", ".join(facts)
