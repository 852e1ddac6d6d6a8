"""Tell whether a reward has collapsed, and until when it was healthy."""

import math
from typing import NamedTuple

import numpy as np

from algorithms.health.trends import BLOCKS, MIN_ENTRIES, STANDARD_ERRORS, Numbers, Trend, block_means

HEALTHY_SHARE = 0.8  # of the way from the collapsed level up to the best
FEW_VALUES = 6  # a spread from few values may be too small by chance. This widens it about as Student's t does
BEST_BLOCKS = 4  # the fewest over which the best level is taken, since one lucky step is no level


class Collapse(NamedTuple):
    """A reward's fall from its best level to its latest."""

    fall: Trend
    healthy: int  # how many values came before the last stretch in which the reward was still near its best


class _Levels(NamedTuple):
    """A series smoothed into the means of overlapping stretches, each a tenth of it."""

    means: Numbers
    starts: Numbers  # the index of each stretch's first value
    best: float  # the highest level that it kept for a while
    noise: float  # a difference between that and one of the means that could be chance


def find_collapse(values: Numbers) -> Collapse | None:
    """Return the collapse at the end of a reward's values, or None if they have none."""
    if len(values) < MIN_ENTRIES:
        return None
    means, starts, best, noise = _levels(values)
    first = float(means[0])
    fall = Trend(best, float(means[-1]), noise)
    is_nearly_gone = fall.fell and values.min() >= 0 and fall.end < best / 4  # a reward need not have risen first
    if not (is_given_back(Trend(first, best, noise), fall) or is_nearly_gone):
        return None
    healthy = np.flatnonzero(means >= fall.end + HEALTHY_SHARE * (best - fall.end))
    return Collapse(fall, int(starts[healthy[-1]]))


def is_given_back(rise: Trend, fall: Trend) -> bool:
    """Whether a metric's fall undoes over half of its earlier rise, and both exceed their noise."""
    return rise.rose and fall.fell and fall.end < (rise.start + rise.end) / 2


def before_the_best(values: Numbers) -> int:
    """How many of a reward's values came before its best stretch."""
    if len(values) < MIN_ENTRIES:
        return 0
    levels = _levels(values)
    return int(levels.starts[levels.means.argmax()])


def _levels(values: Numbers) -> _Levels:
    blocks = block_means(values, BLOCKS)
    width = max(2, len(blocks) // 10)
    wide = max(width, min(BEST_BLOCKS, len(blocks) // 2))
    best = float(_moving_means(blocks, wide).max())
    changes = np.sort(np.diff(blocks))[1:]  # without the steepest fall, which may be the collapse itself
    spread = math.hypot(*changes) / math.sqrt(2 * len(changes))
    spread *= 1 + FEW_VALUES / len(values)
    if values.min() >= 0 and values.any():  # a sparse reward's variance grows with its level
        spread *= math.sqrt(max(1, best / values.mean()))
    # One more standard error than for a trend, since the best of many tenths is lucky too.
    noise = (STANDARD_ERRORS + 1) * spread * math.sqrt(1 / width + 1 / wide)
    return _Levels(_moving_means(blocks, width), np.linspace(0, len(values), len(blocks) + 1), best, max(noise, 1e-12))


def _moving_means(values: Numbers, width: int) -> Numbers:
    return np.convolve(values, np.ones(width) / width, "valid")
