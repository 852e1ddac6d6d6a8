"""launch resume."""

from argparse import Namespace
from dataclasses import replace

from launcher.commands.launch import finish
from launcher.commands.selection import required_runs, split_words
from launcher.config.composition import Composer
from launcher.config.revision import read_overrides, revise
from launcher.runs import identity
from launcher.runs.store import Store
from launcher.search.record import searches_in
from launcher.terminal import say
from rewards.support.errors import InputError


def main(args: Namespace) -> int:
    store, names, overrides = split_words(args, overrides_allowed=True)
    runs = required_runs(store, names)
    for search in searches_in(store, names):
        raise InputError(
            f"{search.record.name} is a search, and this would train the trials that it stopped. "
            "Give its launch command again, or resume one run by its id."
        )
    if len({run.folder.parent for run in runs}) > 1:
        raise InputError("These runs are in different folders. Resume them one folder at a time.")
    composer = Composer(args.config_dir)
    _refuse_fixed_keys([override.key_or_group for override in composer.parse(overrides)])
    source = read_overrides(composer, overrides)
    configs = [replace(revise(run.config(), *source), runs_dir=str(run.folder.parent)) for run in runs]
    from launcher.execution.dispatch import Dispatcher
    from launcher.planning.planner import Planner

    planner = Planner()
    plans = [planner.replan(run, config) for run, config in zip(runs, configs, strict=True)]
    for warning in dict.fromkeys(warning for plan in plans for warning in plan.notes.warnings):
        say(f"Warning: {warning}")
    dispatcher = Dispatcher(Store(runs[0].folder.parent), planner, new_code=args.new_code, resuming=True)
    return finish(*dispatcher.start(plans), wait=args.wait)


def _refuse_fixed_keys(keys: list[str]) -> None:
    for key in keys:
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in identity.LENGTH + identity.RESUMABLE):
            raise InputError(
                f"{key} cannot change in a run that exists. Launch a new run with it. "
                f"launch resume takes: {', '.join(identity.LENGTH + identity.RESUMABLE)}."
            )
