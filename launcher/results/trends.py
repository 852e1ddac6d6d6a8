"""Whether a metric moved, or only wobbled."""

import math
from dataclasses import dataclass

import numpy as np

from launcher.results.history import History, Numbers

MIN_ENTRIES = 6
BLOCKS = 40  # neighbouring steps are alike, so a long run is judged by the means of this many stretches
STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Trend:
    start: float
    end: float
    noise: float  # a change up to this size could be chance

    @property
    def rose(self) -> bool:
        return self.end - self.start > self.noise

    @property
    def fell(self) -> bool:
        return self.start - self.end > self.noise

    def __str__(self) -> str:
        return f"from {figure(self.start)} to {figure(self.end)}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def block_means(values: Numbers, most: int) -> Numbers:
    if len(values) <= most:
        return values
    edges = np.linspace(0, len(values), most + 1).astype(int)
    return np.add.reduceat(values, edges[:-1]) / np.diff(edges)


def trend(history: History, name: str) -> Trend | None:
    """The last quarter against the start. None if too little is logged to tell."""
    series = history.get(name)
    if series is None or len(series.values) < MIN_ENTRIES:
        return None
    blocks = block_means(series.values, BLOCKS)
    # The spread of one block, from the steps between neighbours, to which a steady rise adds next to nothing.
    spread = math.hypot(*np.diff(blocks)) / math.sqrt(2 * (len(blocks) - 1))
    end = blocks[-max(2, len(blocks) // 4) :]

    def since(start: Numbers) -> Trend:
        noise = STANDARD_ERRORS * spread * math.sqrt(1 / len(start) + 1 / len(end))
        return Trend(float(start.mean()), float(end.mean()), max(noise, 1e-9 * abs(end.mean()), 1e-12))

    # The first tenth shows a quick rise best, and the first quarter a slow one.
    quick, slow = (since(blocks[: max(2, len(blocks) // part)]) for part in (10, 4))
    return slow if (slow.rose or slow.fell) and not (quick.rose or quick.fell) else quick


def held_out_trend(history: History, name: str) -> Trend | None:
    """The last evaluation against the first, by their confidence intervals."""
    mean, low, high = (history.get(f"eval_{name}{part}") for part in ("", "/ci_low", "/ci_high"))
    if not (mean and low and high) or len(mean.values) < 2:
        return None
    widths = high.values[0] - low.values[0], high.last - low.last
    return Trend(float(mean.values[0]), mean.last, max(math.hypot(*widths) / 2, 1e-12))
