"""`launch branch`: start new runs that go on from a run's checkpoint, with other settings if any are given."""

from argparse import Namespace

from algorithms.system.run_folder import checkpoints_in, step_of
from launcher.commands.launch import carry_out
from launcher.commands.plan import show
from launcher.commands.selection import one_run, split_words
from launcher.workflow.order import Order
from launcher.workflow.planning import plan_order
from rewards.errors import InputError


def main(args: Namespace) -> int:
    store, names, _ = split_words(args, overrides_allowed=True)
    run = one_run(store, names)
    if not args.checkpoint:
        steps = ", ".join(str(step_of(one)) for one in checkpoints_in(run.folder)) or "none yet"
        raise InputError(f"Say where to branch, with --checkpoint N. Run {run.id} has: {steps}.")
    if args.json and not args.plan:
        raise InputError("--json goes with --plan.")
    overrides = [word for word in args.words if word not in names]
    planned = plan_order(
        Order(overrides, args.multirun, args.config_dir, args.points, str(run.folder), args.checkpoint)
    )
    return show(planned, as_json=args.json) if args.plan else carry_out(planned, args)
