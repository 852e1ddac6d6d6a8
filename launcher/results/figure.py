"""Draw a figure for a paper: a panel for each metric, a line for each ranking row, and a band for its seeds."""

import functools
import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from algorithms.health.trends import Numbers
from launcher.results.checkpoint_curves import is_evaluation
from launcher.results.cost import hours_until
from launcher.results.headings import heading_of
from launcher.results.loading import RunResult
from launcher.results.ranking import RankedRow, Ranking
from launcher.terminal import printable
from rewards.errors import InputError

AXES = {"steps": "Step", "tokens": "Tokens", "hours": "Hours", "gpu-hours": "GPU-hours"}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe-Ito palette
DASHES = ("-", "--", "-.", ":")  # so that lines can be told apart in greyscale
MAX_LINES = 14
MAX_PANELS = 12
MAX_POINTS = 400
COLUMN_INCHES = 3.3
PAGE_INCHES = 6.75
PANEL_HEIGHT = 2.0
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "text.parse_math": False,  # a $ in a name does not start a formula
    "pdf.fonttype": 42,  # many venues reject Type 3 fonts
    "svg.hashsalt": "rl-launch",  # the same runs give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
}


class Curve(NamedTuple):
    """One line of a figure: a metric's mean and standard deviation over seeds at each x position."""

    x: Numbers
    mean: Numbers
    deviation: Numbers | None  # None for a single seed


def draw(ranking: Ranking, metrics: Sequence[str], axis: str, form: str) -> bytes:
    """Plot each metric against `axis`, a key of `AXES`, and return the file's bytes. `form` is pdf, svg or png."""
    rows = [row for row in ranking.rows if any(one.history.get(name) for one in row.members for name in metrics)]
    if not rows:
        raise InputError("These runs have logged nothing to plot yet. Wait for a step, or name others.")
    if len(rows) > MAX_LINES or len(metrics) > MAX_PANELS:
        raise InputError(
            f"A figure takes {MAX_LINES} lines and {MAX_PANELS} panels, and this has {len(rows)} and {len(metrics)}. "
            "Name fewer runs or metrics, or use launch report."
        )
    rows.sort(key=lambda row: min(one.status.run.record.created if one.status else "" for one in row.members))
    columns = min(len(metrics), 2 if len(metrics) == 4 else 3)
    width = COLUMN_INCHES if columns == 1 else PAGE_INCHES
    lines = math.ceil(len(metrics) / columns)
    labels = [printable(" ".join(ranking.label(row).split()))[:60] for row in rows]
    across = max(1, min(len(rows), int(width / (0.55 + 0.07 * max(map(len, labels))))))
    with matplotlib.rc_context(matplotlib.rcParamsDefault | STYLE):
        figure = Figure((width, PANEL_HEIGHT * lines + 0.18 * math.ceil(len(rows) / across)), layout="constrained")
        handles: dict[int, Any] = {}
        for number, metric in enumerate(metrics, 1):
            handles |= _panel(figure.add_subplot(lines, columns, number), rows, metric, axis)
        figure.legend([handles[at] for at in range(len(rows))], labels, loc="outside upper center", ncols=across)
        undated: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
        file = io.BytesIO()
        figure.savefig(file, format=form, dpi=300, metadata=undated[form])
    return file.getvalue()


def _panel(panel: Any, rows: Sequence[RankedRow], metric: str, axis: str) -> dict[int, Any]:
    """Plot one metric of all rows on a panel. Return the drawn lines by row index, for the legend."""
    lines = {}
    for at, row in enumerate(rows):
        if curve := curve_of(row, metric, axis, [one for other in rows for one in other.members]):
            colour = COLOURS[at % len(COLOURS)]
            marker = "o" if len(curve.x) <= 20 else ""
            [lines[at]] = panel.plot(curve.x, curve.mean, DASHES[at % len(DASHES)], color=colour, marker=marker, ms=2.5)
            if curve.deviation is not None:
                low = curve.mean - curve.deviation
                high = curve.mean + curve.deviation
                panel.fill_between(curve.x, low, high, color=colour, alpha=0.18, linewidth=0)
    panel.set(xlabel=AXES[axis], ylabel=printable(heading_of(metric)))
    panel.grid(alpha=0.25, linewidth=0.5)
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=axis in ("steps", "tokens"), steps=[1, 2, 5, 10]))
    if axis == "tokens":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    return lines


def curve_of(row: RankedRow, metric: str, axis: str, drawn: Sequence[RunResult] = ()) -> Curve | None:
    """Return a row's curve for a metric, averaged over seeds at the steps that all have logged. None without any.

    A long curve is downsampled to means over equal stretches. A branch of one of the `drawn` runs begins on its line.
    """
    found = {one: series for one in row.members if (series := one.history_to_draw(drawn).get(metric))}
    if not found:
        return None
    steps = functools.reduce(np.intersect1d, (series.steps for series in found.values()))
    if not len(steps):
        return None
    values = np.array([series.values[np.searchsorted(series.steps, steps)] for series in found.values()])
    x = np.mean([_position(steps, one, axis) for one in found], axis=0)
    stretches = np.array_split(np.vstack([x, values]), min(len(steps), MAX_POINTS), axis=1)
    x, *seeds = np.array([stretch.mean(1) for stretch in stretches]).T
    return Curve(x, np.mean(seeds, axis=0), np.std(seeds, axis=0, ddof=1) if len(seeds) > 1 else None)


def _position(steps: Numbers, result: RunResult, axis: str) -> Numbers:
    """Convert a run's steps to positions on the x axis: steps, tokens, hours or GPU-hours."""
    if axis == "steps":
        return steps
    if is_evaluation(result):
        raise InputError(f"{result.name} is an evaluation, which knows only its model's step. Plot against steps.")
    if axis == "tokens":
        if not (tokens := result.history.get("num_tokens") or result.history.get("num_input_tokens_seen")):
            raise InputError(f"{result.name} has logged no num_tokens. Plot against steps.")
        return np.interp(steps, np.append(0, tokens.steps), np.append(0, tokens.values))
    hours = hours_until(steps, result, of_gpus=axis == "gpu-hours")
    if hours is None or (steps.any() and not hours.any()):
        raise InputError(
            f"{result.name} has logged no {AXES[axis]}, as a run on CPUs has none of GPUs. Try -x hours or steps."
        )
    return hours
