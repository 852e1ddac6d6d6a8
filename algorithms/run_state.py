"""How far a run has come. With the weights and the optimiser's state, this is all that a checkpoint holds."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from transformers import TrainerState

from algorithms.data.prompt_stream import StreamState
from algorithms.system.run_folder import COMPLETIONS, EVAL_COMPLETIONS, LOGGER_STATE, TRAINER_STATE, CollapseRecord

_NOT_IN_THE_TALLY = ("trainer", "last_step")


@dataclass
class RunState:
    """A run's step, its position in the data, and its record so far. It is the same on every rank."""

    last_step: int  # the step that the run ends with. It is not saved, since a resumed run may be longer
    trainer: Any = field(default_factory=TrainerState)  # the content of trainer_state.json, which rewards may read
    stream: StreamState | None = None  # the position in the data. None if each step so far took the next prompts
    algorithm: dict[str, float] | None = None  # the algorithm's own state after the last step. None: it starts anew
    error_rates: list[float] = field(default_factory=list)  # each recent step's share of rewards that failed
    flat_groups: float = 0.0  # the sum of each step's share of zero-variance groups
    healthy_step: int | None = None  # the last whose evaluation was within the limits, if there are any
    step_seconds: float | None = None  # a moving average
    unlogged: list[dict[str, float]] = field(default_factory=list)  # the metrics of the steps since the last logged one
    file_sizes: dict[str, int] = field(default_factory=lambda: {COMPLETIONS: 0, EVAL_COMPLETIONS: 0})
    rewards: list[float] = field(default_factory=list)  # the mean of each of the latest steps, to notice a collapse
    collapse: CollapseRecord | None = None
    fallbacks: list[int] = field(default_factory=list)  # the steps that a roll-back may return to. 0 is the start
    bests_at_fallbacks: dict[str, int | None] = field(default_factory=dict)  # the best step at each of those
    rollbacks: int = 0  # how often the run has rolled back
    rate_factor: float = 1.0  # by which those roll-backs have lowered the learning rate

    @classmethod
    def read(cls, checkpoint: Path, last_step: int) -> Self:
        """The state that a checkpoint holds."""
        names = {one.name for one in fields(cls)}
        tally = {
            name: value for name, value in json.loads((checkpoint / LOGGER_STATE).read_text()).items() if name in names
        }
        if tally.get("stream"):
            tally["stream"] = StreamState(**tally["stream"])
        if tally.get("collapse"):
            tally["collapse"] = CollapseRecord(**tally["collapse"])
        return cls(last_step, TrainerState.load_from_json(str(checkpoint / TRAINER_STATE)), **tally)

    def tally(self) -> dict[str, Any]:
        """Return, as plain values, the run's state that a checkpoint must hold besides trainer_state.json."""
        values = {name: value for name, value in vars(self).items() if name not in _NOT_IN_THE_TALLY}
        return values | {"stream": self.stream and vars(self.stream), "collapse": self.collapse and vars(self.collapse)}

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return int(self.trainer.global_step)

    def position(self, prompts_per_step: int) -> StreamState:
        """How far the finished steps have come through the training prompts."""
        prompts = self.step * prompts_per_step
        return self.stream or StreamState(prompts, prompts)

    def count_step(self, stream: StreamState | None) -> None:
        """Count one more step as finished, which has left the position in the data at `stream`."""
        self.trainer.global_step += 1
        self.stream = stream

    @property
    def all_steps(self) -> list[dict[str, float]]:
        """The metrics of the run so far: its logged entries, and each step since the last of those."""
        return [*self.trainer.log_history, *self.unlogged]

    @property
    def steps_to_keep(self) -> tuple[int | None, ...]:
        """The steps whose checkpoints are never pruned, some of which may be None.

        They are the best, the last whose evaluation was within its limits, and those to go back to after a collapse.
        """
        before_the_collapse = self.collapse.checkpoint if self.collapse else None
        for_roll_backs = *self.fallbacks, *(self.bests_at_fallbacks.get(str(step)) for step in self.fallbacks)
        return self.trainer.best_global_step, self.healthy_step, before_the_collapse, *for_roll_backs

    def evaluation(self, step: int) -> dict[str, float]:
        """The evaluation of step 0 or of the latest step, without the `eval_` prefix. Empty if that step has none."""
        history = self.trainer.log_history
        return {
            name.removeprefix("eval_"): value
            for entry in history[:1] + history[-1:]
            if entry["step"] == step
            for name, value in entry.items()
            if name.startswith("eval_")
        }
