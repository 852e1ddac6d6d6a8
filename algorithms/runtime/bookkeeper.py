"""What happens between the steps of any runner: recording, evaluating, saving, and checking the run's health."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Self

from algorithms.evaluation.evaluator import evaluate_each
from algorithms.evaluation.guard import drift
from algorithms.reporting.episode_metrics import episode_metrics, metrics_by_part
from algorithms.reporting.logger import RunLogger
from algorithms.reporting.metrics import Metrics, trajectory_metrics
from algorithms.reporting.timekeeper import Timekeeper
from algorithms.rollout.batches import Batch
from algorithms.rollout.reward_health import WINDOW, RewardHealth, error_rate
from algorithms.runtime import futility
from algorithms.runtime.best_checkpoint import note_best_and_healthy, refuse_if_degraded
from algorithms.runtime.checkpointer import Checkpointer
from algorithms.runtime.collapse_watch import CollapseWatch
from algorithms.runtime.process import FOR_AN_EVALUATION, Runtime
from algorithms.runtime.timetable import Timetable
from algorithms.system.control import Stopped
from algorithms.system.rollbacks import RolledBack, discard_abandoned_checkpoints
from algorithms.system.run_folder import loss_of_finished_work
from algorithms.trajectory import Trajectory
from rewards.errors import RunError

log = logging.getLogger(__name__)


class Bookkeeper:
    """Does the work between training steps: counting, logging, evaluating, and checking that the run may go on.

    It holds the run's state, for the RL loop and for TRL's trainers alike. Every rank has one.
    """

    def __init__(self, runtime: Runtime) -> None:
        """Restore the run's state and logs from its newest intact checkpoint, `resumed_from`, if it has one.

        The caller must then load that checkpoint's weights.
        """
        job = runtime.job
        ranks = runtime.ranks
        stage = job.optimization(ranks.size).zero_stage
        keep = job.recipe.train.newest_checkpoints
        checkpoints = runtime.parts.checkpoints(job.folder, ranks, runtime.control, keep, stage, job.sizes.history)
        if ranks.is_main:
            discard_abandoned_checkpoints(job.folder)
        self.runtime = runtime
        self.resumed_from = checkpoints.latest()
        if problem := loss_of_finished_work(job.folder):
            raise RunError(problem)
        self.timetable = Timetable(job, len(runtime.sampler.prompts))
        self.state = self.timetable.state_at(self.resumed_from)
        if self.state.step < job.branch_step:
            raise RunError(f"This branch has lost its checkpoint-{job.branch_step}. Branch again, with --fresh.")
        self.first_step = self.state.step  # the steps that were finished when this process began
        self.reward_health = RewardHealth(job.recipe.reward.max_error_rate)
        self.timekeeper = Timekeeper(job.timings_file, ranks)
        self.logger = RunLogger(job, self.state, ranks.is_main)
        self.checkpointer = Checkpointer(runtime, self.state, checkpoints, self.logger, self.timekeeper)
        self.collapse_watch = CollapseWatch(runtime, self.state, self.logger)
        self.collapse_watch.start()
        if self.resumed_from:
            log.info("Resuming from %s.", self.resumed_from.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.logger.close(succeeded=error_type in (None, Stopped, RolledBack))

    def check_rewards(self, batch: Batch, save: Callable[[], None]) -> None:
        """Raise RewardFailure if reward functions have crashed too often in this batch and the last few.

        If many crashed in this batch, `save` is called first, to checkpoint the step before it.
        """
        is_last = self.state.step + 1 == self.state.last_step or self.timetable.uses_up_the_epochs(batch.stream)
        self._check_rewards(batch.sampled, is_last, save)

    def finish_step(self, batch: Batch, advantages: Sequence[float], metrics: Metrics) -> None:
        """Count a step as finished, and record it. `advantages` are those of the trajectories that the batch kept."""
        state = self.state
        recipe = self.runtime.job.recipe
        sampled = batch.sampled
        self.timetable.count_step(state, batch.stream)
        state.error_rates = [*state.error_rates, error_rate(sampled)][-WINDOW:]
        if sampled:
            state.trainer.num_input_tokens_seen += sum(len(one.prompt_ids) + len(one.tokens) for one in sampled)
            metrics = trajectory_metrics(sampled) | metrics | batch.metrics
            metrics |= episode_metrics(self.runtime.sampler.prompts.envs, sampled)
            if recipe.dataset.mixture:
                metrics |= metrics_by_part(sampled)
            metrics |= futility.note_zero_variance(recipe, state, sampled)
        else:  # a supervised trainer counts its own tokens, and only it knows how many packed rows an epoch has
            state.trainer.num_input_tokens_seen = int(metrics.get("num_tokens", 0))
            if recipe.algo.args.get("packing"):
                state.trainer.epoch = metrics["epoch"]
        self.collapse_watch.note_step(metrics)
        by_index = dict(zip(batch.kept, advantages, strict=False))
        self.logger.log_step(sampled, by_index, metrics, is_due=self.timetable.is_logging_due(state))
        self.timekeeper.record("step", metrics["step_time"])
        self.runtime.control.step_finished(state.step)

    def evaluate_if_due(self, save: Callable[[], None]) -> None:
        """Evaluate the policy if that is due, and raise if the run has collapsed, has degraded or cannot learn.

        The run also stops here if a hyperparameter search drops it. If many of the evaluation's rewards fail, `save` is
        called first, so that a resumed run evaluates again.
        """
        runtime = self.runtime
        recipe = runtime.job.recipe
        state = self.state
        if runtime.evaluators and self.timetable.is_evaluation_due(state):
            self._evaluate(save)
        self.collapse_watch.check()
        refuse_if_degraded(recipe, state)
        if 0 < state.step < state.last_step:
            futility.refuse_if_mostly_cut_off(recipe, state.all_steps, state.step)
        if state.step > self.first_step:
            futility.refuse_if_without_signal(recipe, state.all_steps, state.step)
        rungs = runtime.job.rungs
        if rungs.judge and state.step in rungs.steps:
            if runtime.ranks.is_main:
                self.logger.flush()
                rungs.judge(state.step)
            runtime.passes.stop_if_asked()

    def _evaluate(self, save: Callable[[], None]) -> None:
        runtime = self.runtime
        state = self.state
        start = time.perf_counter()
        runtime.seed_user_code(state.step, FOR_AN_EVALUATION)
        with runtime.sampler.exclusively(), runtime.control.phase("evaluation"):
            answers, metrics = evaluate_each(runtime.evaluators, state.trainer)
        self._check_rewards([one for found in answers.values() for one in found], state.step == state.last_step, save)
        if runtime.job.recipe.trains:
            metrics |= drift(state.evaluation(0) if state.step else metrics, metrics)
        seconds = time.perf_counter() - start
        self.timekeeper.record("evaluation", seconds)
        self.logger.log_evaluation(answers, note_best_and_healthy(runtime.job, state, metrics | {"runtime": seconds}))

    def _check_rewards(self, trajectories: Sequence[Trajectory], is_last: bool, save: Callable[[], None]) -> None:
        self.reward_health.check(trajectories, self.state.error_rates, is_last=is_last)
        if self.reward_health.is_outage(error_rate(trajectories)):
            save()
