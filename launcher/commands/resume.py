"""launch resume."""

from argparse import Namespace
from typing import Any

from launcher.commands.launch import finish
from launcher.commands.selection import required_runs, split_words
from launcher.config.composition import Composer
from launcher.config.points import expand
from launcher.config.schema import RunConfig, value_at, with_values
from launcher.config.validation import validate
from launcher.runs import identity
from launcher.runs.store import Store
from launcher.terminal import say
from rewards.support.errors import InputError


def main(args: Namespace) -> int:
    store, names, overrides = split_words(args, overrides_allowed=True)
    runs = required_runs(store, names)
    if len({run.folder.parent for run in runs}) > 1:
        raise InputError("These runs are in different folders. Resume them one folder at a time.")
    changes = _changes(Composer(args.config_dir), overrides)
    configs = [_apply(run.config(), changes | {"runs_dir": str(run.folder.parent)}) for run in runs]
    from launcher.execution.dispatch import Dispatcher
    from launcher.planning.planner import Planner

    planner = Planner()
    plans = [planner.replan(run, config) for run, config in zip(runs, configs, strict=True)]
    for warning in dict.fromkeys(warning for plan in plans for warning in plan.notes.warnings):
        say(f"Warning: {warning}")
    dispatcher = Dispatcher(Store(runs[0].folder.parent), planner, new_code=args.new_code, resuming=True)
    return finish(*dispatcher.start(plans), wait=args.wait)


def _changes(composer: Composer, overrides: list[str]) -> dict[str, Any]:
    """Hydra reads the overrides on top of the defaults, and just the keys that they name are taken from the result."""
    keys = [override.key_or_group for override in composer.parse(overrides)]
    [point] = expand(composer, overrides, multirun=False)
    for key in keys:
        if key == "name" or not (identity.is_operational(key) or key in identity.LENGTH):
            raise InputError(
                f"{key} cannot change in a run that exists. Launch a new run with it. "
                f"launch resume takes: {', '.join(identity.LENGTH + identity.OPERATIONAL[2:])}."
            )
    keys = ["hardware.sbatch" if key.startswith("hardware.sbatch.") else key for key in keys]
    return {key: value_at(point.config, key) for key in keys}


def _apply(config: RunConfig, changes: dict[str, Any]) -> RunConfig:
    implied: dict[str, Any] = {}
    if "train.num_train_epochs" in changes:
        implied["train.max_steps"] = None
    if "hardware" not in changes:  # each of these two excludes the other
        if changes.get("hardware.processes"):
            implied["hardware.gpus_per_node"] = None
        if changes.get("hardware.gpus_per_node"):
            implied["hardware.processes"] = None
        if "hardware.sbatch" in changes:
            changes = changes | {"hardware.sbatch": config.hardware.sbatch | changes["hardware.sbatch"]}
    changed = with_values(config, implied | changes)
    validate(changed)
    return changed
