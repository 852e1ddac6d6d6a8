"""The plan of one run: everything that planning has found out about it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from algorithms.config.intervals import Interval
from algorithms.config.job import ModelFiles, Sizes
from algorithms.data.cache import Prepared
from launcher.config.points import Point
from launcher.config.schema import RunConfig
from launcher.planning.checks.environment import EnvTrial
from launcher.planning.checks.reward import RewardCheck
from launcher.planning.inputs.hub import ModelSource
from launcher.planning.packs.shape import Pack, Shape
from launcher.planning.preview import Preview
from launcher.planning.sizing.batch_sizes import Workload
from launcher.planning.sizing.forecast import Forecast
from launcher.planning.sizing.rehearsal import Rehearsal
from launcher.planning.slurm.nodes import billed_gpus
from launcher.planning.slurm.placement import GB, Placement
from launcher.planning.slurm.request import Request
from launcher.runs.branching import BranchPoint
from launcher.runs.identity import Identity
from launcher.runs.run import Run
from launcher.runs.snapshot import Snapshot

ROW_BYTES = 400  # of a logged completion's fields other than its texts
TOKEN_BYTES = 4  # of one token of a logged text
MOST_HISTORY = 10  # older checkpoints
MOST_HISTORY_BYTES = 100 * GB  # a shared file system's free space says nothing of a user's quota


@dataclass
class Notes:
    """What planning has to tell the user about a run, short of refusing it."""

    warnings: list[str] = field(default_factory=list)
    deferred: list[str] = field(default_factory=list)  # checks that cannot be made until the job runs
    blockers: list[str] = field(default_factory=list)  # what this machine lacks; a launch refuses until it is there
    earlier_run: str | None = None  # describes the run that the same command gave before, and how it differs


@dataclass
class Sources:
    """Where the files of a run's policy, tokenizer and auxiliary models are."""

    model: ModelSource | None  # the policy; None if its files are out of reach
    tokenizer: ModelSource | None
    auxiliary: dict[str, ModelSource]  # by role

    @property
    def all(self) -> list[ModelSource]:
        """The policy and the auxiliary models, which are the sources that have weights."""
        return [source for source in (self.model, *self.auxiliary.values()) if source]


@dataclass
class Plan:
    """One run as checked before launch: its derived settings, inputs, batch sizes, time forecast and SLURM request."""

    point: Point
    id: str  # of the existing run, or the id that a new run would get
    workload: Workload
    obstacle_to_sharing: str | None  # why a group's completions cannot share one pass over their prompt
    sources: Sources
    data: Prepared | None  # None if this machine lacks the dataset
    reward_check: RewardCheck | None
    user_code: dict[Path, Snapshot]
    request: Request | None  # None for a local run
    free_disk: float  # bytes, in runs_dir
    notes: Notes
    forecast: Forecast
    previews: list[Preview] = field(default_factory=list)  # empty without the data or the tokenizer
    rehearsal: Rehearsal | None = None  # None unless the user asked for a rehearsal
    env_trial: EnvTrial | None = None
    server_split: str | None = None  # advice on rollout.vllm.server_gpus
    identity: Identity | None = None  # matches a point to its run; None for a run that `launch resume` has named
    run: Run | None = None  # None unless the run exists already
    overflow: Callable[[], str] | None = None  # if memory is short: explains by how much, and what would fit
    branch_point: BranchPoint | None = None  # the checkpoint that a new branch goes on from
    runs_on_the_disk: int = 1  # the runs of its command, which share the room for their histories
    in_shape: Callable[[Shape], "Plan"] | None = None  # plans the same run on a part of its hardware
    pack: Pack | None = None  # how the run shares allocations with others of its sweep, if it does

    @property
    def config(self) -> RunConfig:
        return self.point.config

    @property
    def placement(self) -> Placement:
        return self.workload.placement

    @property
    def max_steps(self) -> int | None:
        return self.forecast.max_steps

    @property
    def billed_gpu_hours(self) -> float | None:
        """The GPU-hours that the site charges for the run, with its share of any GPUs that its job leaves idle."""
        hours = self.forecast.hours()
        gpus = self.pack.billed_gpus_per_run if self.pack else billed_gpus(self.config.hardware, self.placement)
        return hours and hours * gpus

    @property
    def logged_bytes(self) -> float:
        """The size of completions.jsonl and eval_completions.jsonl, if every completion has its full length."""
        config = self.config
        work = self.workload
        steps = self.max_steps or 0
        prompts = config.train.prompts_per_step
        if config.train.log_prompts is not None:
            prompts = min(prompts, config.train.log_prompts)
        rows = 0 if config.is_supervised else steps * prompts * config.algo.num_generations
        every = Interval.parse(config.train.eval_steps, steps).steps
        evaluations = steps // (every or steps or 1) + 2
        rows += evaluations * work.placement.ranks * sum(one.completions for one in work.evaluations)
        prompt = (self.data and self.sources.tokenizer and self.data.splits.statistics.median_prompt) or work.prompt
        return rows * (ROW_BYTES + TOKEN_BYTES * (prompt + work.completion))

    @property
    def most_saves(self) -> int:
        """How many checkpoints the run may write: at its intervals, after evaluations, and at its end."""
        steps = self.max_steps or 1000
        saving = Interval.parse(self.config.train.save_steps, steps)
        evaluating = Interval.parse(self.config.train.eval_steps, steps)
        saves = sum((steps - 1) // interval.steps for interval in (saving, evaluating) if interval.steps)
        if saving.seconds:
            saves += int(steps * self.forecast.timings.step_seconds / saving.seconds)
        return min(steps, saves + 1)

    @property
    def disk_bytes(self) -> float:
        """The most disk space that the run takes: checkpoints, merged models and logged completions."""
        disk = self.workload.host_and_disk
        return disk.disk_bytes + self.history * disk.checkpoint_bytes + self.logged_bytes

    @property
    def history(self) -> int:
        """How many older checkpoints the run keeps, besides the newest and the best."""
        train = self.config.train
        disk = self.workload.host_and_disk
        if train.save_total_limit or not self.config.trains:
            return 0
        spare = max(0.0, self.free_disk / self.runs_on_the_disk - disk.disk_bytes)
        room = min(train.history_disk_share * self.free_disk / self.runs_on_the_disk, spare, MOST_HISTORY_BYTES)
        return min(MOST_HISTORY, int(room / disk.checkpoint_bytes))

    @property
    def sizes(self) -> Sizes:
        """The number of steps, batch sizes and engine that the job is told to use."""
        assert self.max_steps is not None, "a plan with blockers is never started"
        return replace(self.workload.sizes(self.max_steps), history=self.history)

    @property
    def model_files(self) -> ModelFiles:
        assert self.sources.model, "a plan with blockers is never started"
        return self.sources.model.files(self.sources.tokenizer)

    @property
    def auxiliary_files(self) -> dict[str, ModelFiles]:
        return {name: source.files() for name, source in self.sources.auxiliary.items()}
