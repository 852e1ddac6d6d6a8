"""Digests of the content of a run's inputs: its models, its examples and the code that scores it."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from algorithms.config.job import ModelFiles
from algorithms.system.run_folder import holds_step, model_files_in
from launcher.config.schema import RunConfig
from launcher.runs import SHARED
from launcher.runs.moved_paths import hub_repository
from launcher.runs.snapshot import Snapshot, user_files_by_setting
from rewards.disk_cache import digest, file_digest
from rewards.rubric import declared, is_built_in

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "*.py"]
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]
MODEL, TOKENIZER, EXAMPLES = "model", "tokenizer", "examples"  # beside these, each auxiliary model's role is a key
CHECKPOINT = "checkpoint"  # the key of the checkpoint that a branch goes on from
AWAITED = "awaited"  # the prefix of the placeholder digest for a model that its run has not saved yet
FIRST_REVISION = 1


def of_models(model: ModelFiles, auxiliary: Mapping[str, ModelFiles]) -> dict[str, str]:
    """The digests of a run's policy, of its tokenizer, and of each auxiliary model by its role."""
    own = {MODEL: of_model(model), TOKENIZER: of_folder(Path(model.tokenizer), SMALL_FILES)}
    return own | {role: of_model(files) for role, files in auxiliary.items()}


def of_model(files: ModelFiles) -> str:
    """The digest of a model from the Hub, a folder, a folder of adapters or another run."""
    if files.pinned is None:
        return of_folder(Path(files.weights))
    if Path(files.pinned).exists():
        content = _of_files([file for file in Path(files.pinned).iterdir() if file.is_file()])
    elif files.adapters_from:
        content = _of_files([file for file in Path(files.adapters_from).glob("adapter_*") if file.is_file()])
    elif files.saved and holds_step(Path(files.saved), files.step):
        content = _of_files(model_files_in(Path(files.saved)))
    else:
        return f"{AWAITED} {Path(files.pinned).name}"
    return _with_base(content, files.base)


def of_saved(folder: Path, base: str | None) -> str:
    """The digest of a run's checkpoint or final model. `base` is the model that its adapters adapt."""
    return _with_base(_of_files(model_files_in(folder)), base)


def of_folder(folder: Path, patterns: list[str] = SMALL_FILES + WEIGHT_FILES) -> str:
    """The digest of the files in a model's folder that match `patterns`.

    A Hub commit and a model under .shared are already named by their content, so their names are used instead.
    """
    if repository := hub_repository(folder):
        return "@".join(repository)
    if folder.parent.parent.name == SHARED:
        return folder.name
    return _of_files([file for pattern in patterns for file in folder.glob(pattern)])


def of_user_code(config: RunConfig, digest_of_file: Callable[[Path], str]) -> dict[str, str]:
    """For each setting that names Python files of the user's, one digest of those files."""
    return {key: digest(list(map(digest_of_file, files)))[:16] for key, files in user_files_by_setting(config).items()}


def of_snapshot(code: Snapshot) -> str:
    """The digest of the content of a user's Python file and of the local modules that it imports.

    The modules' names are part of the digest, but the file's own name is not.
    """
    contents = {name: hashlib.sha256(content).hexdigest() for name, content in code.files.items()}
    own = contents.pop(code.first_name)
    return digest([own, contents])


def revisions_of(config: RunConfig) -> dict[str, int]:
    """The `revision` number of each built-in reward of the run whose scoring has been corrected, by its import path.

    Rewards that are still at their first revision are left out.
    """
    components = filter(is_built_in, config.all_rewards.all_components().values())
    found = {component._target_: declared(component, "revision", FIRST_REVISION) for component in components}
    return {target: revision for target, revision in found.items() if revision != FIRST_REVISION}


def _of_files(files: list[Path]) -> str:
    return digest({file.name: file_digest(file) for file in files})[:16]


def _with_base(content: str, base: str | None) -> str:
    return digest([content, of_folder(Path(base))])[:16] if base else content
