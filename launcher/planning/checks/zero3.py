"""Refuse what cannot work under ZeRO-3, and warn of what is slow under it."""

import math

from algorithms.config.auxiliary_models import trained_reward_models
from algorithms.config.runners import TRL_GRPO
from algorithms.models.longrope import rope_switch
from launcher.planning.plan import Plan
from launcher.planning.sizing.batch_sizes import Workload
from rewards.errors import InputError
from rewards.rubric import signals_of


def obstacle_to_sharding(work: Workload) -> str | None:
    """Why this run cannot have its weights sharded, or None if it can."""
    config = work.config
    model = work.model
    components = config.all_rewards.all_components().values()
    roles = trained_reward_models(config)
    obstacles = {
        "quantised weights cannot be cut into slices": config.model.quantization,
        "stock TRL's GRPO is not set up for it (algo=grpo is)": config.algo.runner is TRL_GRPO,
        f"the {' and '.join(roles)} learns too, and ranks run it unequally often": roles,
        "ranks run a trained vision tower unequally often": config.model.vision == "trained",
        "a reward reads signals from inside the policy": any(map(signals_of, components)),
        "sequences past LongRoPE's switch take passes of their own": (
            (rope_switch(model.config) or math.inf) < work.prompt + work.completion
        ),
        "PEFT adds the experts' adapters to weights that a rank may not have": work.adapted_layer_of_experts,
        "the model does not say which modules are its layers": model.outer == model.parameters,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def check_sharding(plan: Plan) -> None:
    """Refuse ZeRO-3 for a run that cannot be sharded, and warn where it saves nothing or makes generation slow."""
    work = plan.workload
    if not work.sharded:
        return
    if obstacle := obstacle_to_sharding(work):
        raise InputError(f"ZeRO-3 cannot be used here, because {obstacle}. Set hardware.zero_stage=2.")
    if plan.placement.ranks == 1:
        plan.notes.warnings.append("hardware.zero_stage=3 saves no memory on one rank, and is slower than 2.")
    elif work.generates and not (work.uses_vllm or work.gathers):
        plan.notes.warnings.append(
            "The whole model does not fit on a rank, so the built-in engine gathers every layer for every token, which "
            "is very slow. Generate with a vLLM server: set rollout.vllm.server_gpus."
        )
