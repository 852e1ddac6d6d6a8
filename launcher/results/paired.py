"""The 95% confidence interval of the difference between two groups of runs that answered the same prompts.

There are two sources of randomness: which prompts were held out, and which seeds were trained. An analysis of variance
of the seeds-by-prompts table of scores gives each source its share of the difference's variance. Pairing removes what
both groups have in common: a prompt's difficulty, and a seed's luck if both groups have the same seeds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from algorithms.health.trends import Numbers


class Part(NamedTuple):
    """The share of a mean's variance that comes from one source of randomness, either seeds or prompts."""

    variance: float
    degrees_of_freedom: int


def half_width(ours: Numbers, theirs: Numbers, *, same_seeds: bool) -> float | None:
    """Return half the width of the 95% confidence interval around `ours.mean() - theirs.mean()`.

    Both tables hold scores as [seeds, prompts]. A single column stands for a metric without per-prompt scores. In that
    case the result is None unless both tables have several seeds.
    """
    tables = [ours - theirs] if same_seeds else [ours, theirs]
    repeated = [table for table in tables if len(table) > 1]
    by_prompt = ours.mean(0) - theirs.mean(0)
    parts = [Part(table.mean(1).var(ddof=1) / len(table), len(table) - 1) for table in repeated]
    if len(by_prompt) > 1:
        # The seeds' parts already include the noise of single answers, so subtract it from the prompts' part.
        variance = by_prompt.var(ddof=1) / len(by_prompt) - sum(map(_noise, repeated))
        return math.hypot(_reach(parts), _reach([Part(max(variance, 0.0), len(by_prompt) - 1)]))
    return _reach(parts) if len(repeated) == len(tables) else None


def _noise(table: Numbers) -> float:
    """Return the residual variance of a [seeds, prompts] table's mean, which neither seed nor prompt explains."""
    seeds, prompts = table.shape
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    return float(np.square(residuals).sum() / ((seeds - 1) * (prompts - 1)) / table.size)


def _reach(parts: Sequence[Part]) -> float:
    """Return the half-width of Student's 95% interval for a sum of variances, with Welch's degrees of freedom.

    Call this separately for seeds and for prompts: if pooled, hundreds of prompts would hide how little three seeds
    tell.
    """
    from scipy.special import stdtrit

    if not (total := sum(part.variance for part in parts)):
        return 0.0
    freedom = 1 / sum((part.variance / total) ** 2 / part.degrees_of_freedom for part in parts)
    return float(stdtrit(freedom, 0.975)) * math.sqrt(total)
