"""Tell whether a series of values rose or fell, or only varied within its noise."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MIN_ENTRIES = 6
BLOCKS = 40  # neighbouring steps are alike, so a long run is judged by the means of this many stretches
STANDARD_ERRORS = 3

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Trend:
    """A metric's change from a start value to an end value, with the noise that a real change must exceed."""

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
    """Format a number for a sentence: whole and with commas from 100 to 1e9, otherwise to three significant digits."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def block_means(values: Numbers, most: int) -> Numbers:
    """Downsample values to the means of `most` nearly equal stretches. Shorter input is returned unchanged."""
    if len(values) <= most:
        return values
    edges = np.linspace(0, len(values), most + 1).astype(int)
    return np.add.reduceat(values, edges[:-1]) / np.diff(edges)


def trend_of(values: Numbers) -> Trend | None:
    """Return the trend from the start of a metric's values to their last quarter. None if there are too few."""
    if len(values) < MIN_ENTRIES:
        return None
    blocks = block_means(values, BLOCKS)
    spread = noise_of(blocks)
    end = blocks[-max(2, len(blocks) // 4) :]

    def since(start: Numbers) -> Trend:
        noise = STANDARD_ERRORS * spread * math.sqrt(1 / len(start) + 1 / len(end))
        return Trend(float(start.mean()), float(end.mean()), max(noise, 1e-9 * abs(end.mean()), 1e-12))

    # The first tenth shows a quick rise best, and the first quarter a slow one.
    quick = since(blocks[: max(2, len(blocks) // 10)])
    slow = since(blocks[: max(2, len(blocks) // 4)])
    return slow if (slow.rose or slow.fell) and not (quick.rose or quick.fell) else quick


def noise_of(blocks: Numbers) -> float:
    """Estimate the noise, as a standard deviation, in a metric's means over consecutive blocks of steps.

    It uses the differences between neighbouring blocks, so a steady rise adds next to nothing.
    """
    return math.hypot(*np.diff(blocks)) / math.sqrt(2 * (len(blocks) - 1))
