"""Give a new run another run's checkpoint and record up to that step, from which it resumes like any other."""

import json
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from algorithms.images.store import IMAGES
from algorithms.system.atomic_folders import link_or_copy, link_or_copy_folder
from algorithms.system.rollbacks import abandoned_folder
from algorithms.system.run_folder import LOGGER_STATE, MANIFEST, PROGRESS, TRAINER_STATE, Progress, step_of
from launcher.runs.run import Branch
from rewards.atomic_files import read_json, write_json
from rewards.disk_cache import digest
from rewards.errors import InputError

Values = dict[str, Any]


@dataclass(frozen=True)
class BranchPoint:
    """The checkpoint that a new run goes on from, and which parts of its state no longer hold for that run."""

    checkpoint: Path
    changes: tuple[str, ...] = ()  # how the new run differs from the parent, in words
    has_new_data: bool = False
    has_new_reward: bool = False  # or a new environment
    has_new_evaluation: bool = False
    has_new_algorithm: bool = False
    has_new_rate: bool = False
    parents_task_step: int = 0  # at which the parent's own data or reward last changed

    @property
    def step(self) -> int:
        return step_of(self.checkpoint)

    @property
    def has_new_task(self) -> bool:
        return self.has_new_data or self.has_new_reward

    @property
    def branch(self) -> Branch:
        """What the new run's record says of its origin."""
        task_step = self.step if self.has_new_task else min(self.parents_task_step, self.step)
        return Branch(self.checkpoint.parent.name, self.step, task_step)

    def copy_into(self, scratch: Path, folder: Path) -> None:
        """Fill the `scratch` folder of the new run, which will be renamed to `folder`. The parent is only read.

        Checkpoints are hard links where possible, so they take no more space, and outlive the parent's.
        """
        parent = self.checkpoint.parent
        try:
            tally = json.loads((self.checkpoint / LOGGER_STATE).read_bytes())
            trainer = json.loads((self.checkpoint / TRAINER_STATE).read_bytes())
            self._forget_what_no_longer_holds(tally, trainer)
            _link_the_kept_checkpoints(parent, scratch, folder, tally, trainer)
            _link_tree(self.checkpoint, scratch / self.checkpoint.name)
            _rewrite(scratch / self.checkpoint.name, {LOGGER_STATE: tally, TRAINER_STATE: trainer})
            for number in range(1, tally.get("rollbacks", 0) + 1):
                _link_tree(abandoned_folder(parent, number), abandoned_folder(scratch, number))
        except (FileNotFoundError, ValueError, shutil.Error) as error:
            raise InputError(f"{self.checkpoint} is damaged, or has just been pruned. Choose another.") from error
        for name, size in tally["file_sizes"].items():
            _copy_the_start(parent / name, scratch / name, size)
        link_or_copy_folder(parent / IMAGES, scratch)
        shutil.copy(scratch / self.checkpoint.name / TRAINER_STATE, scratch)
        write_json(scratch / PROGRESS, asdict(Progress(self.step)))

    def _forget_what_no_longer_holds(self, tally: Values, trainer: Values) -> None:
        """Edit the two files of a checkpoint's state, in place, for the new run's settings."""
        tally |= {"collapse": None}
        if self.has_new_data and tally.get("stream"):
            tally["stream"] |= {"position": 0, "settled": []}
        if self.has_new_task:
            tally |= {"rewards": [], "error_rates": []}
        if self.has_new_task or self.has_new_evaluation:
            tally["healthy_step"] = trainer["best_global_step"] = None
        if self.has_new_algorithm or self.has_new_reward:
            tally["algorithm"] = None
        if self.has_new_rate:
            tally["rate_factor"] = 1.0
        tally |= {"fallbacks": [], "bests_at_fallbacks": {}}  # a branch never rolls back to before its start


def rate_factor_of(checkpoint: Path) -> float:
    """The factor by which roll-backs had lowered the learning rate when a checkpoint was saved."""
    return float((read_json(checkpoint / LOGGER_STATE) or {}).get("rate_factor", 1))


def digest_of(checkpoint: Path, *, has_own_rate: bool) -> str:
    """A digest of what a branch takes from a checkpoint. With a rate of its own, it does not take a lowered one."""
    if not (manifest := read_json(checkpoint / MANIFEST)):
        raise InputError(f"{checkpoint} is damaged, since its {MANIFEST} cannot be read. Choose another.")
    if has_own_rate and rate_factor_of(checkpoint) != 1:
        return digest([manifest["crc32"], "without its roll-backs' factor"])[:16]
    return digest(manifest["crc32"])[:16]


def _link_the_kept_checkpoints(parent: Path, scratch: Path, folder: Path, tally: Values, trainer: Values) -> None:
    """Link the earlier checkpoints that a state names as best and as healthy. It forgets those that are gone."""
    for state, name in ((trainer, "best_global_step"), (tally, "healthy_step")):
        source = parent / f"checkpoint-{state.get(name)}"
        if not source.exists():
            state[name] = None
        elif state[name] != trainer["global_step"] and not (scratch / source.name).exists():
            _link_tree(source, scratch / source.name)
    if best := trainer["best_global_step"]:
        trainer["best_model_checkpoint"] = str(folder / f"checkpoint-{best}")
    else:
        trainer["best_metric"] = trainer["best_model_checkpoint"] = None


def _link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=lambda file, copy: link_or_copy(Path(file), Path(copy).parent))


def _rewrite(checkpoint: Path, files: dict[str, Values]) -> None:
    """Replace JSON files of a checkpoint, and their checksums. The linked originals stay as they are."""
    manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    for name, values in files.items():
        if zlib.crc32((checkpoint / name).read_bytes()) != manifest["crc32"][name]:
            raise ValueError(f"{name} has changed")
        write_json(checkpoint / name, values)
        manifest["crc32"][name] = zlib.crc32((checkpoint / name).read_bytes())
    write_json(checkpoint / MANIFEST, manifest)


def _copy_the_start(source: Path, target: Path, size: int) -> None:
    """Copy the first `size` bytes of a log, if it exists."""
    if source.exists():
        with source.open("rb") as log, target.open("wb") as copy:
            while block := log.read(min(size - copy.tell(), 1 << 24)):
                copy.write(block)
