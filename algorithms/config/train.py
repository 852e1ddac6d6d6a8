"""The `train` and `wandb` settings."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from algorithms.config.intervals import Every, Interval
from algorithms.config.optimizers import OPTIMIZERS
from algorithms.config.usage import (
    OF_THE_LEARNING_RATE,
)
from rewards.setting_marks import (
    EXTENDABLE,
    RESUMABLE,
    TUNING,
    Derived,
    UsedIf,
)

Schedule = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]


@dataclass
class TrainConfig:
    """The `train` settings: run length, optimiser and schedule, and how often to log, evaluate and save."""

    prompts_per_step: Annotated[int, Ge(1), Derived(("dataset", "dataset.path"))] = 8
    """Prompts in a step, which is one rollout with all its updates. Derived: 8 on CPUs, and up to 64 on GPUs."""
    num_train_epochs: Annotated[float, Gt(0), EXTENDABLE, UsedIf(lambda run: not run.train.max_steps)] = 1.0
    """Passes over the training prompts."""
    max_steps: Annotated[int | None, Ge(1), EXTENDABLE] = None
    """Train for this many steps. null: for num_train_epochs."""
    learning_rate: Annotated[float, Ge(0), Derived(OF_THE_LEARNING_RATE), TUNING] = 1e-6
    """The learning rate at the peak of its schedule. Derived from the algorithm, LoRA or not, and the model's size."""
    lr_scheduler_type: Annotated[str, Schedule] = "constant_with_warmup"
    """The learning rate's schedule, by its name in transformers. It advances once per step."""
    lr_scheduler_kwargs: dict[str, Any] = field(default_factory=dict)
    """Options of the learning rate's schedule, such as min_lr_rate for cosine_with_min_lr."""
    warmup_steps: Annotated[float, Ge(0)] = 0
    """Steps of linear learning-rate warm-up, or a share of the run if below 1."""
    optim: Annotated[str, Literal[*OPTIMIZERS]] = "adamw_torch"
    """The optimiser, by its name in transformers."""
    adam_beta1: Annotated[float, Ge(0), Lt(1), UsedIf(lambda run: "betas" in OPTIMIZERS[run.train.optim].takes)] = 0.9
    """Decay of the gradient average, in Adam and Lion."""
    adam_beta2: Annotated[float, Ge(0), Lt(1), UsedIf(lambda run: "betas" in OPTIMIZERS[run.train.optim].takes)] = 0.999
    """The second decay rate of Adam and Lion."""
    adam_epsilon: Annotated[float, Gt(0), UsedIf(lambda run: "eps" in OPTIMIZERS[run.train.optim].takes)] = 1e-8
    """The small constant that is added to Adam's denominator."""
    weight_decay: Annotated[float, Ge(0), TUNING] = 0.0
    """Weight decay. It applies to matrices, not to biases and norms."""
    max_grad_norm: Annotated[float, Ge(0), TUNING] = 1.0
    """Gradients are clipped to this norm. 0: never."""
    max_steps_without_signal: Annotated[int | None, Ge(1), RESUMABLE] = 20
    """A run saves and fails if its rewards have never differed after this many steps. null: it goes on."""
    on_collapse: Annotated[str, Literal["continue", "stop", "roll_back"], EXTENDABLE] = "continue"
    """What a run does when its reward collapses. Each choice keeps the last healthy checkpoint."""
    max_rollbacks: Annotated[int, Ge(1), EXTENDABLE, UsedIf(lambda run: run.train.rolls_back)] = 3
    """With train.on_collapse=roll_back: how often the run goes back, each time at half the rate. Then it stops."""
    gradient_checkpointing: Annotated[bool | None, RESUMABLE] = None
    """Recompute each layer in the backward pass: far less memory, a third more time. null: only if memory is short."""
    micro_batch_tokens: Annotated[int | None, Ge(1), RESUMABLE] = None
    """Tokens in one forward pass. Results differ only by rounding, more so in bfloat16. null: derived from memory."""
    logging_steps: Annotated[Every, RESUMABLE] = 1
    """Log averaged metrics every so many steps, or every share of the run."""
    eval_steps: Every = "25%"
    """Evaluate every so many steps or share of the run, and at the start and the end. 0: never."""
    save_steps: Annotated[Every, RESUMABLE] = "10m"
    """Save every so many steps (2_000), share of the run (0.1) or time (5m). Always at the end and when stopped."""
    save_total_limit: Annotated[int | None, Ge(1), RESUMABLE] = None
    """Keep only this many checkpoints, besides the best. null: the last two, and a thinned history of older ones."""
    history_disk_share: Annotated[float, Ge(0), Le(1), RESUMABLE] = 0.1
    """The share of the free disk that the history may take, for all of a sweep together. At most 100 GB a run."""
    log_prompts: Annotated[int | None, Ge(0), RESUMABLE] = None
    """Prompts per step whose completions go into completions.jsonl. null: all."""
    log_columns: Annotated[list[str], RESUMABLE] = field(default_factory=list)
    """Dataset columns to write beside each completion."""
    report_to: Annotated[list[str], Literal["wandb", "tensorboard"], RESUMABLE] = field(default_factory=list)
    """Where metrics go besides trainer_state.json."""

    @property
    def evaluates(self) -> bool:
        """Whether the run evaluates at all, which `train.eval_steps=0` turns off."""
        return bool(Interval.parse(self.eval_steps, 1))

    @property
    def rolls_back(self) -> bool:
        """Whether the run returns to a healthy checkpoint by itself when its reward collapses."""
        return self.on_collapse == "roll_back"

    @property
    def newest_checkpoints(self) -> int:
        """How many of its latest checkpoints the run keeps. With two, there is one to fall back on."""
        return self.save_total_limit or 2

    def warmup(self, total_steps: int) -> int:
        """The number of warm-up steps in a run of `total_steps` steps."""
        return math.ceil(self.warmup_steps * (total_steps if self.warmup_steps < 1 else 1))


@dataclass
class WandbConfig:
    """The `wandb` settings: the Weights & Biases project, team and tags of a run."""

    project: str = "rl-launch"
    """The W&B project, when train.report_to has wandb."""
    entity: str | None = None
    """The W&B team or user. null: your default."""
    tags: list[str] = field(default_factory=list)
    """Tags of the W&B run."""
