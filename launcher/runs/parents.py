"""Use one run's saved model as an input of another run. The run that saves it, the parent, may still be training."""

import contextlib
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from algorithms.config.job import ModelFiles
from algorithms.system.run_folder import (
    FINAL,
    LOGGER_STATE,
    TRAINER_STATE,
    CollapseRecord,
    checkpoints_in,
    holds_step,
    saved_step,
    step_of,
)
from launcher.runs import digests
from launcher.runs.follow_moved_run import followed
from launcher.runs.inputs import refuse_if_changed
from launcher.runs.run import RECORD, Run
from launcher.runs.store import Store
from rewards.atomic_files import read_json
from rewards.disk_cache import digest
from rewards.errors import InputError


@dataclass(frozen=True)
class Saved:
    """A run's final model, or one of its checkpoints."""

    run_folder: Path
    name: str = FINAL

    @classmethod
    def named(cls, word: str, store: Store) -> "Saved | None":
        """Resolve a run's id, name or folder, perhaps with a suffix such as /best or /checkpoint-N, to a saved model.

        Returns None if `word` names no run.
        """
        head, _, tail = word.rpartition("/")
        if re.fullmatch(rf"{FINAL}|best|healthy|last|checkpoint-\d+", tail):
            choice = tail
        else:
            head = word
            choice = FINAL
        if (Path(head) / RECORD).is_file():
            found = [Run(Path(head).resolve())]
        else:
            found = [] if not head or "/" in head or Path(word).exists() else store.matching(head)
        if len(found) > 1:
            raise InputError(f"{head} could be any of the runs {', '.join(run.id for run in found[:10])}. Give the id.")
        if found and choice.startswith("checkpoint-"):  # a deleted checkpoint may still be pinned under .shared
            return cls(found[0].folder, choice)
        return cls.chosen(found[0], choice) if found else None

    @classmethod
    def chosen(cls, run: Run, choice: str | None) -> "Saved":
        """Select a run's saved model by `choice`: best, healthy, last, final or a step.

        Without a choice it is the final model, or the best checkpoint of a finished run that sets eval.best. Raises
        InputError if the run has no such checkpoint.
        """
        if choice is None:
            is_ranked = best_step(run) and (run.folder / FINAL).exists() and run.config().eval.best
            choice = "best" if is_ranked else FINAL
        steps = list(map(step_of, checkpoints_in(run.folder)))
        last = max(steps, default=None)
        named_steps = {"best": best_step(run), "healthy": healthy_step(run), "last": last}
        step = named_steps.get(choice, choice.removeprefix("checkpoint-"))
        is_cleaned = choice in ("last", "healthy") and not steps and final_step(run)  # only the final model is left
        if (
            choice == FINAL
            or is_cleaned
            or (choice == "best" and step not in steps and step and step == final_step(run))
        ):
            return cls(run.folder)
        if str(step) not in map(str, steps):
            hint = "The best one is chosen by evaluations after step 0. " if choice == "best" and step is None else ""
            options = ", ".join([*map(str, steps), *([FINAL] if final_step(run) else [])]) or "none yet"
            raise InputError(f"Run {run.id} has no checkpoint {choice}. {hint}Choose from: {options}.")
        return cls(run.folder, f"checkpoint-{step}")

    @property
    def folder(self) -> Path:
        return self.run_folder / self.name

    def __str__(self) -> str:
        return str(self.run_folder if self.name == FINAL else self.folder)

    def files(self, shared: Path, *, merge: bool = True) -> ModelFiles:
        """The paths at which a job will find this model. LoRA adapters are merged into their base if `merge` is set.

        Adapters that are only evaluated need no merging.
        """
        run = followed(Run(self.run_folder))
        config = run.config()
        own = run.record.model
        if not config.trains or run.attempt is None:
            raise InputError(f"Run {run.id} trains no model. Name one that does.")
        refuse_if_changed(run, only_its_result=True)
        step = run.attempt.sizes.max_steps if self.name == FINAL else step_of(self.folder)
        base = own.weights if config.model.lora.r else None
        pinned = str(shared / "models" / self._pinned_name(run, step, base, shared))
        if base is None:
            weights = pinned
        elif merge:
            weights = f"{pinned}-merged"
        else:
            weights = base
        return ModelFiles(
            weights=weights,
            tokenizer=own.tokenizer,
            commit=None,
            saved=str(self.folder),
            step=step,
            pinned=pinned,
            base=base,
            adapter=pinned if base and not merge else None,
            precision=config.model.dtype,
            shape=own.shape or own.weights,
        )

    def _pinned_name(self, run: Run, step: int, base: str | None, shared: Path) -> str:
        """The name of the folder under runs_dir/.shared/models that keeps this model for the runs that start from it.

        It includes a digest, since a run id can be reused.
        """
        if holds_step(self.folder, step):
            return f"{run.id}-step-{step}-{digests.of_saved(self.folder, base)}"
        for child in Store(shared.parent).runs() if self.name != FINAL else ():  # it may pin a deleted checkpoint
            with contextlib.suppress(InputError):
                if datetime.fromisoformat(child.record.created) < datetime.fromisoformat(run.record.created):
                    continue
                for files in (child.record.model, *child.record.helpers.values()):
                    if files.pinned and Path(files.saved or "").parts[-2:] == (run.id, self.name):
                        return Path(files.pinned).name
        return f"{run.id}-step-{step}-awaited-{digest(run.record.created)[:8]}"


def best_step(run: Run) -> int | None:
    """The step of the run's best evaluation, or None if it has none."""
    step: int | None = (read_json(run.folder / TRAINER_STATE) or {}).get("best_global_step")
    return step


def healthy_step(run: Run) -> int | None:
    """The step of the run's last healthy checkpoint: before its reward collapsed, or within its evaluation's limits."""
    if collapse := CollapseRecord.read(run.folder):
        return collapse.checkpoint
    step: int | None = last_tally(run).get("healthy_step")
    return step


def last_tally(run: Run) -> dict[str, Any]:
    """The trainer's own state in the run's newest checkpoint. Empty without one."""
    return read_json(run.folder / f"checkpoint-{saved_step(run.folder)}" / LOGGER_STATE) or {}


def final_step(run: Run) -> int | None:
    """The step of the run's final model, or None if it has none."""
    step: int | None = (read_json(run.folder / FINAL / TRAINER_STATE) or {}).get("global_step")
    return step


def is_saved(files: ModelFiles) -> bool:
    """Whether a model's files are available.

    False for another run's model that has not been saved at the wanted step, and has no copy under runs_dir/.shared.
    """
    if files.saved is None or Path(files.pinned or "").exists():
        return True
    return holds_step(Path(files.saved), files.step)


def parent_of(files: ModelFiles) -> Run:
    """The run that saves this model, with its paths updated if it was moved. Its folder may be gone."""
    assert files.saved is not None
    parent = Run(Path(files.saved).parent)
    return followed(parent) if (parent.folder / RECORD).exists() else parent
