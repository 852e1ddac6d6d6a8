"""Give each model that a run trains what it needs to learn: the policy, and any reward model that learns too."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from algorithms.algorithm import Algorithm, Credit, needs_old_logprobs_first
from algorithms.engines.sampler import Support
from algorithms.models.actor import Actor
from algorithms.models.loading import recompute_layers_in_backward
from algorithms.models.reference import FrozenModel, load_reference
from algorithms.reporting.metrics import Metrics
from algorithms.runtime.process import Runtime
from algorithms.system.stopwatch import Stopwatch
from algorithms.training.early_reference import EarlyReference
from algorithms.training.objective import Objective
from algorithms.training.rollout_tensors import PreparedRollout, RolloutBuilder
from algorithms.training.update import Updater
from algorithms.trajectory import Trajectory


@dataclass
class TrainedModel:
    """A model that the RL loop trains, with its reference, its objective and its optimiser."""

    role: str | None  # which reward model it is. None for the policy
    rollouts: RolloutBuilder
    updater: Updater
    early_reference: EarlyReference | None  # None if the reference cannot run beside the rewards, or there is none

    def prepare(self, trajectories: Sequence[Trajectory], watch: Stopwatch) -> PreparedRollout:
        """Turn a step's trajectories into the tensors that this model trains on.

        A reward model that learns trains on the text that it generated while scoring each trajectory.
        """
        if self.role:
            algorithm = self.updater.objective.algorithm
            trajectories = [algorithm.turn_of(self.role, one, self.rollouts.recipe) for one in trajectories]
        return self.rollouts.build(trajectories, watch)

    def update(self, prepared: PreparedRollout, credit: Credit, step: int, learning_rate: float) -> Metrics:
        """Take this model's optimiser steps on one sampled batch, with the advantages in `credit`, and return metrics.

        A reward model's metrics are prefixed with its name, such as `reconstructor/`.
        """
        metrics = self.updater.update(prepared, credit, step, learning_rate)
        if not self.role:
            return metrics | {"learning_rate": learning_rate}
        metrics["reward"] = float(prepared.rollout.rewards.nanmean())
        return {f"{self.role}/{name}": value for name, value in metrics.items()}

    def save_optimizer(self, checkpoint: Path) -> None:
        """Write this rank's part of the trained weights and the optimiser's state into a checkpoint."""
        folder = checkpoint / (self.role or "")
        folder.mkdir(exist_ok=True)
        self.updater.objective.learner.save(folder)

    def load_optimizer(self, checkpoint: Path) -> None:
        """Restore the trained weights and the optimiser's state from a checkpoint."""
        self.updater.objective.learner.load(checkpoint / (self.role or ""))


def create_trained_models(algorithm: Algorithm, runtime: Runtime) -> list[TrainedModel]:
    """Start an optimiser for each model that learns, and load its frozen models. The policy comes first."""
    with runtime.control.phase("starting the optimiser"):
        return [_trained_model(algorithm, role, actor, runtime) for role, actor in runtime.actors.items()]


def _trained_model(algorithm: Algorithm, role: str | None, actor: Actor, runtime: Runtime) -> TrainedModel:
    """Set one model up for training, with the optimiser, reference and frozen models that the algorithm needs.

    `role` names the reward model that `actor` is, such as "reconstructor", and is None for the policy.
    """
    job = runtime.job
    recipe = job.recipe
    needs = recipe.algo.needs
    files = job.auxiliary_files
    runtime.control.heartbeat()
    if job.sizes.gradient_checkpointing:
        recompute_layers_in_backward(actor.policy.model)
    learner = runtime.parts.create_learner(actor.policy, job.optimization(runtime.ranks.size), runtime.ranks)
    runtime.control.heartbeat()
    reference = load_reference(actor, files.get(f"{role}_reference" if role else "reference"))
    named = [name for name in needs.all_frozen if f"algo.{name}" in files and not role]
    frozen = {name: FrozenModel(actor, files[f"algo.{name}"]) for name in named}
    support = None
    if job.sizes.engine == "vllm":
        support = Support(recipe.rollout, runtime.ranks.device, actor.stop_ids, actor.policy.inputs.unsampled_ids)
    rollouts = RolloutBuilder(
        recipe=recipe,
        policy=actor.policy,
        passes=runtime.passes,
        reference=reference,
        frozen={name: model for name, model in frozen.items() if name in needs.frozen_models},
        measures_first=needs_old_logprobs_first(algorithm, recipe.algo),
        masks_unscored=needs.token_rewards,
        support=support,
    )
    objective = Objective(
        algorithm=algorithm,
        learner=learner,
        passes=runtime.passes,
        max_completion_length=recipe.rollout.max_completion_length,
        compared={name: model for name, model in frozen.items() if name in needs.frozen_logits},
        top_entropy_quantile=needs.top_entropy_quantile,
        support=support,
    )
    # Under ZeRO-3 no rank can run a model alone, and dynamic sampling may drop the completions that were scored.
    early_reference = None
    if reference and not (job.shards_weights or runtime.rewards_use_the_device or needs.sampling_rounds):
        early_reference = EarlyReference(reference, actor.policy, runtime.passes, recipe.algo, runtime.parts.background)
    updater = Updater(objective, recipe.seed, needs.sft_loss_weight, may_stop=role is None)
    return TrainedModel(role, rollouts, updater, early_reference)
