"""The checks that need a whole plan, in the order in which their refusals and warnings are shown."""

from launcher.planning.checks.data import check_data
from launcher.planning.checks.experts import check_experts
from launcher.planning.checks.hardware import check_disk, check_forecast, check_gpus, check_host
from launcher.planning.checks.images import check_images
from launcher.planning.checks.model import check_architecture, check_context, check_recurrent_kernels
from launcher.planning.checks.open_env import check_open_env
from launcher.planning.checks.training import check_batch, check_optimizer, check_returns_to_go, check_schedule
from launcher.planning.checks.vllm import check_vllm
from launcher.planning.checks.zero3 import check_sharding
from launcher.planning.plan import Plan

CHECKS = (
    check_context,
    check_architecture,
    check_recurrent_kernels,
    check_images,
    check_batch,
    check_returns_to_go,
    check_schedule,
    check_optimizer,
    check_data,
    check_open_env,
    check_experts,
    check_vllm,
    check_sharding,
    check_gpus,
    check_host,
    check_forecast,
    check_disk,
)


def check_plan(plan: Plan) -> None:
    """Raise InputError if the planned run cannot work, and add lesser problems to the plan's notes.

    These are warnings, and blockers: problems that let the plan be shown but prevent its launch.
    """
    for check in CHECKS:
        check(plan)
