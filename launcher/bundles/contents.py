"""Lay out a copy of a run that holds what is needed to repeat it, and nothing of where it ran."""

import copy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from algorithms.config.auxiliary_models import REWARD_MODELS, auxiliary_models
from algorithms.config.job import ModelFiles
from algorithms.config.train import WandbConfig
from algorithms.data.stored import STATISTICS, Splits
from algorithms.images.store import IMAGES
from algorithms.system.run_folder import FINAL, PROGRESS, TRAINER_STATE
from launcher.bundles.archive import HOME, MANIFEST, Manifest
from launcher.bundles.private_paths import LEFT_OUT, PrivatePaths
from launcher.config.hardware import HardwareConfig
from launcher.config.paths import change_paths
from launcher.config.points import key_of
from launcher.config.schema import GROUPS, RunConfig, flatten, to_plain, with_values
from launcher.config.search import SearchConfig
from launcher.runs import SHARED, digests, inputs, migrations
from launcher.runs.follow_moved_run import with_databases_at
from launcher.runs.moved_paths import for_targets, hub_repository
from launcher.runs.run import Outcome, Record, Run
from rewards.atomic_files import write_json, write_text
from rewards.errors import InputError

LOCAL_MODEL_BYTES = 2**30  # a larger local model is left out unless weights are asked for
SHAPE_OF_THE_JOB = ("nodes", "gpus_per_node", "processes", "zero_stage", "offload_optimizer")
"""The `hardware` settings that a bundle keeps. The others describe a site or an account."""
MODEL_FILES = [*digests.SMALL_FILES, *digests.WEIGHT_FILES]


@dataclass
class Packer:
    """Builds the folder that becomes a bundle. Large files in it are only links."""

    run: Run  # from `followed`
    folder: Path
    with_weights: bool
    contents: list[str] = field(default_factory=list)  # for the user, a line for each thing that is packed

    def __post_init__(self) -> None:
        assert self.run.attempt
        self.attempt = self.run.attempt
        self.config = self.run.config()
        self.manifest = Manifest(self.run.id)
        own_folders = [Path(file).parent for file in self.attempt.user_code]
        self.private = PrivatePaths([Path(self.attempt.directory), self.run.folder.parent, *own_folders])

    def pack(self) -> None:
        """Write the run's settings, code, examples, models and metrics into the folder."""
        migrations.add_digests(self.run)
        record = copy.deepcopy(self.run.record)
        code = self._pack_code()
        self._pack_examples(record)
        self._pack_models(record)
        copy_of_run = Run(self.folder / self.run.id)
        copy_of_run.record = self._without_its_past(record, code)
        copy_of_run.save_config(self._portable_config(code))
        write_text(copy_of_run.config_file, self.private.hidden(copy_of_run.config_file.read_text()))
        copy_of_run.save_record()
        copy_of_run.save_outcome(Outcome(1, "completed" if self.run.outcome().state == "completed" else "interrupted"))
        for name in (TRAINER_STATE, PROGRESS):
            if (self.run.folder / name).exists():
                self._add(self.run.folder / name, Path(self.run.id, name), may_edit=True)
        if self.with_weights:
            self._pack_the_final_model()
        write_json(self.folder / MANIFEST, asdict(self.manifest))

    def _add(self, file: Path, name: Path, *, may_edit: bool = False) -> str:
        """Add a file under `name`, and return its path in the bundle. With `may_edit`, its private paths are hidden."""
        target = self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if may_edit and file.suffix == ".json" and self.private.occur_in(text := file.read_text(encoding="utf-8")):
            write_text(target, self.private.hidden(text))
        elif not target.exists():
            target.symlink_to(file.resolve(strict=True))
        return str(HOME / name)

    def _pack_code(self) -> dict[str, str]:
        """Add the copies of the user's code that the run ran. Returns each original file's path in the bundle."""
        names = []
        for frozen in self.attempt.user_code.values():
            snapshot = self.run.shared.joinpath(*Path(frozen).parts[:2])
            for file in sorted(snapshot.rglob("*")):
                if file.is_file() and "__pycache__" not in file.parts:
                    self._add(file, SHARED / file.relative_to(self.run.shared))
                    names.append(str(file.relative_to(snapshot)))
        if names:
            self.contents.append(f"your code: {', '.join(dict.fromkeys(names))}")
        return {file: str(HOME / SHARED / frozen) for file, frozen in self.attempt.user_code.items()}

    def _pack_examples(self, record: Record) -> None:
        """Add the prepared examples with their images and databases, and have `record` name those."""
        splits = Splits.read(self.run.shared / record.examples)
        databases = {}
        for number, path in enumerate(inputs.databases_of(splits.file)):
            file = Path(self.run.moved_databases.get(path, path))
            databases[path] = self._add(file, Path("databases", str(number), file.name))
        record.checksums = {path: {inputs.DATABASE: ""} for path in databases.values()}
        splits = with_databases_at(splits, databases) if databases else splits
        home = Path("data", splits.statistics.digest)
        for file in (splits.file, splits.file.with_name(STATISTICS), *splits.file.parent.glob(f"{IMAGES}/*")):
            self._add(file, SHARED / home / file.relative_to(splits.file.parent))
        record.examples = str(home / splits.file.name)
        with_databases = f" and {len(databases):,} database(s)" if databases else ""
        self.contents.append(f"{len(splits.everything):,} examples with all their columns{with_databases}")

    def _pack_models(self, record: Record) -> None:
        """Add or name each model, and have the config and `record` say where it is."""
        record.inputs.pop(digests.EXAMPLES, None)
        tokenizer = self._pack_tokenizer(record)
        model = self._pack_model(record, digests.MODEL, "model.path", "model.revision", record.model)
        record.model = replace(model, tokenizer=tokenizer)
        for role, named in auxiliary_models(self.config).items():
            revision_key = REWARD_MODELS[role].revision_key if role in REWARD_MODELS else None
            record.helpers[role] = self._pack_model(record, role, named.key, revision_key, record.helpers[role])

    def _pack_tokenizer(self, record: Record) -> str:
        """Add the policy's tokenizer unless it is on the Hub, and return where the bundle's run finds it."""
        files = record.model
        if repository := hub_repository(Path(files.tokenizer)):
            if files.pinned:  # the model's own folder will not bring it
                self.config = with_values(self.config, {"model.tokenizer": repository[0]})
            return str(_in_any_cache(files.tokenizer))
        role = digests.MODEL if files.tokenizer == files.weights else digests.TOKENIZER
        path = self._add_folder(Path(files.tokenizer), digests.SMALL_FILES, role)
        record.inputs[digests.TOKENIZER] = digests.of_folder(self.folder / "models" / role, digests.SMALL_FILES)
        self.config = with_values(self.config, {"model.tokenizer": path})
        return path

    def _pack_model(
        self, record: Record, role: str, key: str, revision_key: str | None, files: ModelFiles
    ) -> ModelFiles:
        """Add one model or leave it out, and return where the bundle's run finds it. `key` is its setting."""
        if not files.pinned and (in_the_cache := _in_any_cache(files.weights)):
            self.config = with_values(self.config, {revision_key: files.commit} if revision_key else {})
            self.contents.append(f"the name of {key} on the Hub, at {str(files.commit)[:8]}")
            return ModelFiles(in_the_cache, in_the_cache, files.commit)
        source = Path(files.weights)
        if not source.is_dir():
            raise InputError(f"Run {self.run.id} has yet to start, or {source} is gone. A bundle needs its {key}.")
        size = sum(file.stat().st_size for file in _files_in(source, MODEL_FILES))
        if size > LOCAL_MODEL_BYTES and not self.with_weights:
            path = str(LEFT_OUT / source.name)
            self.manifest.left_out.append(key)
            self.contents.append(f"not {key}, a local model of {size / 2**30:.1f} GB, which --weights would add")
        else:
            path = self._add_folder(source, MODEL_FILES, role)
            if role != digests.MODEL and files.tokenizer != files.weights:
                self._add_folder(Path(files.tokenizer), digests.SMALL_FILES, role)
            record.inputs.pop(role, None)
            self.contents.append(f"the weights of {key}, since that model is not on the Hub")
        self.config = with_values(self.config, {key: path})
        return ModelFiles(path, path, None)

    def _add_folder(self, source: Path, patterns: list[str], role: str) -> str:
        """Add the files of a model's folder that match `patterns`, and return the folder's path in the bundle."""
        for file in _files_in(source, patterns):
            if not (self.folder / "models" / role / file.name).exists():
                self._add(file, Path("models", role, file.name), may_edit=True)
        return str(HOME / "models" / role)

    def _pack_the_final_model(self) -> None:
        final = self.run.folder / FINAL
        if not final.is_dir():
            raise InputError(f"Run {self.run.id} has no final model yet. Leave --weights out, or wait for its end.")
        for file in final.rglob("*"):
            if file.is_file() and file.name != "README.md":  # PEFT writes the base's path into that
                self._add(file, self.run.id / file.relative_to(self.run.folder), may_edit=True)
        self.contents.append("the trained model")

    def _portable_config(self, code: dict[str, str]) -> RunConfig:
        """The run's config with the bundle's paths, and without its site, its trackers and its names."""
        shape = {name: getattr(self.config.hardware, name) for name in SHAPE_OF_THE_JOB}
        train = replace(self.config.train, report_to=[])
        config = replace(self.config, hardware=HardwareConfig(**shape), train=train, wandb=WandbConfig())
        config = copy.deepcopy(replace(config, search=SearchConfig(), name=None))

        def in_the_bundle(path: str) -> str:
            is_outside = Path(path).is_absolute() and not Path(path).is_relative_to(HOME)
            return code.get(path, str(LEFT_OUT / Path(path).name) if is_outside else path)

        change_paths(config, in_the_bundle, for_targets(in_the_bundle))
        config.runs_dir = str(HOME)
        settings = flatten(to_plain(replace(config, derived={})))
        self.private = self.private.with_those_in(settings.values())
        for key in (key for key, value in settings.items() if self.private.occur_in(str(value))):
            self.manifest.left_out.append(key)
            self.contents.append(f"not the private path in {key}, nor what it leads to")
        return config

    def _without_its_past(self, record: Record, code: dict[str, str]) -> Record:
        """The record with one attempt, which keeps the package versions and no user, host or job."""
        copies = {code[file]: frozen for file, frozen in self.attempt.user_code.items()}
        attempt = replace(self.attempt, number=1, executor="local", user="", directory=str(HOME), user_code=copies)
        attempt = replace(attempt, token="none", job_id=None, clusters=None, waits_for={}, search=None)
        choices = [line for line in record.overrides if key_of(line) in GROUPS and key_of(line) != "hardware"]
        record = replace(record, overrides=choices, sweep=None, swept={}, earlier_names=[], attempts=[attempt])
        return replace(record, home=str(HOME), first_folder=str(HOME / record.id))


def _files_in(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})


def _in_any_cache(folder: str) -> str | None:
    """For a Hub model's snapshot, a path that is looked up in the reader's own cache. None for any other folder."""
    return str(Path("/hub", *Path(folder).parts[-3:])) if hub_repository(Path(folder)) else None
