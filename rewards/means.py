"""Means over many scores, under TRL's metric names."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from rewards.rubric import Pooled, Score


def weights_of(values: Sequence[float]) -> list[float]:
    return [value.weight if isinstance(value, Pooled) else 1.0 for value in values]


def weighted_mean(values: Sequence[float]) -> float:
    weights = weights_of(values)
    return statistics.fmean(values, weights if any(weights) else None)


def summarize(scores: Sequence[Score]) -> dict[str, float]:
    """A completion without a value for some metric is left out of that metric's mean, not counted as zero."""
    summary = {
        "frac_unscorable": statistics.fmean(score.reward is None and not score.error for score in scores),
        "frac_grader_errors": statistics.fmean(bool(score.error) for score in scores),
    }
    values: dict[tuple[str, str | None], list[float]] = defaultdict(list)  # by the names of their mean and spread
    for score in scores:
        named: dict[tuple[str, str | None], object] = {(name, None): value for name, value in score.metrics.items()}
        named |= {(f"rewards/{name}/mean", f"rewards/{name}/std"): value for name, value in score.parts.items()}
        named["reward", "reward_std"] = score.reward
        for names, value in named.items():
            if isinstance(value, int | float) and math.isfinite(value):
                values[names].append(value)
    for (mean, spread), found in values.items():
        summary[mean] = weighted_mean(found)
        if spread:
            summary[spread] = statistics.stdev(found) if len(found) > 1 else 0.0
    return summary
