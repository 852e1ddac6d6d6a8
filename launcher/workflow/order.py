"""What a user asks for with a launch, a plan or a branch."""

from dataclasses import dataclass

from launcher.config.schema import RunConfig


@dataclass(frozen=True)
class Order:
    """The overrides and options that describe one run, a sweep or a search."""

    overrides: list[str]
    multirun: bool = False
    config_dir: str | None = None
    points: str | None = None  # a YAML file of named points
    origin: str | None = None  # the run or the bundle whose settings the new runs start from
    checkpoint: str | None = None  # for a branch: the checkpoint of that run which they go on from

    @property
    def is_sweep(self) -> bool:
        return self.multirun or bool(self.points)

    @property
    def runs_dir(self) -> str:
        """The folder in which `origin` is looked for."""
        given = [word.partition("=")[2].strip("'\"") for word in self.overrides if word.startswith("runs_dir=")]
        return given[-1] if given else RunConfig.runs_dir
