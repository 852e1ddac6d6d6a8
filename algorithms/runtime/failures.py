"""Fail on all ranks at the same place, so that the last finished step can still be saved."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from algorithms.evaluation.guard import Degraded
from algorithms.rollout.reward_health import RewardFailure
from algorithms.runtime.collapse_watch import Collapsed
from algorithms.runtime.futility import Futile
from algorithms.system.control import Stopped
from algorithms.system.distributed import DistributedContext
from rewards.errors import RunError, describe
from rewards.user_code import place_of

log = logging.getLogger(__name__)

T = TypeVar("T")


class AlgorithmFailure(RunError):
    """The algorithm's own code has raised an error, and every rank knows of it."""


AGREED_ENDINGS = (Stopped, RewardFailure, AlgorithmFailure, Collapsed, Degraded, Futile)
"""The errors that all ranks raise at one place, while the weights are those of the last finished step."""


def failing_together(ranks: DistributedContext, work: Callable[..., T], *arguments: Any) -> T:
    """Do work that involves no other rank. If a user's code fails in it on any rank, all raise AlgorithmFailure."""
    results = []
    failure = None
    try:
        results.append(work(*arguments))
    except (Exception, SystemExit) as error:
        if not place_of(error):
            raise
        log.exception("The algorithm failed.")
        failure = f"the algorithm raised {describe(error)}{place_of(error)} on rank {ranks.rank}"
    if failure := next(filter(None, ranks.gather(failure)), None):
        raise AlgorithmFailure(failure)
    return results[0]


def can_save_after(error: BaseException, ranks: DistributedContext, *, has_stepped: bool) -> bool:
    """Whether a checkpoint may follow this error. `has_stepped`: the unfinished step has changed the weights."""
    if isinstance(error, AGREED_ENDINGS):
        return True
    return ranks.size == 1 and not has_stepped and bool(place_of(error))
