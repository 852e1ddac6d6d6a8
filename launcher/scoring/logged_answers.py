"""Read a run's logged completions as rewards take them, with their rows' columns from the run's stored examples."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from algorithms.data.examples import Example
from algorithms.data.stored import Splits
from algorithms.turn_rewards import COMPONENT
from launcher.results.logged_completions import Row, read_rows
from launcher.runs.run import Run
from launcher.scoring.scorer import TokensOnDemand
from rewards.errors import InputError
from rewards.rubric import Answer, Played

MOST_ROWS = 5000


def sample_of_rows(file: Path, step: int | None) -> tuple[list[Row], int]:
    """The logged completions to score, and how many the log has. Of a long log, evenly spaced whole steps are taken."""
    steps = [row["step"] for row in read_rows(file, step)]
    distinct = list(dict.fromkeys(steps))
    chosen = set(distinct[:: -(len(steps) // MOST_ROWS + 1)])
    return [row for row in read_rows(file, step) if row["step"] in chosen], len(steps)


def examples_of(rows: Sequence[Row], run: Run) -> list[Example]:
    """The stored example that each logged completion answers. `run` must come from `followed`."""
    file = run.shared / run.record.examples
    if not file.exists():
        raise InputError(f"{file} is gone, and holds the columns of the run's rows. Give its launch command again.")
    wanted = {row["source"] for row in rows}
    found: dict[str, list[Example]] = {}
    for owner in _with_its_parents(run):
        own: dict[str, list[Example]] = {}
        for example in Splits.read(owner.shared / owner.record.examples).everything:
            if example.source in wanted:
                own.setdefault(example.source, []).append(_with_its_database_followed(example, run))
        found = {source: found.get(source, []) + own.get(source, []) for source in wanted}
    if lost := [row["source"] for row in rows if not found[row["source"]]]:
        raise InputError(f"The run's examples lack {lost[0]}, which its log names. Choose other steps with --step.")
    return [_asked_as(row, found[row["source"]]) for row in rows]


def answer_of(row: Row, example: Example, tokenizer: Callable[[], Any]) -> Answer:
    """One logged completion as a reward takes it. An environment's own reward keeps its logged value."""
    messages = row.get("messages")
    text = row["completion"]
    if messages:
        text = next((one.get("content") or "" for one in reversed(messages) if one.get("role") == "assistant"), "")
    is_played = messages or COMPONENT in row["rewards"]
    return Answer(
        prompt=row["prompt"],
        text=text,
        token_ids=TokensOnDemand(text, tokenizer),
        columns=example.user_columns,
        transcript=row["completion"],
        opening=example.opening,
        played=Played(messages, None, row["rewards"].get(COMPONENT)) if is_played else None,
        is_cut_off=bool(row["truncated"]),
    )


def steps_of(rows: Sequence[Row]) -> list[range]:
    """The indices of each step's rows."""
    edges = itertools.accumulate(len(list(own)) for _, own in itertools.groupby(rows, lambda row: row["step"]))
    return list(itertools.starmap(range, itertools.pairwise([0, *edges])))


def _with_its_parents(run: Run) -> list[Run]:
    """A run and, if it is a branch with other data, the runs whose steps its log begins with."""
    parent = run.branched_from
    parents = _with_its_parents(parent) if parent else []
    return [run, *(one for one in parents if one.record.examples != run.record.examples)]


def _with_its_database_followed(example: Example, run: Run) -> Example:
    path = example.columns.get("db_path")
    if isinstance(path, str) and path in run.moved_databases:
        return replace(example, columns=example.columns | {"db_path": run.moved_databases[path]})
    return example


def _asked_as(row: Row, candidates: list[Example]) -> Example:
    """Of the examples from one line of data, the one with the row's prompt. An environment may have added to it."""
    return next((one for one in candidates if one.prompt == row["prompt"]), candidates[0])
