"""The RL loop: sample and score groups of completions, estimate advantages, and take optimiser steps."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from algorithms.algorithm import Algorithm
from algorithms.reporting.metrics import Metrics
from algorithms.rollout.batches import Batch, BatchOrder
from algorithms.rollout.scoring import RolloutContext
from algorithms.run_state import RunState
from algorithms.runtime.bookkeeper import Bookkeeper
from algorithms.runtime.failures import can_save_after, failing_together
from algorithms.runtime.process import FOR_A_STEP, Runtime
from algorithms.runtime.trained_models import TrainedModel, create_trained_models
from algorithms.system.stopwatch import Stopwatch
from algorithms.training.schedule import learning_rates


class FinishedStep(NamedTuple):
    """The result of one training step: its scored trajectories, their advantages and the metrics to log."""

    batch: Batch
    advantages: list[float]  # of each completion that the policy was trained on
    metrics: Metrics


def train_step(
    algorithm: Algorithm,
    models: Sequence[TrainedModel],
    runtime: Runtime,
    state: RunState,
    learning_rate: float,
    check_rewards: Callable[[Batch], None] = lambda _: None,
) -> FinishedStep:
    """Take the next training step: sample and score groups of completions, and update each model on them.

    `models` has the policy first, and then any reward model that learns. `check_rewards` sees the scored batch before
    any update, and may raise to drop the step. `state` is not advanced.
    """
    step = state.step
    runtime.seed_user_code(step, FOR_A_STEP)
    watch = Stopwatch(runtime.ranks.device, runtime.control)
    context = RolloutContext(step, state.trainer, watch, while_scoring=models[0].early_reference)
    position = state.position(runtime.job.recipe.train.prompts_per_step)

    batch = runtime.sampler.sample(BatchOrder(step, state.last_step - step - 1, context), position)
    check_rewards(batch)
    prepared = [model.prepare(batch.trained, watch) for model in models]
    credits = [failing_together(runtime.ranks, algorithm.credit, one.rollout) for one in prepared]
    metrics: Metrics = {}
    for model, rollout, credit in zip(models, prepared, credits, strict=True):
        with watch.phase("update"):
            metrics |= model.update(rollout, credit, step, learning_rate)

    return FinishedStep(batch, credits[0].per_completion(prepared[0].rollout.mask), metrics | watch.metrics())


def train(algorithm: Algorithm, books: Bookkeeper) -> None:
    """Train from the last checkpoint to the end. If asked to stop, save the last finished step and raise Stopped."""
    runtime = books.runtime
    state = books.state
    models = create_trained_models(algorithm, runtime)
    learning_rate = learning_rates(runtime.job.recipe.train, runtime.job.sizes.max_steps)

    def save_optimizers(checkpoint: Path) -> None:
        for model in models:
            model.save_optimizer(checkpoint)

    def save() -> None:
        books.checkpointer.save(save_optimizers)

    def check_rewards(batch: Batch) -> None:
        books.check_rewards(batch, save)

    if books.resumed_from:
        with runtime.control.phase("resuming"):
            for model in models:
                model.load_optimizer(books.resumed_from)
    if state.algorithm is not None:
        algorithm.state = dict(state.algorithm)
    try:
        books.evaluate_if_due(save)
        while state.step < state.last_step:
            rate = learning_rate(state.step) * state.rate_factor
            finished = train_step(algorithm, models, runtime, state, rate, check_rewards)
            state.algorithm = dict(algorithm.state)
            books.finish_step(*finished)
            books.evaluate_if_due(save)
            if books.checkpointer.is_due():
                save()
    except BaseException as error:
        has_stepped = any(model.updater.latest_step == state.step for model in models)
        if can_save_after(error, runtime.ranks, has_stepped=has_stepped):
            save()
        raise
    books.checkpointer.save_final_model()
