"""From what was measured on each example to a figure with its 95% confidence interval."""

import math
from collections.abc import Sequence

from scipy.special import ndtri, stdtrit

Measurement = tuple[float, float]
"""An example's total and its weight: (its mean reward, 1), or (the log-loss of its tokens, their number)."""


def estimate(measurements: Sequence[Measurement]) -> dict[str, float]:
    """The mean under "", and its interval's ends. Examples are the units: a prompt's samples are not independent."""
    n, weight = len(measurements), math.fsum(size for _, size in measurements)
    mean = math.fsum(total for total, _ in measurements) / weight
    if all(measurement in ((0, 1), (1, 1)) for measurement in measurements):
        # Wilson's interval, which does not shrink to nothing when every answer is right or wrong.
        z = float(ndtri(0.975))
        centre = (mean + z**2 / (2 * n)) / (1 + z**2 / n)
        reach = z * math.sqrt(mean * (1 - mean) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    elif n > 1:
        squares = math.fsum((total - mean * size) ** 2 for total, size in measurements)
        centre, reach = mean, float(stdtrit(n - 1, 0.975)) * math.sqrt(squares * n / (n - 1)) / weight
    else:
        return {"": mean}
    return {"": mean, "/ci_low": min(centre - reach, mean), "/ci_high": max(centre + reach, mean)}


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, include one that passes (arXiv 2107.03374)."""
    return 1 - math.comb(len(passed) - sum(passed), k) / math.comb(len(passed), k)
