"""Tell whether a logged metric rose, fell or collapsed over a run, in training or on held-out prompts."""

import math

from algorithms.health.collapse import find_collapse, is_given_back
from algorithms.health.trends import Trend, trend_of
from launcher.results.history import History


def trend(history: History, name: str) -> Trend | None:
    """Return a metric's trend from the start of the run to its last quarter. None if too little is logged."""
    series = history.get(name)
    return trend_of(series.values) if series else None


def collapse(history: History, name: str) -> Trend | None:
    """Return a metric's fall from its best level to its last, if that is a collapse. Otherwise None."""
    series = history.get(name)
    found = find_collapse(series.values) if series else None
    return found.fall if found else None


def held_out_trend(history: History, name: str) -> Trend | None:
    """Return the trend of `eval_<name>` from the first evaluation to the last. None if too little is logged.

    The noise comes from the logged confidence intervals. Other trainers log none, so their runs need more evaluations.
    """
    return _between_evaluations(history, name, 0, -1) or trend(history, f"eval_{name}")


def held_out_collapse(history: History, name: str) -> Trend | None:
    """Return the fall of `eval_<name>` from its best evaluation to its last, if it lost over half of its earlier rise.

    Otherwise returns None.
    """
    mean = history.get(f"eval_{name}")
    best = int(mean.values.argmax()) if mean else 0
    up = _between_evaluations(history, name, 0, best)
    down = _between_evaluations(history, name, best, -1)
    if not (up and down):
        return collapse(history, f"eval_{name}")
    return down if is_given_back(up, down) else None


def _between_evaluations(history: History, name: str, first: int, second: int) -> Trend | None:
    """Return the change in `eval_<name>` between the evaluations at indices `first` and `second`, with its noise.

    Returns None unless there are at least two evaluations, all logged with confidence intervals.
    """
    mean, low, high = (history.get(f"eval_{name}{part}") for part in ("", "/ci_low", "/ci_high"))
    if not (mean and low and high and 2 <= len(mean.values) == len(low.values) == len(high.values)):
        return None
    widths = (high.values[at] - low.values[at] for at in (first, second))
    return Trend(float(mean.values[first]), float(mean.values[second]), max(math.hypot(*widths) / 2, 1e-12))
