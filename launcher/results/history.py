"""Read a trainer_state.json, from this or any other trainer, into one series of numbers for each metric."""

import contextlib
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from algorithms.data.files.lines import read_text
from algorithms.health.trends import Numbers
from rewards.errors import InputError

MAX_BYTES = 2**30
OLD_NAMES = {  # metric names from TRL's GRPO and PPO trainers, and the names used here
    "completion_length": "completions/mean_length",
    "clipped_completions_ratio": "completions/clipped_ratio",
    "objective/scores": "reward",
    "env/reward_mean": "reward",
    "policy/entropy_avg": "entropy",
}
_OLD_REWARD_PART = re.compile(r"rewards/(?!(chosen|rejected|accuracies|margins)$)[^/]+")  # excludes DPO's metrics


@dataclass(frozen=True)
class Series:
    """The logged values of one metric, with the step of each value."""

    steps: Numbers  # strictly increasing
    values: Numbers  # all finite; never empty

    @property
    def last(self) -> float:
        return float(self.values[-1])

    def recent(self, share: float = 0.1) -> float:
        """Return the mean of the most recent values. `share` is the fraction of all values to average."""
        return float(self.values[-math.ceil(share * len(self.values)) :].mean())


@dataclass
class History:
    """All metrics that one run has logged, as a series for each metric name."""

    step: int = 0  # the last step that the run has reached
    series: dict[str, Series] = field(default_factory=dict)
    not_finite: dict[str, list[int]] = field(default_factory=dict)  # the steps at which a metric was NaN or infinite
    renamed: dict[str, str] = field(default_factory=dict)  # from an old metric name in the file to the name used here

    def get(self, name: str) -> Series | None:
        """Return a metric's series by its current or its old name, or None if the metric has no finite value."""
        return self.series.get(self.renamed.get(name, name))

    @property
    def names(self) -> set[str]:
        return {*self.series, *self.renamed}

    def until(self, step: int) -> "History":
        """Return the history up to and including `step`, without the record of non-finite values."""
        return History(min(step, self.step), self._series_between(-math.inf, step), renamed=self.renamed)

    def after(self, step: int) -> "History":
        """Return the history with each series cut to the steps after `step`."""
        return replace(self, series=self._series_between(step, math.inf))

    def onwards_from(self, step: int) -> "History":
        """Return the history in which each series begins with its last value up to `step`."""
        firsts = {name: max(np.searchsorted(one.steps, step, "right") - 1, 0) for name, one in self.series.items()}
        cut = {name: Series(one.steps[firsts[name] :], one.values[firsts[name] :]) for name, one in self.series.items()}
        return replace(self, series=cut)

    def _series_between(self, after: float, until: float) -> dict[str, Series]:
        kept = {name: (one, (after < one.steps) & (one.steps <= until)) for name, one in self.series.items()}
        return {name: Series(one.steps[at], one.values[at]) for name, (one, at) in kept.items() if at.any()}

    def level(self, name: str) -> float | None:
        """Return a metric's final value, or None if the metric is not logged or ended as NaN or infinite.

        A held-out metric gives its last evaluation, and `eval_objective` its best. A training metric gives the mean of
        its last tenth, because one step is a noisy sample.
        """
        series = self.get(name)
        if series is None or max(self.not_finite.get(self.renamed.get(name, name), [0])) > series.steps[-1]:
            return None  # never logged, or diverged after its last finite value
        if name == "eval_objective":  # eval.best keeps the best checkpoint, and step 0 is not a candidate
            return float(max(series.values[series.steps > 0], default=series.last))
        return series.last if name.startswith("eval_") else series.recent()


def read_history(file: Path) -> History:
    """Read the `log_history` of a trainer_state.json. Raises InputError if the file is malformed or too large."""
    state = _parse(file)
    entries = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(entries, list):
        raise InputError(f"{file} has no log_history. Name a trainer_state.json, or a folder that holds one.")
    # Entries with the same keys are converted as one matrix, which is many times faster than a value at a time.
    alike = defaultdict(list)
    for number, entry in enumerate(entries):
        if not isinstance(entry, dict) or type(entry.get("step")) not in (int, float) or not 0 <= entry["step"] < 1e15:
            raise InputError(
                f"{file}: entry {number + 1} of log_history has no number under step. Repair or remove that entry."
            )
        alike[tuple(entry)].append(number)

    history = History()
    pieces = defaultdict(list)
    for names, numbers in alike.items():
        columns = dict(zip(names, _matrix([entries[number] for number in numbers]).T.copy(), strict=True))
        steps = columns.pop("step")
        positions = np.array(numbers)
        history.step = max(history.step, int(steps.max()))
        for name, values in columns.items():
            finite = np.isfinite(values)
            if broken := [int(steps[at]) for at in np.flatnonzero(~finite) if _says_nan(entries[numbers[at]][name])]:
                today = _todays_name(name)
                history.not_finite[today] = sorted(history.not_finite.get(today, []) + broken)
            if finite.any():
                piece = (positions, steps, values)
                pieces[name].append(piece if finite.all() else tuple(column[finite] for column in piece))
    for name, parts in pieces.items():
        today = _todays_name(name)
        if today != name and today not in pieces:
            history.renamed[name] = today
        history.series[today if name in history.renamed else name] = _in_order(parts)
    if type(state.get("global_step")) is int:
        history.step = max(history.step, state["global_step"])
    return history


def _parse(file: Path) -> Any:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES >> 30} GB. Check that it is a trainer_state.json.")
    with contextlib.suppress(orjson.JSONDecodeError):
        return orjson.loads(file.read_bytes())
    # Python writes NaN and Infinity, which strict JSON forbids. A pasted file may also have a Markdown code fence,
    # or table bars around its lines.
    text = read_text(file).strip().removeprefix("```json").strip("`")
    if text.lstrip().startswith("|"):
        text = "\n".join(line.strip().removeprefix("|").removesuffix("|") for line in text.split("\n"))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error!s:.100}). If it was cut short, copy it again.") from error


def _matrix(entries: list[dict[str, Any]]) -> Numbers:
    """Convert log entries with the same keys to an [entries, keys] matrix, with NaN for non-numeric values."""
    rows = [list(entry.values()) for entry in entries]
    try:
        return np.array(rows, dtype=float)
    except (ValueError, TypeError, OverflowError):
        return np.array([[_number(value) for value in row] for row in rows])


def _number(value: Any) -> float:
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return math.nan


def _says_nan(value: Any) -> bool:
    """Whether a logged value that gave no finite number is NaN or infinite, rather than text or null."""
    return isinstance(value, float) or value in ("NaN", "nan", "Infinity", "inf", "-Infinity", "-inf")


def _in_order(parts: list[tuple[Any, ...]]) -> Series:
    """Join a metric's (log positions, steps, values) parts into one series that is sorted by step.

    If a step was logged twice, as after a careless resume, the later entry wins.
    """
    positions, steps, values = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    if not (np.diff(steps) > 0).all():
        order = np.lexsort((positions, steps))
        order = order[np.append(np.diff(steps[order]) > 0, True)]
        steps, values = steps[order], values[order]
    return Series(steps, values)


def _todays_name(name: str) -> str:
    """Return the name used here for a metric that may have an older TRL name. An `eval_` prefix is kept."""
    bare = name.removeprefix("eval_")
    today = f"{bare}/mean" if _OLD_REWARD_PART.fullmatch(bare) else OLD_NAMES.get(bare, bare)
    return name.removesuffix(bare) + today
