"""Refuse settings that are out of bounds or contradict each other. Nothing here touches a model or a dataset."""

import math
import re
from collections.abc import Iterator

from algorithms.config.evaluation import METRICS, PERPLEXITY
from algorithms.config.intervals import Interval, parse_duration
from launcher.config.bounds import parse
from launcher.config.derivation import UNSET, is_open
from launcher.config.hardware import parse_minutes
from launcher.config.schema import RunConfig, value_at
from launcher.config.search import SearchConfig
from launcher.config.settings import settings_and_entries_of
from rewards.catalogue import FROM_SETTINGS
from rewards.errors import InputError, suggest

_SBATCH_OPTIONS_WE_SET = (
    *("array", "job-name", "output", "error", "signal", "nodes", "ntasks", "ntasks-per-node"),
    # Each rank must see all its node's GPUs.
    *("gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu", "gpu-bind", "tres-bind"),
)
MAX_RUNS_PER_JOB = 256
MAX_SAMPLES = 10_000
METRIC_SECTIONS = ("reward", "rewards", "completions", "examples", "env", "tools", "accuracy", "loss", "perplexity")
MAX_COMPLETIONS_PER_STEP = 1_000_000


def validate(config: RunConfig) -> None:
    """Raise InputError that lists the settings which are unset, out of bounds or in conflict with each other."""
    settings = [setting for _, setting in settings_and_entries_of(config)]
    for setting in settings:
        if setting.value == UNSET:
            raise InputError(f"{setting.key} has no value. Set it.")
    problems = [problem for one in settings for problem in parse(one.key, one.hint, one.value)[1]]
    if problems and (loss := getattr(config.algo, "loss_type", None)) in ("cispo", "sapo"):
        problems = [f"algo.loss_type only says how tokens are averaged. For TRL's loss_type={loss}, use algo={loss}."]
    problems = problems or [
        *_training_problems(config),
        *_mixture_problems(config),
        *_algo_problems(config),
        *config.reward.problems(),
        *_rollout_problems(config),
        *_env_problems(config),
        *_eval_problems(config),
        *_eval_set_problems(config),
        *_hardware_problems(config),
        *_search_problems(config.search),
    ]
    if problems:
        raise InputError("\n".join(problems))


def _training_problems(config: RunConfig) -> Iterator[str]:
    if config.train.on_collapse != "continue" and config.trains and not config.learns_from_rewards:
        yield "train.on_collapse watches the reward, which this algorithm does not learn from. Leave it out."
    elif config.train.rolls_back and config.uses_stock_trl:
        yield "train.on_collapse=roll_back cannot give stock TRL other prompts. Choose stop, or algo=grpo."
    for name in ("logging_steps", "eval_steps", "save_steps"):
        value = getattr(config.train, name)
        try:
            if Interval.parse(value, 1).seconds and name != "save_steps":
                yield f"train.{name}={value} is a time, so a resumed run would log other steps. Give steps or a share."
        except ValueError as error:
            yield f"train.{name}={value} is not an interval: {error}."
    lora = config.model.lora
    if not lora.r and config.trains:
        if config.model.quantization:
            yield "Quantised weights cannot be trained. Set model.lora.r=16, or model.quantization=null."
        if lora.use_dora or lora.use_rslora or lora.target_modules:
            yield "model.lora has options set, but model.lora.r=0 trains without adapters. Set model.lora.r=16."
    if lora.dropout and not (lora.r and config.is_supervised and not config.algo.needs.rejected):
        yield (
            "model.lora.dropout is only for algo=sft with adapters. In RL it would make two passes over a completion "
            "disagree, and PEFT cannot apply it to experts. Set model.lora.dropout=0."
        )
    if config.completions_per_step > MAX_COMPLETIONS_PER_STEP:
        yield (
            f"train.prompts_per_step times algo.num_generations is {config.completions_per_step:,}, "
            f"over the limit of {MAX_COMPLETIONS_PER_STEP:,} completions a step."
        )
    if config.name is not None and not re.fullmatch(r"[^\x00-\x1f]{1,120}", config.name):
        yield f"name={config.name!r} must be one line of 1 to 120 characters."


def _mixture_problems(config: RunConfig) -> Iterator[str]:
    mixture = config.dataset.mixture
    weights = [part.weight for part in mixture.values() if part.weight is not None]
    if 0 < len(weights) < len(mixture) or not all(0 < weight < math.inf for weight in weights):
        yield "Give every part of dataset.mixture a weight above 0, or none of them."
    if mixture and (config.dataset.path or config.dataset.eval_path):
        yield "dataset.mixture replaces dataset.path and eval_path. Use dataset=custom, and set those in a part."
    every_part_is_limited = all(part.limit for part in mixture.values() or [config.dataset])
    if config.dataset.streaming and not every_part_is_limited and not config.dataset.limit:
        yield "dataset.streaming fetches rows at each launch, so it needs dataset.limit. Set that, or switch it off."
    for name, component in config.reward.components.items():
        for unknown in set(component.datasets) - mixture.keys():
            yield f"reward.components.{name}.datasets has {unknown}, which is no part of dataset.mixture."
        for argument, key in FROM_SETTINGS.get(name, {}).items():
            follows_the_run = component.args.get(argument) == value_at(config, key)
            for part in component.datasets or mixture if follows_the_run else ():
                if part in mixture and value_at(config.parts[part], key) != value_at(config, key):
                    yield (
                        f"The reward {name} would hold the part {part} to the run's {key}, and not to its own. Leave "
                        f"it out of reward.components.{name}.datasets, or set reward.components.{name}.args.{argument}."
                    )


def _algo_problems(config: RunConfig) -> Iterator[str]:
    algo = config.algo
    if algo.needs.groups and algo.num_generations < 2:
        yield "algo.num_generations=1 must be at least 2, since this algorithm compares a prompt's completions."
    if algo.ref_model and not algo.beta:
        yield "algo.ref_model does nothing at algo.beta=0. Set a beta such as 0.04, or algo.ref_model=null."
    if algo.mask_out_of_turns and not algo.mask_truncated_completions:
        yield "algo.mask_out_of_turns does nothing without algo.mask_truncated_completions=true. Add that."
    yield from algo.problems(config.train, config.rollout, config.reward)


def _eval_problems(config: RunConfig) -> Iterator[str]:
    settings = config.eval
    for name in settings.metrics:
        if name not in (*METRICS, PERPLEXITY) and "." not in name:
            yield f"eval.metrics has {name}, which is no file.py:name. {suggest(name, [*METRICS, PERPLEXITY])}"
    measured = {*settings.metrics, *(part._target_ for part in config.reward.all_components().values())}
    for limit in settings.limits:
        metric = limit.partition("_")[0]
        if measured.isdisjoint([metric, METRICS.get(metric)]):
            yield f"eval.max_{limit} needs {metric} in eval.metrics. Add it, or set eval.max_{limit}=null."
    if not settings.temperature and (settings.num_samples > 1 or settings.top_k or settings.top_p < 1):
        yield "eval.num_samples, eval.top_k and eval.top_p are for sampling. Set eval.temperature above 0."
    if not all(1 <= k <= settings.num_samples for k in settings.pass_k):
        yield f"eval.pass_k={settings.pass_k} must be between 1 and eval.num_samples={settings.num_samples}."
    if settings.num_samples > MAX_SAMPLES:
        yield f"eval.num_samples={settings.num_samples} is over the limit of {MAX_SAMPLES:,}."


def _eval_set_problems(config: RunConfig) -> Iterator[str]:
    if config.eval.sets and not config.train.evaluates:
        yield "eval.sets is never evaluated at train.eval_steps=0. To hold no other rows out, set dataset.eval_size=0."
    has_parts = any(component.datasets for component in config.reward.components.values())
    for name, recipe in config.eval_sets.items():
        one = config.eval.sets[name]
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII) or name in METRIC_SECTIONS:
            yield f"eval.sets.{name} needs another name: up to 40 letters, digits, - and _, and none that a metric has."
        if not one.path:
            yield f"eval.sets.{name} has no rows. Set +eval.sets.{name}.path=FILE."
        if has_parts and not (one.reward_names(config.dataset) or one.env):
            yield f"The mixture's parts have their own rewards, so the set needs +eval.sets.{name}.rewards=[NAME]."
        for problem in set(_eval_problems(recipe)) - set(_eval_problems(config)):
            yield problem.replace("eval.", f"eval.sets.{name}.")


def _rollout_problems(config: RunConfig) -> Iterator[str]:
    rollout = config.rollout
    tools = rollout.tools
    if rollout.room_after(config.dataset.max_prompt_length) < 1 and not is_open(config, "dataset.max_prompt_length"):
        yield (
            f"rollout.max_total_length={rollout.max_total_length} leaves the longest prompts no room for an answer. "
            f"Set dataset.max_prompt_length={(rollout.max_total_length or 0) // 2}."
        )
    is_limited = not is_open(config, "rollout.max_completion_length")
    if is_limited and rollout.min_completion_length > rollout.max_completion_length:
        yield f"rollout.min_completion_length is over rollout.max_completion_length={rollout.max_completion_length}."
    if rollout.engine == "builtin" and rollout.vllm.server_gpus:
        yield "rollout.vllm.server_gpus would hold GPUs that rollout.engine=builtin never uses. Remove one of them."
    if rollout.engine == "builtin" and rollout.max_staleness:
        yield "rollout.max_staleness needs a vLLM server, and not rollout.engine=builtin. Remove one of them."
    if any("" in part.rollout.stop for part in config.parts.values()):
        yield "rollout.stop holds an empty string, which would end every completion at once. Remove it."
    if len(tools.targets) < len(tools.use):
        yield "rollout.tools.use has two tools of one name. Rename or remove one."
    if tools.search_corpus and "SEARCH" not in tools.use:
        yield "rollout.tools.search_corpus is set, but SEARCH is not in rollout.tools.use. Add it."
    if "SEARCH" in tools.use and not tools.search_corpus:
        yield "SEARCH needs something to look in. Set rollout.tools.search_corpus to a file or a Hub dataset."


def _env_problems(config: RunConfig) -> Iterator[str]:
    env = config.env
    parts = config.dataset.mixture
    choices = {"env": env} | {f"dataset.mixture.{name}.env": part.env for name, part in parts.items()}
    choices |= {f"eval.sets.{name}.env": one.env for name, one in config.eval.sets.items()}
    for key, choice in choices.items():
        yield from choice.problems(key)
        if not (choice or env) and (choice.max_turns or choice.max_turn_tokens):
            yield f"The {key} settings do nothing without an environment. Set {key}._target_ or {key}.agent."
    if not config.envs and env.tool_calls != "auto":
        yield "The env settings do nothing without an environment. Set env._target_ or env.environment_factory."
    if env.tool_calls == "none" and not all(one._target_ and not one.tools for one in config.envs):
        yield "env.tool_calls=none is only for a class of env._target_, without env.tools. Remove it."
    if config.uses_stock_trl and (config.envs or any(part.sampling for part in parts.values())):
        feature = "An env" if config.envs else "A mixture's part with its own sampling"
        yield f"{feature} needs the RL loop, and this algo runs in {config.algo.runner.name}. Use algo=grpo or ppo."
    if config.envs and config.rollout.tools.use:
        yield "rollout.tools.use cannot be combined with an env. Put your own functions into env.tools instead."


def _hardware_problems(config: RunConfig) -> Iterator[str]:
    hardware = config.hardware
    if parse_minutes(hardware.time) is None:
        yield (
            f"hardware.time={hardware.time} is not a time limit. Write 12h or 90m, or SLURM's syntax in quotes: "
            '"12:00:00". A bare number is refused, because YAML reads 12:00:00 without quotes as 43200.'
        )
    runs = hardware.runs_per_job
    if runs != "auto" and not (isinstance(runs, int) and 1 <= runs <= MAX_RUNS_PER_JOB):
        yield f"hardware.runs_per_job={runs} must be auto, or a number from 1 to {MAX_RUNS_PER_JOB}."
    elif runs not in ("auto", 1) and hardware.nodes > 1:
        yield "Runs share a job only on one node. Set hardware.nodes=1, or leave hardware.runs_per_job out."
    if not parse_duration(hardware.stall_timeout):
        yield f"hardware.stall_timeout={hardware.stall_timeout} is not a duration. Write 30m or 2h."
    if hardware.processes and hardware.gpus_per_node:
        yield "hardware.processes counts CPU ranks; a GPU has one rank. Set it or hardware.gpus_per_node, not both."
    for option, value in hardware.sbatch.items():
        if option.replace("_", "-") in _SBATCH_OPTIONS_WE_SET:
            yield f"hardware.sbatch.{option} is derived from the other settings, and runs depend on it. Remove it."
        elif isinstance(value, list | dict):
            yield f"hardware.sbatch.{option}={value} must be one value. Put a list in quotes: \"'a,b'\"."


def _search_problems(search: SearchConfig) -> Iterator[str]:
    try:
        is_in_steps = Interval.parse(search.min_steps, 1).steps > 0
    except ValueError:
        is_in_steps = False
    if not is_in_steps:
        yield f"search.min_steps={search.min_steps} must be steps (20) or a share of the run (10%), above 0."
    for option, value in search.sbatch.items():
        if option.replace("_", "-") in ("array", "job-name", "output", "dependency", "chdir"):
            yield f"search.sbatch.{option} is set by the search, which depends on it. Remove it."
        elif isinstance(value, list | dict):
            yield f"search.sbatch.{option}={value} must be one value. Put a list in quotes: \"'a,b'\"."
