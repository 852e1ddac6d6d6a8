"""Start the planned runs of an order, here or on SLURM."""

from launcher.execution.dispatch import Dispatcher
from launcher.runs.run import Run
from launcher.runs.store import Store
from launcher.workflow.planning import Planned
from rewards.disk_cache import digest


def start(
    planned: Planned, *, fresh: bool = False, new_code: bool = False, pilot: bool = False
) -> tuple[list[Run], list[Run]]:
    """Start those of the planned runs that have work left, and return all of them and those that ran on this machine.

    Local runs have ended when this returns, and SLURM jobs are only submitted.
    """
    plans = planned.plans
    sweep = None
    if planned.order.is_sweep:
        names = {plan.config.name for plan in plans}
        common_name = names.pop() if len(names) == 1 else None
        sweep = common_name or f"sweep-{digest(sorted(plan.id for plan in plans))[:6]}"
    store = Store(plans[0].config.runs_dir)
    return Dispatcher(store, planned.planner, fresh=fresh, new_code=new_code, pilot=pilot, sweep=sweep).start(plans)
