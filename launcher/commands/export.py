"""`launch export`: write a run's model or adapters as a Hugging Face folder, and optionally push it to the Hub."""

import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

from algorithms.system.atomic_folders import appearing_whole
from algorithms.system.run_folder import TRAINER_STATE, model_files_in
from launcher.commands.selection import one_run, split_words
from launcher.runs.follow_moved_run import followed
from launcher.runs.model_card import model_card
from launcher.runs.parents import Saved
from launcher.runs.publishing import check_destination, push
from launcher.terminal import say, warn
from rewards.atomic_files import read_json, write_json
from rewards.errors import InputError, describe

GENERATION = "generation_config.json"


def main(args: Namespace) -> int:
    store, names, _ = split_words(args)
    run = followed(one_run(store, names))
    config = run.config()
    saved = Saved.chosen(run, args.checkpoint)
    files = saved.files(run.shared)
    state = read_json(saved.folder / TRAINER_STATE)
    if state is None:
        raise InputError(f"Run {run.id} has no final model yet. Export a checkpoint, with --checkpoint last.")
    if args.force and not args.push:
        raise InputError("--force is for --push. An export here never replaces a folder.")
    has_private_base = run.record.model.pinned or (args.push and not run.record.model.commit)
    step = state["global_step"]
    merge = bool(files.base and (args.merge or has_private_base))
    folder_name = f"step-{step}"
    if merge:
        folder_name += "-merged"
    if args.dtype:
        folder_name += f"-{args.dtype}"
    default = run.folder / "exports" / folder_name
    target = Path(args.output).expanduser().resolve() if args.output else default
    if target == Path.cwd():
        raise InputError("An export is a folder of its own. Give -o a new one, as -o my-model.")
    if args.dtype and not merge:
        raise InputError("--dtype is for adapters that are merged. Add --merge, or leave it out.")
    if args.output and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists, and nothing is overwritten. Give -o a new or empty folder.")
    if args.push:
        check_destination(args.push, may_replace=args.force)
    if merge and not args.merge:
        say("The adapters fit a model that only this machine has, so they are merged into it.")
    if merge and config.model.quantization:
        warn("warning: The adapters were trained on a quantised base. Merged into the exact one, they differ a little.")
    if args.output or not target.exists():
        from algorithms.models.adapter_files import add_the_wrappers_names
        from algorithms.models.loading import load_tokenizer
        from algorithms.models.parent_weights import inherit, merged
        from algorithms.models.vision.families import save_the_processor
        from launcher.planning.inputs import hub

        source = hub.relocate("model.path", config.model.path, files)  # another machine asks the Hub again
        if merge:
            inherit(run.record.model, config.model.trust_remote_code)
            hub.fetch_weights(source)
        with appearing_whole(target) as scratch:
            try:
                tokenizer = load_tokenizer(files.tokenizer, config.model)
                tokenizer.save_pretrained(scratch)
                if files.base or config.model.sees:  # else the saved model has no vision tower
                    save_the_processor(Path(files.tokenizer), tokenizer, scratch)
                if files.base and merge:
                    model = merged(
                        files.base, str(saved.folder), args.dtype or "float32", config.model.trust_remote_code
                    )
                    model.save_pretrained(scratch)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"Cannot export run {run.id}: {describe(error):.200}. It needs free space, and {config.model.path} "
                    "where the run found it."
                ) from error
            if not merge:
                for file in model_files_in(saved.folder):
                    shutil.copy(file, scratch)
            if files.base and not merge and not run.record.model.commit:
                _name_the_base(scratch / hub.ADAPTER_CONFIG, files.base)
            _declare_the_stop_tokens(scratch, Path(source.folder), tokenizer, config.model.stop_tokens)
            wraps = files.base and "text_config" in (read_json(Path(files.base, "config.json")) or {})
            if files.base and wraps and not merge:
                add_the_wrappers_names(scratch, files.base, config.model.trust_remote_code)
            model_card(run, step, is_adapter=bool(files.base) and not merge).save(scratch / "README.md")
    say(f"Step {step} of run {run.id} is in {target}")
    if args.push:
        say(f"Pushed to {push(target, args.push)}")
    return 0


def _name_the_base(file: Path, base: str) -> None:
    """Write the base model's path into an adapter config, since a local base may have moved after training."""
    write_json(file, read_json(file) | {"base_model_name_or_path": base})


def _declare_the_stop_tokens(export: Path, base: Path, tokenizer: Any, tokens: list[str]) -> None:
    """Add the stop tokens to `eos_token_id` in the export's generation config, so that generation ends at them."""
    if tokens:
        settings = read_json(export / GENERATION) or read_json(base / GENERATION) or {}
        declared = settings.get("eos_token_id", tokenizer.eos_token_id)
        ids = [*(declared if isinstance(declared, list) else [declared]), *tokenizer.convert_tokens_to_ids(tokens)]
        distinct_ids = [one for one in dict.fromkeys(ids) if one is not None]
        write_json(export / GENERATION, settings | {"eos_token_id": distinct_ids})
