"""Fit a run to its hardware: choose its placement and batch sizes, its SLURM request and its forecast."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from algorithms.data.cache import Prepared
from algorithms.models.packing_obstacles import obstacle_to_sharing
from launcher.config.points import Point
from launcher.config.schema import RunConfig
from launcher.planning.checks.environment import EnvTrial, prompt_limit
from launcher.planning.checks.vllm import suggest_split
from launcher.planning.defaults.automatic import with_choice, with_choices_for_the_hardware
from launcher.planning.defaults.engine import reason_against_vllm
from launcher.planning.inputs.architecture import Architecture
from launcher.planning.inputs.auxiliary_models import AuxiliarySize
from launcher.planning.packs.shape import Shape
from launcher.planning.plan import Notes, Plan, Sources
from launcher.planning.sizing.batch_sizes import Workload
from launcher.planning.sizing.forecast import Forecast
from launcher.planning.sizing.images import expected_images
from launcher.planning.sizing.remedies import explain_overflow, first_that_fits
from launcher.planning.sizing.step_time import Speed
from launcher.planning.slurm.placement import place
from launcher.planning.slurm.request import build_request

USUAL_HELD_OUT = 500  # rows assumed for a held-out set that cannot be read here


@dataclass
class Fitting:
    """What is known of a run before its hardware is: its settings, its models and its data."""

    point: Point
    sources: Sources
    data: Prepared | None
    env: EnvTrial | None
    auxiliary: dict[str, AuxiliarySize]
    architecture: Callable[[RunConfig], Architecture]  # of the policy, under a config
    free_disk: float

    def plan(self, notes: Notes, shape: Shape | None = None) -> Plan:
        """Choose the run's hardware and batch sizes, and return its plan, whose config records the choices made.

        With a `shape` the run gets that part of its hardware, and its config still describes the whole.
        """
        config = self.point.config
        estimate = functools.partial(self._estimate, sharers=shape.sharers if shape else 1)
        workload = first_that_fits(replace(config, hardware=shape.hardware) if shape else config, estimate)
        obstacle = _obstacle(config, workload.model, self._prompt)
        if obstacle is None:
            notes.deferred.append("That sharing prompts matches the model's own forward pass needs the weights.")
        request = None
        if workload.placement.executor == "slurm":
            hardware = shape.hardware if shape else config.hardware
            checkpoint_bytes = workload.host_and_disk.checkpoint_bytes
            request = build_request(hardware, workload.placement, workload.host_bytes, checkpoint_bytes)
        typical = self.data.splits.statistics.median_prompt if self.data and self.sources.tokenizer else self._prompt
        speed = Speed(workload, max(typical, self._played_prompt), self.env)
        forecast = Forecast(speed, _max_steps(config, self.data), request.working_seconds if request else None)
        if classifier := self.auxiliary.get("classifier"):
            output = "logit" if classifier.outputs == 1 else "probability"
            config = with_choice(config, "reward.model.output", output, "by the number of the model's outputs")
        point = replace(self.point, config=with_choices_for_the_hardware(config, workload))
        plan = Plan(
            point, "", workload, obstacle, self.sources, self.data, None, {}, request, self.free_disk, notes, forecast
        )
        plan.env_trial = self.env
        plan.server_split = suggest_split(speed, estimate)
        plan.overflow = None if workload.fits else functools.partial(explain_overflow, workload, estimate)
        return plan

    @property
    def _played_prompt(self) -> int:
        """The tokens of the first prompt after an environment's reset, or 0 without one."""
        return len(self.env.first.prompt_ids) if self.env and self.env.first else 0

    @cached_property
    def _prompt(self) -> int:
        """The most tokens that a prompt may have."""
        config = self.point.config
        longest = (self.data and self.data.splits.statistics.longest_prompt) or config.dataset.max_prompt_length
        if config.envs_write_prompts:
            return max(longest, self._played_prompt, prompt_limit(config, self.architecture(config).context))
        return longest

    def _estimate(self, config: RunConfig, sharers: int) -> Workload:
        """Size the memory and the batches of a config, of which `sharers` runs use the same device at once."""
        model = self.architecture(config)
        prompt = self._prompt
        shared = _obstacle(config, model, prompt) is None
        placement = replace(place(config.hardware, config.rollout.vllm.server_gpus), sharers=sharers)
        against = reason_against_vllm(config, model, placement)
        named = {"": self.sources.model} | self.sources.auxiliary
        merges = tuple(role for role, source in named.items() if source and source.needs_merging)
        if self.data:
            held_out = {name: len(rows) for name, rows in self.data.splits.evaluated.items()}
        else:
            held_out = _expected_held_out(config)
        images = expected_images(config, self.data, prompt, self.env.images if self.env else None)
        return Workload(config, model, placement, prompt, shared, self.auxiliary, merges, against, held_out, images)


def _max_steps(config: RunConfig, data: Prepared | None) -> int | None:
    """The number of training steps, or None if it depends on data that cannot be read here."""
    if not config.trains:
        return 0
    return config.total_steps(len(data.splits.train)) if data else config.train.max_steps


def _expected_held_out(config: RunConfig) -> dict[str, int]:
    """A guess at the number of rows in each held-out set, for data that cannot be read here."""
    size = config.dataset.eval_size
    own = 0
    if config.train.evaluates:
        own = config.eval.limit or (int(size) if size >= 1 else USUAL_HELD_OUT)
    return {"": own} | {name: one.eval.limit or USUAL_HELD_OUT for name, one in config.eval_sets.items()}


def _obstacle(config: RunConfig, model: Architecture, prompt: int) -> str | None:
    """Why a group's completions cannot share one forward pass over their prompt, or None if they can."""
    if config.uses_stock_trl:
        return f"{config.algo.runner.name} runs each row whole"
    if not config.model.shared_prefix:
        return "model.shared_prefix is off"
    return obstacle_to_sharing(model.config, prompt + config.longest_completion(prompt), sees=config.model.sees)
