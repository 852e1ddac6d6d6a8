"""The checks that need a whole plan, in the order in which their refusals and warnings are shown.

Each raises InputError if the run cannot work, and adds lesser problems to the plan's notes: warnings, and blockers,
which let the plan be shown but prevent its launch.
"""

from launcher.planning.checks.data import check_data
from launcher.planning.checks.experts import check_experts
from launcher.planning.checks.hardware import check_disk, check_forecast, check_gpus, check_host
from launcher.planning.checks.images import check_images
from launcher.planning.checks.model import check_architecture, check_context, check_recurrent_kernels
from launcher.planning.checks.open_env import check_open_env
from launcher.planning.checks.training import check_batch, check_optimizer, check_returns_to_go, check_schedule
from launcher.planning.checks.vllm import check_vllm
from launcher.planning.checks.zero3 import check_sharding

CHECKS = (
    check_context,
    check_architecture,
    check_recurrent_kernels,
    check_images,
    check_batch,
    check_returns_to_go,
    check_optimizer,
    check_data,
    check_open_env,
    check_experts,
    check_vllm,
    check_sharding,
    check_gpus,
    check_host,
)
CHECKS_OF_EACH_RUN = (check_schedule, check_forecast, check_disk)
"""Those that depend on a TUNING setting or on an existing run. The others hold for a whole sweep over such settings."""
