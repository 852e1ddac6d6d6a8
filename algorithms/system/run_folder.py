"""The files that the trainer writes into a run folder, and the launcher reads."""

from dataclasses import dataclass, replace
from pathlib import Path

from rewards.atomic_files import read_json

TRAINER_STATE = "trainer_state.json"
COMPLETIONS = "completions.jsonl"
EVAL_COMPLETIONS = "eval_completions.jsonl"
PROGRESS = "progress.json"
COLLAPSE = "collapse.json"
FINAL = "final"
LOGGER_STATE = "tally.json"  # in each checkpoint
MANIFEST = "manifest.json"  # in each checkpoint


@dataclass(frozen=True)
class Progress:
    """A small summary of a run's last step, so that the status of a thousand runs reads no long history."""

    step: int = 0
    reward: float | None = None
    truncated: float | None = None  # the share of completions that were cut off
    step_seconds: float | None = None  # a running mean

    @classmethod
    def read(cls, folder: Path) -> "Progress":
        return cls(**(read_json(folder / PROGRESS) or {}))


@dataclass(frozen=True)
class CollapseRecord:
    """What the trainer has recorded of a run whose reward collapsed."""

    step: int  # at which the collapse was noticed
    fall: str  # the reward's levels, as in "from 0.8 to 0.1"
    checkpoint: int  # the step of the last healthy checkpoint, or 0 if none is saved
    learning_rate: float  # that the run had then, at the peak of its schedule

    @classmethod
    def read(cls, folder: Path) -> "CollapseRecord | None":
        """The collapse of the run in `folder`, or None if it has had none."""
        values = read_json(folder / COLLAPSE)
        return cls(**values) if values else None

    def way_back(self, run_id: str) -> str:
        """The command that goes on from the last healthy checkpoint, or else starts again, at half the rate."""
        start = f"branch {run_id} --checkpoint {self.checkpoint}" if self.checkpoint else f"--from {run_id}"
        return f"launch {start} train.learning_rate={self.learning_rate / 2:g}"


@dataclass(frozen=True)
class Timings:
    """The measured seconds that a run takes for one step, evaluation, save and start, and its peak memory."""

    steps: int  # how many steps were measured
    step_seconds: float
    evaluation_seconds: float | None  # None if none was measured
    save_seconds: float
    start_seconds: float  # importing, loading, resuming and warming up
    peak_gb: float  # the peak memory of the rank that needed most

    @classmethod
    def read(cls, file: Path) -> "Timings | None":
        """The timings in this file, or None if it is missing or damaged."""
        try:
            return cls(**read_json(file))
        except TypeError:
            return None

    @staticmethod
    def joined(parts: "list[Timings]") -> "Timings":
        """Merge several timing measurements of a run into one, based on the one that measured the most steps.

        The evaluation time comes from another measurement if that one has none, and the peak memory is the highest.
        """
        parts = sorted(parts, key=lambda part: -part.steps)
        evaluation = next((part.evaluation_seconds for part in parts if part.evaluation_seconds is not None), None)
        return replace(parts[0], evaluation_seconds=evaluation, peak_gb=max(part.peak_gb for part in parts))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoint folders in a run folder, oldest first."""
    named = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(named, key=step_of)


def model_files_in(saved: Path) -> list[Path]:
    """The files of a checkpoint or of final/ that transformers or PEFT loads."""
    patterns = ("*.safetensors", "*.safetensors.index.json", "*config.json", "*.py")
    return sorted(file for pattern in patterns for file in saved.glob(pattern) if not file.name.startswith("tokenizer"))


def saved_step(folder: Path) -> int:
    """Return the step of a run folder's newest checkpoint, or 0 if it has none."""
    return max(map(step_of, checkpoints_in(folder)), default=0)


def holds_step(saved: Path, step: int) -> bool:
    """Whether a checkpoint or final model was saved at `step`.

    The model of a run whose data ran out early also counts as that of its planned last step.
    """
    state = read_json(saved / TRAINER_STATE) or {}
    return step in (state.get("global_step"), state.get("max_steps"))


def loss_of_finished_work(folder: Path) -> str | None:
    """Return an error message if a run's final model is ahead of its checkpoints, and else None.

    Resuming such a run would train those steps again, and overwrite the final model.
    """
    finished = (read_json(folder / FINAL / TRAINER_STATE) or {}).get("global_step", 0)
    if finished <= saved_step(folder):
        return None
    return (
        f"Run {folder.name} finished step {finished}, but has no intact checkpoint of it, so it cannot go on. To train "
        f"on from its final model with a new optimiser, launch a new run with model.path={folder.name}."
    )
