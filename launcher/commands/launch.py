"""Plain `launch`: plan a run, sweep or search, then run it on this machine or submit it to SLURM."""

from argparse import Namespace
from collections.abc import Sequence

from launcher.commands.plan import order_of
from launcher.execution.following import Follower, wait_for
from launcher.runs.run import Run
from launcher.runs.status import statuses
from launcher.terminal import say
from launcher.workflow.planning import Planned, plan_order
from rewards.errors import InputError


def main(args: Namespace) -> int:
    if args.resolve or args.package:
        raise InputError("--resolve and --package go with --cfg job.")
    return carry_out(plan_order(order_of(args)), args)


def carry_out(planned: Planned, args: Namespace) -> int:
    """Explain the plans, start their runs as the command's flags say, and return the exit code."""
    from launcher.planning.explanation import explain
    from launcher.workflow.starting import start

    _, planner, plans, search = planned
    if search and args.fresh:
        raise InputError("A search reuses the runs that exist. For new ones, give it another runs_dir.")
    if search and args.pilot:
        raise InputError("A search has no pilot. Pilot one of its points: give each searched setting a value.")
    say(explain(plans, search.lines() if search else ()) + "\n")
    if search:
        from launcher.search.launching import launch_search

        return launch_search(search, planner, config_dir=args.config_dir, new_code=args.new_code, wait=args.wait)
    runs, ran_here = start(planned, fresh=args.fresh, new_code=args.new_code, pilot=args.pilot)
    code = finish(runs, ran_here, wait=args.wait)
    if args.pilot and len(runs) == 1:
        forecast = plans[0].forecast.informed_by(Run(runs[0].folder))
        if forecast.measured:
            say("\n".join([*forecast.lines(), *filter(None, [forecast.memory_line, forecast.warning])]))
    return code


def finish(runs: Sequence[Run], ran_here: Sequence[Run], *, wait: bool) -> int:
    """Print how the runs ended and return the exit code, after waiting for them if `wait` is set.

    Only the runs that this command saw to their end count.
    """
    from launcher.execution.summary import conclude

    if wait and len(runs) == 1 and not ran_here:
        with Follower(runs[0]) as follower:
            ended = wait_for(runs, follower)
    elif wait:
        ended = wait_for(runs)
    elif ran_here or len(runs) == 1:
        ended = [status for status in statuses([Run(run.folder) for run in ran_here or runs]) if not status.busy]
    else:
        ended = []
    return conclude(ended) if ended else 0
