"""The `search` section of the config."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from algorithms.config.intervals import Every, Interval


@dataclass
class SearchConfig:
    """A hyperparameter search: Optuna samples the trials, and successive halving stops the weak ones early."""

    trials: Annotated[int | None, Ge(1), Le(1000)] = None
    """With -m: search among the swept values with this many runs. Raise it to go on with a search."""
    objective: str | None = None
    """A metric, or a sum such as 'eval_reward - 0.1*kl'. null: eval.best, or held-out reward, or reward, or loss."""
    sampler: Annotated[str, Literal["tpe", "random", "qmc", "gp"]] = "tpe"
    """The Optuna sampler that chooses each trial's values."""
    seed: Annotated[int, Ge(0)] = 0
    """The seed of the search's sampler."""
    parallel: Annotated[int, Ge(1)] = 4
    """The most trials that are queued or running at once. With fewer, each learns from more results."""
    reduction_factor: Annotated[int, Ge(1)] = 3
    """One trial in this many goes on at each rung, and the next rung is this many times as far. 1: stop none."""
    min_steps: Every = "10%"
    """The first rung, at which weak trials are stopped: in steps or as a share of the run."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """SLURM: sbatch options for the search's own small CPU job, as +search.sbatch.partition=cpu."""

    def rungs(self, max_steps: int) -> list[int]:
        """Return the steps at which successive halving compares a search's trial with the others, and may stop it.

        None is in the last third of the run, where stopping would save little.
        """
        steps = []
        step = Interval.parse(self.min_steps, max_steps).steps
        while self.reduction_factor > 1 and 0 < 3 * step <= 2 * max_steps:
            steps.append(step)
            step *= self.reduction_factor
        return steps
