"""Compose and plan every run of an order, so that mistakes show before anything starts."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from algorithms.system.importing import importing_libraries
from launcher.bundles.repeating import Repeat
from launcher.config.composition import Composer
from launcher.config.from_run import Origin
from launcher.config.named_points import expand_points
from launcher.config.points import Point, expand, is_search
from launcher.runs.store import Store
from launcher.workflow.order import Order
from launcher.workflow.origins import origin_of
from rewards.errors import InputError

if TYPE_CHECKING:
    from launcher.planning.plan import Plan
    from launcher.planning.planner import Planner
    from launcher.search.planning import SearchPlan


class Planned(NamedTuple):
    """The plans of an order's runs. For a hyperparameter search, those are the extremes of its space."""

    order: Order
    planner: "Planner"
    plans: list["Plan"]
    search: "SearchPlan | None" = None


def plan_order(order: Order) -> Planned:
    """Plan the run, sweep or search that an order describes. Raises InputError if any of its runs cannot work."""
    composer = Composer(order.config_dir)
    space = repeat = None
    if order.multirun and not (order.origin or order.points) and is_search(composer, order.overrides):
        from launcher.search.space import Space

        space = Space(composer, order.overrides)
        points = list(space.corners())
    elif order.origin and order.checkpoint is None and _names_a_file(order.origin):
        repeat = Repeat.of(Path(order.origin).expanduser(), Store(order.runs_dir))
        points = _points(composer, order, repeat.origin(composer, order.overrides))
    else:
        origin = origin_of(order.origin, Store(order.runs_dir), order.checkpoint) if order.origin else None
        points = _points(composer, order, origin)
    if len({point.config.runs_dir for point in points}) > 1:
        raise InputError("A sweep has one runs_dir. Give it one value.")
    with importing_libraries():  # among them torch, so after the overrides are checked
        from launcher.planning.packs.choice import with_packs
        from launcher.planning.planner import Planner

    planner = Planner()
    plans = planner.plan_each(points)
    if space is None:
        plans = with_packs(plans)
    if repeat and plans[0].identity:
        plans[0].notes.warnings += repeat.differences(plans[0].identity, plans[0].config.hardware)
    if space is None:
        return Planned(order, planner, plans)
    from launcher.search.planning import plan_search

    return Planned(order, planner, plans, plan_search(space, plans))


def _points(composer: Composer, order: Order, origin: Origin | None) -> list[Point]:
    """Expand the order into one config for each run, on top of the settings of `origin` if there is one."""
    expanded = functools.partial(origin.expand if origin else expand, composer, multirun=order.is_sweep)
    if order.points:
        return expand_points(Path(order.points).expanduser(), order.overrides, expanded)
    return expanded(order.overrides)


def _names_a_file(word: str) -> bool:
    """Whether the word after --from is meant as a bundle, and not as a run."""
    return Path(word).expanduser().is_file() or word.endswith((".tar.gz", ".tgz"))
