"""Find and delete the checkpoints that no run needs any more. Call under the store's lock."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from algorithms.system.run_folder import FINAL, CollapseRecord, checkpoints_in, step_of
from launcher.runs.parents import best_step, final_step, healthy_step, last_tally
from launcher.runs.run import Run
from launcher.runs.status import Status

HEALTHY = "it is the last healthy one"

Needed = dict[tuple[str, str], str]
"""For a run's id and the name of one of its checkpoints, the id of a run that reads it."""


@dataclass
class Cleaning:
    """A plan for cleaning one run: the checkpoint folders to delete, and those to keep."""

    status: Status
    freed: dict[Path, int] = field(default_factory=dict)  # the folders to delete, with the bytes that each frees
    kept: dict[str, str] = field(default_factory=dict)  # the names of the checkpoints to keep, with the reasons

    @classmethod
    def of(cls, status: Status, needed: Needed) -> "Cleaning":
        """Decide which of a run's checkpoints and leftover folders can be deleted.

        A queued or running run is left alone. `needed` holds the checkpoints that other runs load a model from, which
        are kept.
        """
        run = status.run
        cleaning = cls(status)
        if status.busy:
            return cleaning
        checkpoints = checkpoints_in(run.folder)
        is_the_final_model = best_step(run) == final_step(run) and not run.config().eval.best
        reasons: dict[int | None, str] = {} if is_the_final_model else {best_step(run): "it is the best"}
        if checkpoints and not (status.state == "completed" and (run.folder / FINAL).is_dir()):
            reasons |= dict.fromkeys(last_tally(run).get("fallbacks", ()), "the run may roll back to it")
            reasons |= {healthy_step(run): HEALTHY, step_of(checkpoints[-1]): "the run resumes from it"}
        elif CollapseRecord.read(run.folder):
            reasons[healthy_step(run)] = HEALTHY
        leftovers = [*run.folder.glob("damaged-checkpoint-*"), *run.folder.glob(".*.partial")]
        for folder in (one for one in (*checkpoints, *leftovers) if one.is_dir() and not one.is_symlink()):
            reader = needed.get((run.id, folder.name))
            if reader:
                cleaning.kept[folder.name] = f"run {reader} needs it"
            elif folder in checkpoints and (reason := reasons.get(step_of(folder))):
                cleaning.kept[folder.name] = reason
            else:
                cleaning.freed[folder] = _own_bytes(folder)
        return cleaning

    def delete(self) -> None:
        """Delete the checkpoints and leftover folders that were chosen for removal, those in `freed`.

        Each is renamed first, so a kill leaves no partial checkpoint in its place.
        """
        for folder in sorted(self.freed):  # hidden leftovers sort first, and a renamed folder may need their names
            if folder.name.startswith("."):
                shutil.rmtree(folder)
            else:
                shutil.rmtree(folder.rename(folder.with_name(f".old-{folder.name}.partial")))


def needed_checkpoints(every: Sequence[Status]) -> Needed:
    """Find the checkpoints that these runs load a model or have branched from, which cleaning must keep.

    Returns a mapping from (owning run's id, checkpoint name) to the id of a run that reads it. Completed evaluations do
    not count.
    """
    needed: Needed = {}
    for status in every:
        if status.state != "completed" or status.max_steps:
            needed |= dict.fromkeys(_folders_read_by(status.run), status.run.id)
        if (branch := status.run.record.branch).step:
            needed[branch.parent, f"checkpoint-{branch.step}"] = status.run.id
    return needed


def _folders_read_by(run: Run) -> list[tuple[str, str]]:
    """Each (parent, child) pair of folder names in the paths of a run's models, to match (run id, checkpoint).

    Names are compared because a moved run's record holds outdated paths. Every pair is listed because a model may be in
    a subfolder of a checkpoint.
    """
    models = (run.record.model, *run.record.helpers.values())
    paths = [
        path for one in models for path in (one.saved, one.weights, one.tokenizer, one.base, one.adapters_from) if path
    ]
    return [pair for path in paths for pair in zip(Path(path).parts, Path(path).parts[1:], strict=False)]


def _own_bytes(folder: Path) -> int:
    """The bytes that deleting a folder frees. A file with another hard link, as under .shared/models, frees none."""
    found = (file.lstat() for file in folder.rglob("*") if not file.is_dir())
    return sum(one.st_size for one in found if one.st_nlink == 1)
