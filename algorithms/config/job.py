"""All that the trainer is told: the user's settings (`Recipe`), and the plan's sizes and files (`Job`)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from annotated_types import Ge, Lt

from algorithms.config.algo import AlgoConfig
from algorithms.config.dataset import DatasetConfig
from algorithms.config.env import EnvChoice, EnvConfig
from algorithms.config.evaluation import PERPLEXITY, EvalConfig
from algorithms.config.intervals import Every, Interval
from algorithms.config.model import ModelConfig
from algorithms.config.optimizers import OPTIMIZERS
from algorithms.config.rollout import RolloutConfig
from algorithms.config.runners import Evaluation, StockTrainer
from algorithms.config.train import TrainConfig, WandbConfig
from algorithms.config.usage import (
    IN_ANY_ROLLOUT,
    IN_TRAINING,
)
from rewards.config import DATASET_COLUMN, RewardConfig
from rewards.setting_marks import (
    LABEL,
    RESUMABLE,
    SELECTS_CONTENT,
    TUNING,
    UsedIf,
)


@dataclass
class Recipe:
    """All settings that say what to train and how. The launcher adds those that say where the job runs."""

    seed: Annotated[int, Ge(0), Lt(2**32), TUNING] = 42
    """Seeds the order of prompts, sampling, and the adapters' first values."""
    model: ModelConfig = field(default_factory=ModelConfig)
    dataset: Annotated[DatasetConfig, SELECTS_CONTENT] = field(default_factory=DatasetConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: Annotated[RolloutConfig, IN_ANY_ROLLOUT] = field(default_factory=RolloutConfig)
    train: Annotated[TrainConfig, IN_TRAINING] = field(default_factory=TrainConfig)
    eval: Annotated[EvalConfig, UsedIf(lambda run: run.train.evaluates)] = field(default_factory=EvalConfig)
    wandb: Annotated[WandbConfig, RESUMABLE] = field(default_factory=WandbConfig)
    env: Annotated[EnvConfig, UsedIf(lambda run: run.envs)] = field(default_factory=EnvConfig)
    derived: Annotated[dict[str, str], LABEL] = field(default_factory=dict, metadata={"omegaconf_ignore": True})
    """Not a setting: for each key whose value the plan derived, the reason for that value."""

    @property
    def trains(self) -> bool:
        """Whether the run changes weights. The run of `launch eval` does not."""
        return not isinstance(self.algo.runner, Evaluation)

    @property
    def can_reshard(self) -> bool:
        """Whether a checkpoint of this run can be resumed on another number of ranks."""
        return OPTIMIZERS[self.train.optim].can_reshard and not self.uses_stock_trl

    @property
    def uses_stock_trl(self) -> bool:
        """Whether one of TRL's own trainers runs the model, in place of this project's loop and forward pass."""
        return isinstance(self.algo.runner, StockTrainer)

    @property
    def is_supervised(self) -> bool:
        """Whether the run learns from the dataset's own completions, as SFT and DPO do, and samples none."""
        return self.algo.needs.supervised

    @property
    def samples_in_training(self) -> bool:
        """Whether the run learns from completions that it samples."""
        return self.trains and not self.is_supervised

    @property
    def learns_from_rewards(self) -> bool:
        """Whether the reward drives the weight updates. If not, the reward is at most logged and evaluated."""
        return self.samples_in_training and self.algo.needs.rewards

    @property
    def reads_gold_completions(self) -> bool:
        """Whether the run imitates the dataset's completions, or measures their perplexity."""
        needs = self.algo.needs
        measured = any(PERPLEXITY in one.eval.metrics for one in self.evaluations.values())
        return needs.supervised or needs.sft_loss_weight > 0 or measured

    @property
    def masks_multi_turn_episodes(self) -> bool:
        """Whether the run leaves truncated completions out of the loss, and also has a limit on turns or tool calls."""
        has_turn_limit = any(part.env.max_turns for part in self.parts.values()) or self.rollout.tools.use
        return self.algo.mask_truncated_completions and bool(has_turn_limit)

    @property
    def completions_per_step(self) -> int:
        return self.train.prompts_per_step * self.algo.num_generations

    @property
    def updates_per_step(self) -> int:
        """The optimiser updates in one step: the passes over a rollout times its mini-batches."""
        completions = self.completions_per_step
        return self.algo.num_iterations * math.ceil(completions / (self.algo.mini_batch_size or completions))

    @property
    def eval_groups(self) -> str | None:
        """The column by whose values evaluation metrics are broken down: `eval.group_by`, or a mixture's dataset."""
        return self.eval.group_by or (DATASET_COLUMN if self.dataset.mixture else None)

    @property
    def all_rewards(self) -> RewardConfig:
        """The reward settings with every component that the run computes.

        If the run evaluates, the held-out metrics and the rewards of `eval.sets` are added at weight 0.
        """
        if not self.train.evaluates:
            return self.reward
        reward = self.eval.scoring(self.reward)
        known = [replace(part, weight=0.0) for part in reward.all_components().values()]
        more = {
            f"{name}/{part_name}": replace(part, weight=0.0)
            for name, recipe in self.eval_sets.items()
            for part_name, part in recipe.all_rewards.all_components().items()
            if replace(part, weight=0.0) not in known
        }
        return replace(reward, components=reward.components | more) if more else reward

    @property
    def eval_sets(self) -> dict[str, Self]:
        """For each of `eval.sets`, the recipe whose held-out rows, reward and `eval` settings are the set's."""
        return {
            name: replace(
                self,
                dataset=one.dataset(self.dataset, self.eval.prompt_template),
                env=self.env.overridden_by(one.env),
                reward=one.reward(self.reward, self.dataset),
                eval=self.eval.for_set(one.evaluation(self.dataset)),
            )
            for name, one in self.eval.sets.items()
        }

    @property
    def parts(self) -> dict[str, Self]:
        """The recipe of each part of `dataset.mixture`, with its own data, environment and sampling.

        Without a mixture this is the recipe itself, under "".
        """
        mixture = self.dataset.mixture
        if not mixture:
            return {"": self}
        return {
            name: replace(
                self,
                dataset=dataset,
                env=self.env.overridden_by(mixture[name].env),
                rollout=replace(self.rollout, **mixture[name].sampling),
            )
            for name, dataset in self.dataset.parts().items()
        }

    @property
    def envs(self) -> list[EnvConfig]:
        """The settings of each environment or agent that the run plays, in training or on a held-out set."""
        own = [part.env for part in self.dataset.mixture.values()] or [EnvChoice()]
        own += [one.env for one in self.eval.sets.values()]
        return list(filter(None, map(self.env.overridden_by, own)))

    @property
    def envs_write_prompts(self) -> bool:
        """Whether any environment's reset, or an agent, may write prompts that are longer than the dataset's."""
        return any(env.writes_prompts for env in self.envs)

    @property
    def has_turn_rewards(self) -> bool:
        """Whether the run trains in an environment whose `step` rewards single turns."""
        return self.samples_in_training and any(part.env.is_stepped for part in self.parts.values())

    @property
    def evaluations(self) -> dict[str, Self]:
        """The recipe of each held-out set, by name: this recipe under "" for the run's own, and then `eval_sets`."""
        return {"": self} | self.eval_sets

    @property
    def corpora(self) -> dict[str, tuple[str, str]]:
        """The (setting's key, path) of each text corpus that tools and rewards read, by its use, such as "search"."""
        named = {"search": ("rollout.tools.search_corpus", self.rollout.tools.search_corpus)} | self.reward.corpora
        return {use: (key, path) for use, (key, path) in named.items() if path}

    def total_steps(self, rows: int) -> int:
        """The number of steps in the run, given the number of training rows.

        TRL's supervised trainers end each epoch with a smaller step on the remaining rows.
        """
        train = self.train
        if self.is_supervised:
            rows = math.ceil(rows / train.prompts_per_step) * train.prompts_per_step
        return train.max_steps or math.ceil(train.num_train_epochs * rows / train.prompts_per_step)

    def epochs_after(self, step: int, rows: int) -> float:
        """The epochs, with their fraction, that `step` steps make over a training set of `rows` rows."""
        size = self.train.prompts_per_step
        if not self.is_supervised:
            return step * size / rows
        epochs, steps = divmod(step, math.ceil(rows / size))
        return epochs + steps * size / rows

    def longest_completion(self, prompt_tokens: int) -> int:
        """The most tokens that a completion may have after a prompt of this length, in training or evaluation."""
        rollouts = [recipe.eval.decoding(self.rollout) for recipe in self.evaluations.values()]
        rollouts += [replace(self.rollout, **part.sampling) for part in self.dataset.mixture.values()]
        return max(rollout.room_after(prompt_tokens) for rollout in (self.rollout, *rollouts))


@dataclass(frozen=True)
class ModelFiles:
    """Where a job finds one model's weights, tokenizer and adapters on disk."""

    weights: str  # the local folder of the weights
    tokenizer: str  # the local folder of the tokenizer
    commit: str | None  # the model's commit on the Hub, or None if it is not from the Hub
    # The remaining fields are for a model from a parent run or from a folder of adapters. For such a model the job
    # creates the `weights` or `adapter` folder when it starts.
    saved: str | None = None  # the parent run's final/ or checkpoint folder
    step: int = 0  # the step at which the parent must have saved these weights
    pinned: str | None = None  # the folder in which the parent's files, or the adapters, are kept for this run
    base: str | None = None  # if the pinned files are adapters: the folder of the weights that they adapt
    adapter: str | None = None  # the same as `pinned` if the adapters stay unmerged, and else None
    precision: str = "float32"  # the dtype that the model was trained in
    shape: str | None = None  # a folder that already exists and has the model's config.json
    adapters_from: str | None = None  # a folder of adapters that belongs to no run. `saved` is then None


@dataclass(frozen=True)
class Sizes:
    """The step count, batch sizes and memory choices that the plan derived from the data and the hardware."""

    max_steps: int
    micro_batch_tokens: int
    generation_batch: int  # the completions that a rank generates at once
    micro_batch_size: int = 1  # the completions of full length that fit into `micro_batch_tokens`
    gradient_checkpointing: bool = False
    engine: str = "builtin"  # the generation engine: builtin or vllm
    vllm_bytes: float = 0  # the memory that vLLM takes on each rank's device, if it shares that device
    vllm_bytes_without_cache: float = 0  # the part of that for its weights and working memory
    vllm_least_cache_bytes: float = 0  # its KV cache for one completion of full length
    vllm_replicas: int = 1  # the vLLM servers among which a node's `rollout.vllm.server_gpus` are divided
    folds: bool = False  # whether there is room to generate with a copy of the weights, LoRA merged in
    precision: str | None = None  # what model.dtype=auto means on this hardware
    prompt_tokens: int = 0  # the most tokens in a prompt once an environment's reset has added to it
    gathers: bool = False  # under ZeRO-3, whether there is room to generate with the whole model on each rank
    history: int = 0  # how many older checkpoints are kept, besides the newest and those of special steps


@dataclass(frozen=True)
class Rungs:
    """The steps after which a hyperparameter search compares this run with others.

    Each of these steps is logged, whatever the logging interval says.
    """

    steps: tuple[int, ...] = ()
    evaluate: bool = False  # whether the run is also evaluated at each of these steps
    judge: Callable[[int], None] | None = None  # called on the main rank with the step; it may ask the run to stop


@dataclass(frozen=True)
class Optimization:
    """The settings from which an optimiser and its learner are built: schedule, ZeRO stage, precision and offload."""

    train: TrainConfig
    critic_learning_rate: float | None
    zero_stage: int  # 2 or 3, or 0 without DeepSpeed
    bfloat16: bool
    lora: bool
    offload: bool


@dataclass(frozen=True)
class Job:
    """A planned run as the trainer receives it: the recipe, the derived sizes, and the paths of inputs and outputs."""

    recipe: Recipe
    sizes: Sizes
    model_files: ModelFiles
    examples_file: Path
    folder: Path
    auxiliary_files: dict[str, ModelFiles] = field(default_factory=dict)  # by their roles in auxiliary_models.py
    on_gpu: bool = False
    offload_optimizer: bool = False
    name: str = "run"
    sweep: str | None = None
    logged_config: dict[str, Any] = field(default_factory=dict)
    rungs: Rungs = Rungs()
    first_folder: Path | None = None  # where the run was created; it may have been moved since
    timings_file: Path | None = None  # where the measured times and memory go
    shards_weights: bool = False  # whether the weights are sharded over the ranks (ZeRO-3)
    branch_step: int = 0  # the step at which the run has branched from another. It never goes back further

    @property
    def milestone_steps(self) -> int:
        """The steps between the checkpoints that are saved as something to go back to: a tenth of the run, or 10."""
        return max(10, self.sizes.max_steps // 10)

    def interval(self, value: Every) -> Interval:
        """Parse an interval setting, such as `train.save_steps`, against this job's number of steps."""
        return Interval.parse(value, self.sizes.max_steps)

    def optimization(self, ranks: int) -> Optimization:
        """The optimiser settings for training this job on `ranks` ranks."""
        model = self.recipe.model
        rate = self.recipe.algo.needs.critic_learning_rate
        stage = zero_stage(model, ranks, self.on_gpu, self.shards_weights)
        bfloat16 = model.dtype == "bfloat16"
        return Optimization(self.recipe.train, rate, stage, bfloat16, bool(model.lora.r), self.offload_optimizer)


PREFILL_TOKENS = {True: 16_384, False: 512}
"""The most tokens of several prompts that the built-in engine reads in one pass, by whether it runs on a GPU."""

IMAGE_CACHE_BYTES = 1_000_000_000
"""The most that a rank's device holds of a frozen vision tower's features."""

ZERO_BUCKET = 100_000_000
"""The number of gradient values that ZeRO sends at a time."""


def zero_stage(model: ModelConfig, ranks: int, on_gpu: bool, shards_weights: bool) -> int:
    """The ZeRO stage that the run trains under, or 0 for a plain optimiser.

    One GPU needs stage 2 too: a step of 1e-6 would vanish without float32 master weights.
    """
    if shards_weights:
        return 3
    return 2 if on_gpu or ranks > 1 or model.dtype == "bfloat16" else 0
