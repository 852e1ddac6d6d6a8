"""The `rollout` settings."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt, Le


@dataclass
class RolloutConfig:
    max_completion_length: Annotated[int, Ge(1)] = 256
    """A completion is cut off after this many tokens."""
    temperature: Annotated[float, Gt(0)] = 1.0
    """For sampling and log-probabilities alike. The model's own generation settings are never used."""
    top_k: Annotated[int, Ge(0)] = 0
    """Sample among the k likeliest tokens. 0: all."""
    top_p: Annotated[float, Gt(0), Le(1)] = 1.0
    """Sample among the likeliest tokens that add up to this probability."""
    min_p: Annotated[float, Ge(0), Le(1)] = 0.0
    """Leave out tokens less likely than this share of the likeliest."""
    batch_size: Annotated[int | None, Ge(1)] = None
    """Completions that a rank generates at once. null: as many as fit in memory."""
