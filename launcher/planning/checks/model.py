"""Check that the run's sequences suit its model's context and architecture."""

import importlib.util
import math

from algorithms.models.longrope import rope_switch
from algorithms.models.packing_obstacles import obstacle_to_packing
from algorithms.models.recurrent.kernels import INSTALL, PACKAGES
from launcher.planning.plan import Plan
from rewards.errors import InputError


def check_context(plan: Plan) -> None:
    """Refuse prompts and completions that together exceed the context of the policy or of a frozen model."""
    work = plan.workload
    frozen = {name: one.scorer.context for name, one in work.auxiliary.items() if one.scorer}
    for name, context in frozen.items():
        if context and context < work.prompt + work.completion <= (work.model.context or math.inf):
            raise InputError(
                f"Prompts of up to {work.prompt} tokens and completions of {work.completion} exceed the context of "
                f"{context} that {name} has. Lower rollout.max_completion_length or dataset.max_prompt_length."
            )
    context = work.model.context
    if context and work.prompt + work.completion > context:
        prompt = min(work.prompt, context // 2) if work.prompt >= context else work.prompt
        fix = f"rollout.max_completion_length={min(work.completion, context - prompt)}"
        if plan.config.eval.max_completion_length:
            fix += f" eval.max_completion_length={context - prompt}"
        if prompt < work.prompt:
            fix += f" dataset.max_prompt_length={prompt}"
        problem = (
            f"Prompts of up to {work.prompt} tokens and completions of {work.completion} exceed the model's "
            f"context of {context}. Set {fix}."
        )
        if plan.data and plan.sources.tokenizer:
            raise InputError(problem)
        plan.notes.warnings.append(problem)


def check_architecture(plan: Plan) -> None:
    """Refuse packing for a model that cannot keep packed examples apart, and warn of LongRoPE under stock TRL."""
    algo = plan.config.algo
    work = plan.workload
    packs = [name for name in ("packing", "padding_free") if plan.config.is_supervised and algo.args.get(name)]
    if packs and (obstacle := obstacle_to_packing(work.model.config)):
        problem = f"With algo.args.{packs[0]}, this model would not keep a row's examples apart, because {obstacle}."
        if not (plan.placement.on_gpu and all(map(importlib.util.find_spec, PACKAGES))):
            raise InputError(f"{problem} Remove the option.")
        plan.notes.warnings.append(f"{problem} It then depends on the kernels of causal-conv1d and fla.")
    switch = rope_switch(work.model.config)
    if switch and plan.config.uses_stock_trl and work.prompt + work.completion > switch:
        plan.notes.warnings.append(
            f"In {algo.runner.name}, a sequence of over {switch} tokens changes the rotary frequencies of its whole "
            "micro-batch (LongRoPE). Lower dataset.max_prompt_length or rollout.max_completion_length to avoid that."
        )


def check_recurrent_kernels(plan: Plan) -> None:
    """Keep a hybrid's GPU job from being launched without the kernels of its recurrent layers."""
    if (
        plan.workload.model.recurrent_layers
        and plan.placement.on_gpu
        and not all(map(importlib.util.find_spec, PACKAGES))
    ):
        plan.notes.blockers.append(
            "This model's recurrent layers need flash-linear-attention and causal-conv1d, without which a GPU is many "
            f"times slower. {INSTALL}"
        )
