"""`launch plan`: check a run, sweep or search and explain it, without starting anything."""

import json
from argparse import Namespace

from launcher.terminal import say
from launcher.workflow.order import Order
from launcher.workflow.planning import Planned, plan_order


def order_of(args: Namespace) -> Order:
    """The runs that the command line of `launch` or `launch plan` asks for."""
    return Order(args.words, args.multirun, args.config_dir, args.points, args.origin)


def main(args: Namespace) -> int:
    return show(plan_order(order_of(args)), as_json=args.json, with_rehearsal=args.rehearse)


def show(planned: Planned, *, as_json: bool = False, with_rehearsal: bool = False) -> int:
    """Print the plans, and return the exit code."""
    from launcher.planning import explanation

    plans = planned.plans
    if with_rehearsal:
        from launcher.execution.rehearsing import rehearse

        for plan in plans:
            plan.rehearsal = rehearse(plan)
            plan.notes.warnings += filter(None, [plan.rehearsal.warning])
    if as_json:
        print(json.dumps(explanation.all_as_json(plans), indent=2, allow_nan=False))
    else:
        say(explanation.explain(plans, planned.search.lines() if planned.search else ()))
    return 0
