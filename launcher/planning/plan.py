"""What planning finds out about one run."""

from dataclasses import dataclass, field
from pathlib import Path

from algorithms.config.job import ModelFiles, Sizes
from algorithms.data.prepare import Prepared
from launcher.config.points import Point
from launcher.config.schema import RunConfig
from launcher.planning.hub import Source
from launcher.planning.memory import Workload
from launcher.planning.placement import Placement
from launcher.planning.slurm_request import Request
from launcher.runs.snapshot import Snapshot


@dataclass
class Notes:
    warnings: list[str] = field(default_factory=list)
    deferred: list[str] = field(default_factory=list)  # checks that must wait
    blockers: list[str] = field(default_factory=list)  # what this machine lacks; a launch refuses until it is there


@dataclass
class Plan:
    point: Point
    id: str
    workload: Workload
    obstacle_to_sharing: str | None
    source: Source | None  # None if the model's files are out of reach
    tokenizer_source: Source | None
    data: Prepared | None
    reward_check: str | None
    user_code: dict[Path, Snapshot]
    request: Request | None
    free_disk: float
    notes: Notes

    @property
    def config(self) -> RunConfig:
        return self.point.config

    @property
    def placement(self) -> Placement:
        return self.workload.placement

    @property
    def max_steps(self) -> int | None:
        return self.config.train.total_steps(len(self.data.splits.train)) if self.data else self.config.train.max_steps

    @property
    def sizes(self) -> Sizes:
        assert self.max_steps is not None, "a plan with blockers is never started"
        return Sizes(self.max_steps, self.workload.micro_batch_tokens, self.workload.generation_batch)

    @property
    def model_files(self) -> ModelFiles:
        assert self.source and self.tokenizer_source, "a plan with blockers is never started"
        return ModelFiles(str(self.source.folder), str(self.tokenizer_source.folder), self.source.commit)
