"""A model that another run trained, made into a plain folder of weights that nothing will change."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from algorithms.config.job import ModelFiles
from algorithms.run_folder import TRAINER_STATE, model_files_in
from rewards.support.errors import RunError
from rewards.support.files import appearing_whole, link_or_copy, read_json


def pin(files: ModelFiles) -> bool:
    """Link to the saved files, so that pruning or extending their run cannot take them. False if they are not there."""
    assert files.saved and files.pinned
    saved, pinned = Path(files.saved), Path(files.pinned)
    if not pinned.exists() and (read_json(saved / TRAINER_STATE) or {}).get("global_step") == files.step:
        with appearing_whole(pinned) as scratch:
            for file in model_files_in(saved):
                link_or_copy(file, scratch)
    return pinned.exists()


def inherit(files: ModelFiles, trust_remote_code: bool) -> None:
    """Make `files.weights` and `files.adapter` exist, if they come from a run."""
    if files.saved is None or Path(files.adapter or files.weights).exists():
        return
    if not pin(files):
        raise RunError(
            f"{files.saved} does not hold the model of step {files.step}. Finish that run, then launch again."
        )
    if files.base and not files.adapter:
        with appearing_whole(Path(files.weights)) as scratch:
            merged(files.base, str(files.pinned), files.precision, trust_remote_code).save_pretrained(scratch)


def merged(base: str, adapter: str, precision: str, trust_remote_code: bool) -> Any:
    """The base with the adapters folded into its weights."""
    dtype = getattr(torch, precision)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, trust_remote_code=trust_remote_code)
    return PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
