"""Draw a run's main metrics as lines of text, for `launch status --watch`."""

from collections.abc import Iterator

import numpy as np

from algorithms.health.trends import Numbers, block_means, figure
from launcher.results.history import History

BARS = "▁▂▃▄▅▆▇█"
WIDTH = 40
CURVES = {"reward": "reward", "KL": "kl", "length": "completions/mean_length"}


def curves_as_text(history: History) -> Iterator[str]:
    """Yield a line each for reward, KL and length, as far as they are logged. A run without a reward gets its loss."""
    for label, name in (CURVES if history.get("reward") else {"loss": "loss"}).items():
        if series := history.get(name):
            means = block_means(series.values.clip(-1e300, 1e300), WIDTH)
            span = f"from {figure(means.min())} to {figure(means.max())}"
            yield f"{label:<7}{sparkline(means):<{WIDTH}}  now {figure(series.last)}, {span}"


def sparkline(values: Numbers) -> str:
    """A bar for each value, from the lowest for their least to the highest for their most."""
    heights = (values - values.min()) / (np.ptp(values) or 1.0) * (len(BARS) - 1)
    return "".join(BARS[round(height)] for height in heights)
