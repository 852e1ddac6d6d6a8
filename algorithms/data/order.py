"""Which prompts a step trains on. It follows from the seed and the step, so a resumed run needs no saved position."""

import functools

import numpy as np


def prompts_of_step(seed: int, step: int, prompts_per_step: int, dataset_size: int) -> list[int]:
    """Indices into the training set for `step`, counted from 0. A step may span two epochs."""
    positions = range(step * prompts_per_step, (step + 1) * prompts_per_step)
    return [_shuffled(seed, position // dataset_size, dataset_size)[position % dataset_size] for position in positions]


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, size: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(size).tolist()
