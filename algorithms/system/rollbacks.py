"""The files of a run that has rolled back. Each roll-back has a folder abandoned/N, with the steps that it gave up.

The appearance of that folder is the whole decision. A trainer that starts finds it and carries it out, so it makes no
difference whether the run was killed in between.
"""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from algorithms.system.atomic_folders import appearing_whole, discard
from algorithms.system.run_folder import (
    COMPLETIONS,
    EVAL_COMPLETIONS,
    FINAL,
    LOGGER_STATE,
    TRAINER_STATE,
    checkpoints_in,
    step_of,
)
from rewards.atomic_files import read_json, write_json

ABANDONED = "abandoned"
ROLLBACK = "rollback.json"


class RolledBack(BaseException):
    """The run has decided to go back to an earlier checkpoint, and its ranks must start again. It is no error."""


@dataclass(frozen=True)
class Rollback:
    """One return of a run from a collapse to an earlier checkpoint."""

    from_step: int
    to_step: int
    fall: str  # the reward's levels, as in "from 0.8 to 0.1"
    position: int  # in the order of prompts, at which the run goes on
    fallbacks: list[int]  # the steps of the checkpoints that it may go back to next time
    seconds: float  # that the abandoned steps and evaluations took


def abandoned_folder(run_folder: Path, number: int) -> Path:
    """The folder of a run's roll-back with this number, counted from 1."""
    return run_folder / ABANDONED / str(number)


def rollbacks_of(run_folder: Path) -> list[Rollback]:
    """The roll-backs of the run in this folder, in the order in which they happened."""
    found: list[Rollback] = []
    while values := read_json(abandoned_folder(run_folder, len(found) + 1) / ROLLBACK):
        found.append(Rollback(**values))
    return found


def record_rollback(run_folder: Path, rollback: Rollback) -> None:
    """Decide on a roll-back, and keep the run's whole log and the completions of the steps that it abandons."""
    kept_bytes = _tally(run_folder / f"checkpoint-{rollback.to_step}").get("file_sizes", {})
    with appearing_whole(abandoned_folder(run_folder, len(rollbacks_of(run_folder)) + 1)) as folder:
        shutil.copy(run_folder / TRAINER_STATE, folder)
        for name in (COMPLETIONS, EVAL_COMPLETIONS):
            with (run_folder / name).open("rb") as source, (folder / name).open("wb") as copy:
                source.seek(kept_bytes.get(name, 0))
                shutil.copyfileobj(source, copy)
        write_json(folder / ROLLBACK, asdict(rollback))


def discard_abandoned_checkpoints(run_folder: Path) -> None:
    """Delete the checkpoints of the steps that the run's roll-backs have given up."""
    rollbacks = rollbacks_of(run_folder)
    for checkpoint in checkpoints_in(run_folder) if rollbacks else ():
        since = rollbacks[_tally(checkpoint).get("rollbacks", 0) :]
        if any(one.to_step < step_of(checkpoint) for one in since):
            _set_an_abandoned_final_model_aside(run_folder, rollbacks)
            discard(checkpoint)


def _set_an_abandoned_final_model_aside(run_folder: Path, rollbacks: list[Rollback]) -> None:
    """A run that was extended may roll back to before its former end. Its model of then joins the abandoned steps."""
    if (read_json(run_folder / FINAL / TRAINER_STATE) or {}).get("global_step", 0) > rollbacks[-1].to_step:
        (run_folder / FINAL).rename(abandoned_folder(run_folder, len(rollbacks)) / FINAL)


def _tally(checkpoint: Path) -> dict[str, Any]:
    return read_json(checkpoint / LOGGER_STATE) or {}
