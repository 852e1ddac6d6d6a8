"""A file of its own, so that editing a benchmark does not make its runs new ones."""

from typing import Any


def varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Free to compute, and different within every group, so that no trainer can skip work."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]
