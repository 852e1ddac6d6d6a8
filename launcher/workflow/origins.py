"""Find the run or the checkpoint that new runs are based on."""

from pathlib import Path

from algorithms.system.run_folder import FINAL, checkpoints_in, step_of
from launcher.config.from_run import Origin
from launcher.config.paths import change_paths
from launcher.config.points import PointOrigin
from launcher.config.schema import RunConfig
from launcher.runs.follow_moved_run import followed
from launcher.runs.moved_paths import for_targets
from launcher.runs.parents import Saved, final_step
from launcher.runs.run import Run
from launcher.runs.store import Store
from rewards.errors import InputError


def origin_of(word: str, store: Store, checkpoint: str | None = None) -> Origin:
    """Load the training run that `word` names. With a choice of `checkpoint`, new runs branch from that."""
    runs = store.find(word)
    if len(runs) > 1:
        raise InputError(f"This command takes one run, and {word} has {len(runs)}. Name one: see launch status.")
    run = followed(runs[0])
    config = config_with_its_code(run)
    if not config.trains:
        raise InputError(f"Run {run.id} is an evaluation. Name a run that trains, or use launch eval.")
    if checkpoint is None:
        return Origin(PointOrigin(run.folder), f"from-{run.id}", config, run.record.overrides)
    saved = _checkpoint_of(run, checkpoint)
    if run.record.model.commit:  # the Hub's model may have changed since
        config.model.revision = run.record.model.commit
    label = f"{run.record.name}-from-{step_of(saved)}"
    return Origin(PointOrigin(run.folder, True, saved), label, config, run.record.overrides)


def config_with_its_code(run: Run) -> RunConfig:
    """A run's config, in which each of the user's files that is gone is replaced by the run's copy of it."""
    copies = {str(file): str(copy) for file, copy in run.frozen_copies.items() if not file.exists()}
    config = run.config()

    def at_hand(path: str) -> str:
        return copies.get(path, path)

    change_paths(config, at_hand, for_targets(at_hand))
    return config


def _checkpoint_of(run: Run, choice: str) -> Path:
    """The folder of the run's checkpoint that `choice` names. Only a checkpoint holds the optimiser, and not final/."""
    saved = Saved.chosen(run, choice)
    folder = run.folder / f"checkpoint-{final_step(run)}" if saved.name == FINAL else saved.folder
    if not folder.exists():
        steps = ", ".join(str(step_of(one)) for one in checkpoints_in(run.folder)) or "none"
        raise InputError(
            f"Run {run.id} has no checkpoint of its {choice} model, so its optimiser is gone. It has: {steps}. "
            f"To train on with a new optimiser, launch a run with model.path={run.id}."
        )
    return folder
