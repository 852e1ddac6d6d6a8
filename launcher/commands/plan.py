"""launch plan."""

import contextlib
import json
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from launcher.config.composition import Composer
from launcher.config.points import expand
from launcher.terminal import say
from rewards.support.errors import InputError

if TYPE_CHECKING:
    from launcher.planning.plan import Plan
    from launcher.planning.planner import Planner


def plan_all(args: Namespace) -> tuple["Planner", list["Plan"]]:
    """Every point is composed, and then planned, before anything starts."""
    points = expand(Composer(args.config_dir), args.words, multirun=args.multirun)
    if len({point.config.runs_dir for point in points}) > 1:
        raise InputError("A sweep has one runs_dir. Give it one value.")
    from launcher.planning.planner import Planner  # torch: only once the overrides are known to be right

    planner = Planner()
    plans: dict[str, Plan] = {}
    with contextlib.redirect_stdout(sys.stderr):  # a user's reward may print
        for point in points:
            try:
                plan = planner.plan(point)
            except InputError as error:
                values = " ".join(map("=".join, point.swept.items()))
                raise InputError(f"At the point {values}: {error}" if values else str(error)) from error
            plans.setdefault(plan.id, plan)  # 1e-3 and 0.001 are one point
    return planner, list(plans.values())


def main(args: Namespace) -> int:
    _, plans = plan_all(args)
    from launcher.planning import explanation

    if args.json:
        print(json.dumps([explanation.as_json(plan) for plan in plans], indent=2, allow_nan=False))
    else:
        say(explanation.explain(plans))
    return 0
