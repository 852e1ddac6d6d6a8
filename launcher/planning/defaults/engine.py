"""Decide whether vLLM or the built-in engine generates a run's completions."""

import importlib.metadata
import importlib.util
import math
import re

from algorithms.config.auxiliary_models import REWARD_MODELS, reward_models
from algorithms.models.longrope import rope_switch
from algorithms.models.routing_replay import REPLAYED
from algorithms.models.vision.families import VISIONS
from launcher.config.schema import RunConfig
from launcher.planning.inputs.architecture import Architecture
from launcher.planning.slurm.placement import Placement
from rewards.errors import InputError
from rewards.rubric import signals_of

TESTED_VLLM = (0, 30)
INSTALL_VLLM = 'In the checkout, run: pip install ".[vllm]"'


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def vllm_version() -> tuple[int, ...]:
    """The major and minor version of the installed vLLM. Without one, that which the `vllm` extra would install."""
    found = next((one.version for one in importlib.metadata.distributions(name="vllm")), "")
    return tuple(map(int, re.findall(r"\d+", found)[:2])) or TESTED_VLLM


def _problem_with_version() -> str | None:
    version = vllm_version()
    named = f"version {'.'.join(map(str, version))} is installed"
    if version < TESTED_VLLM:
        return f"{named}, and rl-launch needs 0.30. {INSTALL_VLLM}"
    if (0, 31) <= version <= (0, 35):
        return f"{named}, which needs an older transformers than rl-launch does. {INSTALL_VLLM}"
    return None


def reason_against_vllm(config: RunConfig, model: Architecture, placement: Placement) -> str | None:
    """Why vLLM will not generate for this run, or None if it will."""
    asked = config.rollout.engine == "vllm" or config.rollout.has_server
    if obstacle := _obstacle(config, model, placement):
        if asked:
            also = ", and rollout.max_staleness" if config.rollout.max_staleness else ""
            raise InputError(
                f"vLLM cannot be used here, because {obstacle}. Leave the rollout.engine and rollout.vllm settings out"
                f"{also}."
            )
        return obstacle
    if asked and (problem := _problem_with_version()):
        raise InputError(f"vLLM cannot be used here, because {problem}")
    if asked:
        return None
    if config.rollout.engine == "builtin":
        return "rollout.engine says so"
    if not placement.on_gpu:
        return "this run is on CPUs"
    return _problem_with_version() if has_vllm() else "vLLM is not installed"


def _obstacle(config: RunConfig, model: Architecture, placement: Placement) -> str | None:
    """What the run needs that vLLM cannot do, or None if there is no such thing."""
    components = config.all_rewards.all_components().values()
    longest = config.dataset.max_prompt_length + config.longest_completion(config.dataset.max_prompt_length)
    writers = [role for role in reward_models(config, config.all_rewards) if REWARD_MODELS[role].generates]
    temperatures = [recipe.eval.temperature for recipe in config.evaluations.values()]
    temperatures += [part.rollout.temperature for part in config.parts.values()]
    kind = model.config.get_text_config().model_type
    is_wrapped = model.config.get_text_config() is not model.config
    is_known = model.config.model_type in VISIONS
    attends_both_ways = config.model.sees and is_known and VISIONS[model.config.model_type].attends_both_ways
    is_float32_on_cpus = not placement.on_gpu and config.model.dtype != "bfloat16"
    obstacles = {
        f"{config.algo.runner.name} trains": config.uses_stock_trl,
        f"the summary game generates with two models, the policy and the {' and '.join(writers)}": writers,
        "a reward reads signals from inside the policy": any(map(signals_of, components)),
        "the base is in 8 bits": config.model.quantization == "8bit",
        f"the routing of a {kind} model cannot be replayed from it": model.active_experts and kind not in REPLAYED,
        "the model is more than a language model, and of no known family": is_wrapped and not is_known,
        "its CPU build runs recurrent layers only in bfloat16": model.recurrent_layers and is_float32_on_cpus,
        "its CPU build cannot let an image's tokens attend both ways": attends_both_ways and not placement.on_gpu,
        "it gives a short sequence LongRoPE's long frequencies": (rope_switch(model.config) or math.inf) < longest,
        "the temperature is over its limit of 2": max(temperatures) > 2,
        "it applies min_p and top_p in another order": config.rollout.min_p and config.rollout.top_p < 1,
        "nothing is sampled": not (components or config.samples_in_training),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
