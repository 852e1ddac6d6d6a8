"""Save a run: decide when a checkpoint is due, and write it and the final model."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from algorithms.models.loading import save_tokenizer
from algorithms.reporting.logger import RunLogger
from algorithms.reporting.timekeeper import Timekeeper
from algorithms.rollout.reward_health import RewardHealth
from algorithms.run_state import RunState
from algorithms.runtime.process import Runtime
from algorithms.system.checkpoints import Checkpoints
from algorithms.system.run_folder import FINAL, TRAINER_STATE
from algorithms.training.saving import save_actor

log = logging.getLogger(__name__)


class Checkpointer:
    """Writes the models and the run's state into checkpoints. Every rank calls each of its methods."""

    def __init__(
        self, runtime: Runtime, state: RunState, checkpoints: Checkpoints, logger: RunLogger, timekeeper: Timekeeper
    ) -> None:
        self.runtime = runtime
        self.checkpoints = checkpoints
        self.logger = logger
        self.timekeeper = timekeeper
        self.state = state
        self.saved_step = self.state.step
        self.saved_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether to checkpoint the latest step: at the interval, on request, at the end, or as one to keep.

        An evaluation earns one if it is the best, or the last within the limits on perplexity and repetition.
        """
        job = self.runtime.job
        ranks = self.runtime.ranks
        control = self.runtime.control
        interval = job.interval(job.recipe.train.save_steps)
        # Only the main rank looks at its clock, since the ranks' clocks differ.
        is_time = ranks.is_main and interval.is_due(self.state.step, time.monotonic() - self.saved_at)
        is_wanted = control.wants_save
        control.wants_save = False
        is_special = self.state.step in (self.state.last_step, *self.state.steps_to_keep)
        # The clock alone would leave a short run no history.
        is_milestone = job.sizes.history and interval.seconds and self.state.step % job.milestone_steps == 0
        return any(ranks.gather(is_wanted or is_time)) or is_special or bool(is_milestone)

    def save(self, save_optimizer: Callable[[Path], None]) -> None:
        """Write a checkpoint of the last finished step, unless it is saved already or too many of its rewards failed.

        `save_optimizer` writes the optimiser's state into the folder that it is given.
        """
        step = self.state.step

        def write(checkpoint: Path) -> None:
            save_optimizer(checkpoint)
            self._save_models(checkpoint)
            self.logger.save(checkpoint)

        with self.runtime.control.phase("saving"):
            if step == self.saved_step or self._is_in_an_outage():
                self.logger.flush()
                return
            start = time.monotonic()
            self.checkpoints.save(step, write, self.state.steps_to_keep)
            self.saved_step = step
            self.saved_at = time.monotonic()
            self.timekeeper.record("save", self.saved_at - start)
            self.timekeeper.write()
        log.info("Saved checkpoint-%d.", step)

    def save_final_model(self) -> None:
        """Write the trained models with their tokenizers into the run's folder final/."""
        self.logger.flush()
        with self.runtime.control.phase("saving"), self.checkpoints.publishing(FINAL) as folder:
            self._save_models(folder)
            if self.runtime.ranks.is_main:
                self.state.trainer.save_to_json(str(folder / TRAINER_STATE))
                for role, actor in self.runtime.actors.items():
                    save_tokenizer(actor.tokenizer, folder / (role or ""))

    def _is_in_an_outage(self) -> bool:
        """Whether so many of the latest step's rewards failed that a resumed run should take that step again."""
        health = RewardHealth(self.runtime.job.recipe.reward.max_error_rate)
        return self.state.step < self.state.last_step and any(map(health.is_outage, self.state.error_rates[-1:]))

    def _save_models(self, folder: Path) -> None:
        for role, actor in self.runtime.actors.items():
            self.runtime.control.heartbeat()
            save_actor(actor, folder / (role or ""), writes=self.runtime.ranks.is_main)
