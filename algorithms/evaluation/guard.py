"""Notice a model that gains reward by getting worse. Both limits are relative to the starting model."""

import math
from collections.abc import Mapping

from algorithms.config.evaluation import EvalConfig
from rewards.support.errors import RunError


class Degraded(RunError):
    """An evaluation is past a limit."""


def drift(start: Mapping[str, float], now: Mapping[str, float]) -> dict[str, float]:
    """From the metrics of the first evaluation, and of this one."""
    found = {}
    if "perplexity" in start and "perplexity" in now:
        found["perplexity_ratio"] = now["perplexity"] / start["perplexity"]
    if "repetition" in start and "repetition" in now:
        found["repetition_rise"] = now["repetition"] - start["repetition"]
    return found


def breach(config: EvalConfig, metrics: Mapping[str, float]) -> str | None:
    for name, limit in config.limits.items():
        value = metrics.get(name, math.nan)  # the record leaves out what is not finite
        if metrics and not value <= limit:
            return f"eval_{name} is {value:.3g}, over eval.max_{name}={limit:g}"
    return None
