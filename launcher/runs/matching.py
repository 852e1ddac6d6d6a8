"""Find the run that a command describes, by comparing the command's identity with each stored run."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from launcher.config.derivation import AUTO
from launcher.config.schema import RunConfig, flatten, to_plain
from launcher.config.settings import is_operational
from launcher.runs import digests, migrations
from launcher.runs.attempt_history import code_changes, has_stretched_schedule
from launcher.runs.follow_moved_run import followed
from launcher.runs.identity import Aspect, Identity, operational
from launcher.runs.run import RECORD, Run
from launcher.runs.store import Store, split_generation, with_generation
from rewards import plugins
from rewards.disk_cache import digest
from rewards.errors import InputError

OTHER_START = "it goes on from another checkpoint"


@dataclass
class StoredRun:
    """A run in the store, with the plain values of its config, both migrated to the current format."""

    run: Run
    values: dict[str, Any]
    stamp: tuple[int, int]  # the modification times of run.json and config.yaml, in nanoseconds

    @functools.cached_property
    def digested(self) -> Run:
        """The run with the digests of all its models and data filled in.

        That includes a model which another run had not yet saved when this run began.
        """
        run = self.run
        if not run.record.inputs or any(one.startswith(digests.AWAITED) for one in run.record.inputs.values()):
            run = followed(run)
            migrations.add_digests(run)
            for role, files in ({digests.MODEL: run.record.model} | run.record.helpers).items():
                if run.record.inputs[role].startswith(digests.AWAITED):
                    run.record.inputs[role] = digests.of_model(files)
        return run

    def differs_in(self, aspect: Aspect, value: Any) -> bool:
        """Whether this run has another value than `value` for one of the settings that are compared."""
        stored = aspect.value_in(self.values)
        is_left_open = aspect.automatic and stored == AUTO
        return bool(stored != value and not is_left_open and digest(stored) != digest(value))

    def differences(self, identity: Identity) -> Iterator[str]:
        """Yield a phrase for each way in which this run's settings, inputs or code differ from those in `identity`.

        A matching run yields none.
        """
        for aspect, value in identity.settings.items():
            if self.differs_in(aspect, value):
                yield f"{aspect.key} is {aspect.value_in(self.values)!s:.60} there and {value!s:.60} here"
        if operational(self.run.record.swept) != identity.swept:
            yield "it is another point of a sweep"
        run = self.digested
        if run.record.inputs.get(digests.CHECKPOINT) != identity.inputs.get(digests.CHECKPOINT):
            yield OTHER_START
        for name, found in identity.inputs.items():
            if name != digests.CHECKPOINT and run.record.inputs.get(name) != found:
                yield "its examples differ" if name == digests.EXAMPLES else f"the files of its {name} differ"
        if attempt := run.attempt:
            for key, found in identity.user_code.items():
                if attempt.user_digests.get(key) != found:
                    yield f"the code of {key} differs"
            for name in sorted({name for name, _ in attempt.revisions.items() ^ identity.revisions.items()}):
                yield f"rl-launch's {name} has been corrected since"
        yield from map(str, code_changes(run))
        if has_stretched_schedule(run):
            yield "it was extended, which changed its learning rate's schedule on the way"


@dataclass
class Catalogue:
    """An index of a store's runs as of the last `refresh`, for finding a run by its identity."""

    store: Store
    _runs: dict[str, StoredRun] = field(default_factory=dict)
    _unreadable: set[str] = field(default_factory=set)
    _generations: dict[str, int] = field(default_factory=dict)
    _by_settings: dict[tuple[Aspect, ...], dict[str, list[StoredRun]]] = field(default_factory=dict)
    _by_command: dict[tuple[str, ...], StoredRun] = field(default_factory=dict)

    def refresh(self) -> None:
        """Update the index of runs from the runs folder, reading only those that have been added or changed."""
        known = self._runs
        self._runs = {}
        self._unreadable = set()
        self._generations = self.store.generations()
        for run in self.store.runs():
            try:
                stamp = (run.folder / RECORD).stat().st_mtime_ns, run.config_file.stat().st_mtime_ns
                before = known.get(run.id)
                is_unchanged = before and before.stamp == stamp
                self._runs[run.id] = before if before and is_unchanged else StoredRun(run, run.config_values(), stamp)
            except (InputError, OSError):  # a damaged run is reported by the commands that address it
                self._unreadable.add(run.id)
        if known != self._runs:
            self._by_settings.clear()
            self._by_command.clear()

    def find(self, identity: Identity) -> Run | None:
        """Find the latest run with the same settings, inputs and code as `identity`, or None.

        If none matches, an unreadable run that has the id which `identity` would get is returned instead.
        """
        aspects = tuple(aspect for aspect in identity.settings if not aspect.automatic)
        if aspects not in self._by_settings:
            self._by_settings[aspects] = defaultdict(list)
            for stored in self._runs.values():
                key = digest([aspect.value_in(stored.values) for aspect in aspects])
                self._by_settings[aspects][key].append(stored)
        alike = self._by_settings[aspects].get(digest([identity.settings[aspect] for aspect in aspects]), [])
        for stored in sorted(alike, key=_age, reverse=True):
            with contextlib.suppress(InputError):
                if next(stored.differences(identity), None) is None:
                    return Run(stored.run.folder)
        latest = with_generation(identity.name, self._generations.get(identity.name, 1))
        return Run(self.store.folder / latest) if latest in self._unreadable else None

    def free_id(self, named_after: str) -> str:
        """An unused run id: `named_after` without any -N suffix, or if that is taken, the next of ID-2, ID-3, etc."""
        base, _ = split_generation(named_after)
        return with_generation(base, self._generations.get(base, 0) + 1)

    def account_of_earlier_run(self, identity: Identity, config: RunConfig, overrides: Sequence[str]) -> str | None:
        """Explain why a repeated command starts a new run: a message that names its earlier run and what has changed.

        Returns None if the command has no earlier run.
        """
        if not self._by_command:
            for stored in sorted(self._runs.values(), key=_age):
                with contextlib.suppress(InputError):
                    self._by_command[_command(stored.run.record.overrides, stored.values)] = stored
        if not self._by_command:
            return None
        values = to_plain(config)
        if not (earlier := self._by_command.get(_command(overrides, values))):
            return None
        try:
            differences = list(earlier.differences(identity))
        except InputError:
            return None
        if OTHER_START in differences:  # only one of the two commands is a branch, or they branch at other steps
            return None
        if "its examples differ" in differences:
            theirs, ours = (flatten({"dataset": one["dataset"]}) for one in (earlier.values, values))
            changed = [key for key in ours if key in config.derived or not key.endswith(("path", "db_root"))]
            differences += [
                f"{key} is {theirs.get(key)!s:.60} there and {ours[key]!s:.60} here"
                for key in changed
                if theirs.get(key) != ours[key]
            ]
        return (
            f"This command gave run {earlier.run.id} before, which is not what it describes today: "
            f"{'; '.join(dict.fromkeys(differences))}. To go on with that run as it is: launch resume {earlier.run.id}"
        )


def _age(stored: StoredRun) -> tuple[str, int]:
    return stored.run.record.created, split_generation(stored.run.id)[1]


def _command(overrides: Sequence[str], values: dict[str, Any]) -> tuple[str, ...]:
    """A key that is equal for two launches of the same command: its overrides, algorithm and model name.

    Overrides that cannot change the result, such as hardware, are left out. The model is included since an evaluation's
    overrides do not name its run.
    """
    deciding = sorted(line for line in overrides if not is_operational(line.lstrip("+~").partition("=")[0]))
    return *deciding, plugins.short_name(values["algo"]["_target_"]), PurePath(values["model"]["path"]).name
