"""Downsample metric curves to what the report page can hold. A long curve becomes the means of equal stretches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from algorithms.health.trends import block_means
from launcher.results.history import History

POINTS = 450_000  # the budget for all curves together, at about 9 bytes a point
MAX_POINTS = 2_000  # the limit for one curve
LEADING_SHARE = 4  # the curves that are shown first get this many times the points
LEADING = (
    *("reward", "eval_reward", "kl", "entropy", "completions/mean_length", "completions/clipped_ratio"),
    *("frac_reward_zero_std", "grad_norm", "loss", "eval_loss"),
)


def leading_metrics(histories: Sequence[History], of_objective: Sequence[str]) -> list[str]:
    """Return up to nine logged metrics that the report shows first: the objective's metrics, then `LEADING`."""
    logged = {name for history in histories for name in history.series}
    renamed = {old: new for history in histories for old, new in history.renamed.items()}
    first = [renamed.get(name, name) for name in of_objective]
    return [name for name in dict.fromkeys([*first, *LEADING]) if name in logged][:9]


def points_per_curve(histories: Sequence[History], leading: Sequence[str]) -> Callable[[str], int]:
    """Return a function from a metric's name to the number of points that each of its curves may have.

    All curves share one budget, and short curves leave their unused points to longer ones.
    """
    curves = [
        (len(series.values), LEADING_SHARE if name in leading else 1)
        for history in histories
        for name, series in history.series.items()
    ]
    lengths, shares = np.array(curves).reshape(-1, 2).T
    base = MAX_POINTS
    while base > 2 and np.minimum(lengths, np.minimum(base * shares, MAX_POINTS)).sum() > POINTS:
        base = int(0.9 * base)
    return lambda name: min(base * (LEADING_SHARE if name in leading else 1), MAX_POINTS)


def curves_of(history: History, points: Callable[[str], int]) -> dict[str, Any]:
    """Return a run's downsampled curves and their step axes, as data for the report page.

    Most metrics are logged at the same steps, so each axis is stored once and a curve holds its axis's index.
    """
    axes: dict[tuple[int, ...], int] = {}
    curves = {}
    for name, series in history.series.items():
        steps = tuple(block_means(series.steps, points(name)).round().astype(int).tolist())
        values = block_means(series.values.clip(-1e300, 1e300), points(name)).tolist()
        curves[name] = {
            "axis": axes.setdefault(steps, len(axes)),
            "values": [float(f"{value:.5g}") for value in values],
            "thinned": len(values) < len(series.values),
        }
    return {"axes": list(axes), "curves": curves}
