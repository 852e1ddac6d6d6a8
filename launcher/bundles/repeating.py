"""`launch --from FILE`: unpack a bundle, and take its run's settings, code and examples for a new run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.bundles.archive import MANIFEST, Manifest, is_a_bundle, unpack
from launcher.bundles.contents import SHAPE_OF_THE_JOB
from launcher.config.composition import Composer
from launcher.config.from_run import Origin
from launcher.config.hardware import HardwareConfig
from launcher.config.overriding import read_overrides
from launcher.config.points import PointOrigin, key_of
from launcher.runs import snapshot
from launcher.runs.follow_moved_run import followed
from launcher.runs.identity import Identity
from launcher.runs.run import RECORD, Run
from launcher.runs.store import Store
from launcher.terminal import warn
from rewards.atomic_files import read_json
from rewards.disk_cache import file_digest
from rewards.errors import InputError


@dataclass(frozen=True)
class Repeat:
    """An unpacked bundle, whose run is to be repeated in `store`."""

    file: Path
    manifest: Manifest
    run: Run  # the packed run, with the paths of where it is unpacked
    store: Store

    @classmethod
    def of(cls, file: Path, store: Store) -> "Repeat":
        """Unpack a bundle under the store's shared folder unless it is there, and say that it holds code."""
        if not file.is_file():
            raise InputError(f"The bundle {file} does not exist. Check its path.")
        if not is_a_bundle(file):
            raise InputError(f"{file} is not a bundle. Give --from a run, or a file that launch bundle wrote.")
        folder = store.shared / "bundles" / file_digest(file)[:16]
        if not folder.exists():
            unpack(file, folder)
        values = read_json(folder / MANIFEST)
        if not (isinstance(values, dict) and str(values.get("run")) in (one.id for one in Store(folder).runs())):
            raise InputError(f"{file} is damaged: it has no run with a {RECORD}. Have it bundled again.")
        run = followed(Run(folder / values["run"]))
        names = ", ".join(sorted({file.name for file in run.frozen_copies})) or "settings can name any"
        warn(
            f"A bundle holds code ({names}), which runs as you, also in a plan. Use only one that you trust.\n"
            f"{file.name} is unpacked, and its run is {run.folder}"
        )
        return cls(file, Manifest(values["run"], values.get("left_out", [])), run, store)

    def origin(self, composer: Composer, overrides: list[str]) -> Origin:
        """The packed run's settings, on this site's hardware. Refuses `overrides` that lack what it left out."""
        given = {key_of(line) for line in overrides}
        if missing := [key for key in self.manifest.left_out if key not in given]:
            raise InputError(
                f"{self.file.name} does not hold the files of {', '.join(missing)}. Give the place of your copy, as "
                f"{missing[0]}=PATH."
            )
        config = self.run.config()
        shape = {name: getattr(config.hardware, name) for name in SHAPE_OF_THE_JOB}
        hardware = replace(read_overrides(composer, [])[0].hardware, **shape)
        config = replace(config, hardware=hardware, runs_dir=str(self.store.folder))
        record = self.run.record
        return Origin(PointOrigin(self.run.folder, keeps_examples=True), record.name, config, record.overrides)

    def differences(self, identity: Identity, hardware: HardwareConfig) -> Iterator[str]:
        """Yield a warning for each way in which this machine may not give the packed run's result."""
        for role, theirs in self.run.record.inputs.items():
            if identity.inputs.get(role, theirs) != theirs:
                yield f"The {role} here is not the one that the bundle's run had."
        shape = {name: getattr(self.run.config().hardware, name) for name in SHAPE_OF_THE_JOB}
        if changed := [f"hardware.{name}={one}" for name, one in shape.items() if getattr(hardware, name) != one]:
            yield f"The bundle's run had {' '.join(changed)}. On another shape of job, its numbers may differ."
        if not (attempt := self.run.attempt):
            return
        ours = snapshot.library_versions()
        if others := [f"{name} {one}" for name, one in attempt.versions.items() if ours.get(name, one) != one]:
            yield f"The bundle's run had {', '.join(others)}. With other versions, its numbers may differ."
        if attempt.revisions != identity.revisions:
            yield "A built-in reward has been corrected since the bundle's run, so its numbers will differ."
