"""Turn another run's saved model, or a folder of adapters, into a folder of weights that nothing will change."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from algorithms.config.job import ModelFiles
from algorithms.models.adapter_files import with_adapters
from algorithms.models.unbiased_merging import merge_without_bias
from algorithms.models.vision.families import auto_class
from algorithms.system.atomic_folders import appearing_whole, link_or_copy
from algorithms.system.run_folder import holds_step, model_files_in
from rewards.errors import RunError


def pin(files: ModelFiles) -> bool:
    """Link or copy the parent run's model files, or a user's adapters, into the folder `files.pinned`.

    Pruning or extending the parent (the run that this one starts from) then cannot remove them. Returns whether that
    folder exists: False means that the source files are not there.
    """
    assert files.pinned
    pinned = Path(files.pinned)
    if pinned.exists():
        return True
    candidates = list(Path(files.adapters_from).glob("adapter_*")) if files.adapters_from else []
    if found := [file for file in candidates if file.is_file()]:
        with appearing_whole(pinned) as scratch:
            for file in found:
                shutil.copy(file, scratch)  # not a link, since the adapters' owner may save over them
    elif files.saved and holds_step(Path(files.saved), files.step):
        with appearing_whole(pinned) as scratch:
            _make_as_private_as(Path(files.saved).parent, scratch)
            for file in model_files_in(Path(files.saved)):
                link_or_copy(file, scratch)
    return pinned.exists()


def inherit(files: ModelFiles, trust_remote_code: bool) -> None:
    """Create `files.weights` or `files.adapter` from an earlier run or a folder of adapters, unless it exists.

    The source files are first linked or copied into `files.pinned`, out of reach of pruning. Adapters are merged into
    their base unless `files.adapter` is set. Raises RunError if the source files are gone.
    """
    if files.pinned is None or Path(files.adapter or files.weights).exists():
        return
    if not pin(files):
        if files.adapters_from:
            raise RunError(f"The adapters in {files.adapters_from} are gone. Restore them, then launch again.")
        raise RunError(
            f"{files.saved} does not hold the model of step {files.step}. Finish that run, then launch again."
        )
    if files.base and not files.adapter:
        with appearing_whole(Path(files.weights)) as scratch:
            _make_as_private_as(Path(files.pinned), scratch)
            merged(files.base, str(files.pinned), files.precision, trust_remote_code).save_pretrained(scratch)


def merged(base: str, adapter: str, precision: str, trust_remote_code: bool) -> Any:
    """Load the base model and any vision tower, with the adapters merged into its weights."""
    dtype = getattr(torch, precision)
    loader = auto_class(AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code))
    model = loader.from_pretrained(base, dtype=dtype, trust_remote_code=trust_remote_code)
    adapted = with_adapters(model, adapter)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings, head = (getattr(layer, "base_layer", layer) for layer in ends)
    if head.weight is embeddings.weight and (embeddings, head) != ends:
        # An adapter acts on one of the two tied layers. Merged into the weight that they share, it would change both.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model = merge_without_bias(adapted) if dtype == torch.bfloat16 else adapted.merge_and_unload()
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _make_as_private_as(source: Path, folder: Path) -> None:
    """Remove from `folder` the permissions of group and others that `source` does not grant."""
    with contextlib.suppress(OSError):  # a file system without permissions
        folder.chmod(folder.stat().st_mode & (source.stat().st_mode | ~0o077) & 0o7777)
