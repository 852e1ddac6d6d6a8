"""Which models a run needs besides the one that it trains."""

from typing import NamedTuple

from algorithms.config.job import Recipe
from rewards.rubric import needs_of
from rewards.support.errors import InputError, suggest


class Helper(NamedTuple):
    key: str  # the setting that names it
    path: str
    revision: str = "main"


def helpers_of(recipe: Recipe) -> dict[str, Helper]:
    return reward_helpers(recipe)


def reward_helpers(recipe: Recipe) -> dict[str, Helper]:
    """By the keyword under which a reward is handed each."""
    reward = recipe.reward
    offered = {"classifier": Helper("reward.model.path", reward.model.path or "", reward.model.revision)}
    needed = {}
    for name, component in reward.all_components().items():
        for need in needs_of(component):
            if need not in offered:
                raise InputError(f"Reward {name} needs {need}, which is not on offer. {suggest(need, offered)}")
            if not offered[need].path:
                raise InputError(f"Reward {name} needs a {need}. Set {offered[need].key}.")
            needed[need] = offered[need]
    if reward.model.path and "classifier" not in needed:
        raise InputError("reward.model.path is set, but no part of the reward uses it. Add reward=model.")
    return needed
