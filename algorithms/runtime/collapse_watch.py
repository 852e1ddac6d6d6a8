"""Watch the training reward for a collapse, and act on it as `train.on_collapse` says."""

import logging
from dataclasses import asdict, dataclass, replace

import numpy as np

from algorithms.health.collapse import before_the_best, find_collapse
from algorithms.reporting.logger import RunLogger
from algorithms.reporting.metrics import Metrics
from algorithms.run_state import RunState
from algorithms.runtime.process import Runtime
from algorithms.system.rollbacks import Rollback, RolledBack, record_rollback, rollbacks_of
from algorithms.system.run_folder import COLLAPSE, CollapseRecord, checkpoints_in, step_of
from rewards.atomic_files import write_json
from rewards.errors import RunError

log = logging.getLogger(__name__)

MIN_STEPS = 10  # before which no fall counts as a collapse


class Collapsed(RunError):
    """The run's reward has collapsed, and the run is set to stop then, or has used up its roll-backs."""


@dataclass
class CollapseWatch:
    """Notices a collapse of the reward, and pins the last healthy checkpoint, stops the run or rolls it back.

    Every rank has one and calls each of its methods. Where a roll-back goes follows from the run's state alone, and not
    from which checkpoints a clock or a preemption has added, so the run's result does not depend on timing.
    """

    runtime: Runtime
    state: RunState
    logger: RunLogger

    def start(self) -> None:
        """Apply the roll-backs that were decided after the loaded checkpoint was saved, and begin to watch."""
        job = self.runtime.job
        state = self.state
        rollbacks = self.runtime.ranks.from_main(rollbacks_of(job.folder))
        for rollback in rollbacks[state.rollbacks :]:
            self._apply(rollback)
        if not job.recipe.train.rolls_back:
            state.fallbacks = []
        elif not state.fallbacks:  # the run is new, or has only now been set to roll back
            milestones = [step for step in self._saved_steps() if step % job.milestone_steps == 0]
            self._fall_back_on({job.branch_step, *milestones})
        self._write_record()

    def note_step(self, metrics: Metrics) -> None:
        """Remember the reward of the step that has just finished. At a milestone, ask for a checkpoint to return to."""
        state = self.state
        if not self.runtime.job.recipe.learns_from_rewards:
            return
        state.rewards += [metrics["reward"]] if "reward" in metrics else state.rewards[-1:]
        if state.fallbacks and state.step % self.runtime.job.milestone_steps == 0:
            before_its_best = self._latest(state.fallbacks, before_the_best(np.array(state.rewards)))
            self._fall_back_on({state.fallbacks[0], before_its_best, state.fallbacks[-1], state.step})

    def check(self) -> None:
        """Look for a collapse. Raises Collapsed if the run is to stop, and RolledBack if it is to go back."""
        job = self.runtime.job
        train = job.recipe.train
        state = self.state
        goes_on = train.on_collapse == "continue"
        if len(state.rewards) < MIN_STEPS or not (found := find_collapse(np.array(state.rewards))):
            return
        if goes_on and state.collapse and self._step_after(found.healthy) <= state.collapse.step:
            return  # the reward has not been healthy since the collapse that is on record
        checkpoint = self._latest(state.fallbacks or [job.branch_step, *self._saved_steps()], found.healthy)
        record = CollapseRecord(state.step, str(found.fall), checkpoint, train.learning_rate * state.rate_factor)
        if train.rolls_back and state.rollbacks < train.max_rollbacks:
            self._roll_back(record)
        state.collapse = record
        self._write_record()
        news = f"reward has collapsed {record.fall}. To go back to before that: {record.way_back(job.folder.name)}"
        if not goes_on:
            raise Collapsed(f"Stopped at step {state.step}: {news}")
        self.runtime.control.ask_to_save()  # or a resumed run might prune the pinned checkpoint
        log.warning("At step %d, %s", state.step, news)

    def _fall_back_on(self, steps: set[int]) -> None:
        """Set the steps that a roll-back may return to, and keep the checkpoint that was the best at each of them."""
        state = self.state
        bests = state.bests_at_fallbacks | {str(state.step): state.trainer.best_global_step}
        state.fallbacks = sorted(steps)
        state.bests_at_fallbacks = {step: best for step, best in bests.items() if int(step) in steps}

    def _step_after(self, rewards: int) -> int:
        """The step by which so many of the watched rewards had come."""
        return self.state.step - len(self.state.rewards) + rewards

    def _latest(self, steps: list[int], rewards_before: int) -> int:
        """The latest of the ascending `steps` by which at most so many of the watched rewards had come, or the first.

        The weights of a step sample the next step's reward.
        """
        last = self._step_after(rewards_before)
        return max([steps[0], *(step for step in steps if step <= last)])

    def _saved_steps(self) -> list[int]:
        job = self.runtime.job
        steps = self.runtime.ranks.from_main([*map(step_of, checkpoints_in(job.folder))])
        return [step for step in steps if step >= job.branch_step]

    def _roll_back(self, collapse: CollapseRecord) -> None:
        """Record the decision to return to the last healthy checkpoint, and raise RolledBack."""
        job = self.runtime.job
        state = self.state
        if self.runtime.ranks.is_main:
            self.logger.flush()
            rollback = Rollback(
                from_step=state.step,
                to_step=collapse.checkpoint,
                fall=collapse.fall,
                position=state.position(job.recipe.train.prompts_per_step).position,
                fallbacks=[step for step in state.fallbacks if step <= collapse.checkpoint],
                seconds=_seconds_after(collapse.checkpoint, state),
            )
            record_rollback(job.folder, rollback)
        self.runtime.ranks.barrier()
        log.warning(
            "At step %d, reward has collapsed %s. Rolling back to step %d, with half the rate and other prompts.",
            *(state.step, collapse.fall, collapse.checkpoint),
        )
        raise RolledBack

    def _apply(self, rollback: Rollback) -> None:
        """Change the loaded state as a roll-back asks: half the learning rate, and the prompts after the collapse."""
        state = self.state
        position = state.position(self.runtime.job.recipe.train.prompts_per_step)
        state.stream = replace(position, position=rollback.position)
        state.rollbacks += 1
        state.rate_factor /= 2
        state.fallbacks = rollback.fallbacks
        state.collapse = None
        if state.trainer.best_global_step not in self._saved_steps():  # it was pruned before roll_back was set
            state.trainer.best_global_step = state.trainer.best_metric = state.trainer.best_model_checkpoint = None

    def _write_record(self) -> None:
        """Bring the file in which the launcher reads of a collapse up to date with the run's state."""
        file = self.runtime.job.folder / COLLAPSE
        if not self.runtime.ranks.is_main:
            return
        if self.state.collapse:
            write_json(file, asdict(self.state.collapse), make_folder=False)
        else:
            file.unlink(missing_ok=True)


def _seconds_after(step: int, state: RunState) -> float:
    """The seconds that the run's steps and evaluations after `step` have taken. A logged time is a mean over steps."""
    seconds = sum(entry["step_time"] for entry in state.unlogged)
    last = step
    for entry in state.trainer.log_history:
        if entry["step"] > step:
            seconds += entry.get("eval_runtime", 0.0)
            if "step_time" in entry:
                seconds += entry["step_time"] * (entry["step"] - last)
                last = entry["step"]
    return float(seconds)
