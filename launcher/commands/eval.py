"""`launch eval`: evaluate the saved models of runs, or a base model.

An evaluation is a run of zero steps, so it is queued, found again and cancelled like any other.
"""

import contextlib
import json
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from algorithms.config.algo import EvaluateConfig
from algorithms.config.auxiliary_models import trained_reward_models
from algorithms.config.model import LoraConfig
from algorithms.config.train import TrainConfig
from algorithms.system.run_folder import FINAL, checkpoints_in, step_of
from launcher.commands.launch import finish
from launcher.commands.selection import required_runs, split_words
from launcher.config.composition import Composer
from launcher.config.overriding import read_overrides, revise
from launcher.config.points import Point, PointOrigin, expand
from launcher.config.schema import RunConfig, with_values
from launcher.config.validation import validate
from launcher.execution.summary import evaluations_of, table_of_evaluations
from launcher.runs.attempt_history import code_changes
from launcher.runs.follow_moved_run import followed
from launcher.runs.parents import Saved, final_step
from launcher.runs.run import Run
from launcher.runs.store import Store
from launcher.terminal import say, warn
from rewards import plugins
from rewards.errors import InputError

EVERY = "all"  # the value of --checkpoint that selects every checkpoint
NEW_SOURCE = {"dataset.path", "dataset.subset", "dataset.split"}
NEW_ROWS = {"dataset", *NEW_SOURCE, "dataset.eval_path", "dataset.eval_split"}
TEST_SPLITS = ("test", "validation", "dev")
OF_TRAINING = (
    "algo",
    "train",
    "model.lora",
    "rollout.max_staleness",
    "wandb",
    "search",
    "eval.best",
    "eval.max_perplexity_ratio",
    "eval.max_repetition_rise",
)
OF_BOTH = ("train.micro_batch_tokens", "train.log_columns")
DECODING = ("temperature", "top_k", "top_p", "min_p", "max_completion_length", "min_completion_length")


@plugins.using_copies({})  # on return, forget the frozen copies that `_of_run` registers
def main(args: Namespace) -> int:
    store, names, overrides = split_words(args, overrides_allowed=True)
    composer = Composer(args.config_dir)
    keys = {override.key_or_group for override in composer.parse(overrides)}
    _refuse_idle_keys(keys, of_run=bool(names))
    if names:
        runs = required_runs(store, names)
        if len({run.folder.parent for run in runs}) > 1:
            raise InputError("These runs are in different folders. Evaluate them one folder at a time.")
        store = Store(runs[0].folder.parent)
        is_many = len(runs) > 1 or args.checkpoint == EVERY
        models = [saved for run in runs for saved in _models_of(run, args.checkpoint)]
        points = [_point_of(saved, composer, overrides, keys, is_many=is_many) for saved in models]
    elif args.checkpoint or not overrides:
        raise InputError(
            "Name a run, as launch eval RUN, or a base model, as launch eval model=smol135m dataset=gsm8k."
        )
    else:
        [point] = expand(composer, overrides, multirun=False)
        is_many = False
        models = []
        label = f"eval-{point.label.partition('-')[2]}"
        points = [Point(point.config, overrides, {}, label, files=point.files)]
    for point in points:
        config = replace(point.config, runs_dir=str(store.folder))
        point.config = _only_evaluating(config, keys, has_new_rows=not names or bool(keys & NEW_ROWS))
        validate(point.config)
    from launcher.execution.dispatch import Dispatcher
    from launcher.planning.explanation import explain
    from launcher.planning.packs.choice import with_packs
    from launcher.planning.planner import Planner

    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        planner = Planner()
        plans = with_packs(planner.plan_each(points))
        say(explain(plans) + "\n")
        sweep = None
        if is_many:
            sweep = points[0].config.name or f"eval-{'-'.join(Path(name).name for name in names)}"
        started, ran_here = Dispatcher(store, planner, fresh=args.fresh, sweep=sweep).start(plans)
        code = finish(started, ran_here, wait=args.wait or args.json)
        if is_many:
            say(table_of_evaluations(started))
    if args.json and not code:
        records = list(map(_record, started))
        print(json.dumps(records if is_many else records[0], indent=2, allow_nan=False))
    return code


def _models_of(run: Run, choice: str | None) -> list[Saved]:
    """Return the saved models of a run that `--checkpoint` selects.

    `all` selects every checkpoint and the final model, which replaces the last checkpoint because the two are equal.
    """
    if choice != EVERY:
        return [Saved.chosen(run, choice)]
    found = [Saved(run.folder, path.name) for path in checkpoints_in(run.folder) if step_of(path) != final_step(run)]
    if final_step(run):
        found.append(Saved(run.folder))
    if not found:
        raise InputError(f"Run {run.id} has saved no checkpoint yet. Try again once it has.")
    return found


def _point_of(saved: Saved, composer: Composer, overrides: list[str], keys: set[str], *, is_many: bool) -> Point:
    """Build the config and name of the run that evaluates one saved model, named after the model's run and step.

    `keys` are the keys of the overrides, and `is_many` says that the command evaluates several models.
    """
    record = Run(saved.run_folder).record
    config = _of_run(saved, composer, overrides, keys)
    label = f"eval-{record.name}"
    step = f"-step{step_of(saved.folder)}" if saved.name != FINAL else ""
    run_name = label + step if is_many else None
    name = record.point and f"eval-{record.point}{step}"
    files = composer.files_read(overrides)
    origin = PointOrigin(saved.run_folder)
    return Point(config, overrides, {}, label, files=files, name=name, run_name=run_name, origin=origin)


def _record(evaluation: Run) -> dict[str, Any]:
    """Return an evaluation's `--json` record: its id, its metrics, and the run and step of its model."""
    files = evaluation.record.model
    origin = {"run": Path(files.saved).parent.name, "step": files.step} if files.saved else {}
    return {"id": evaluation.id, "metrics": evaluations_of(evaluation)[-1]} | origin


def _refuse_idle_keys(keys: set[str], *, of_run: bool) -> None:
    """Raise InputError if one of the overridden `keys` is a setting that an evaluation would ignore.

    `of_run` is true if a run's model is evaluated, and false for a base model.
    """
    for key in sorted(keys):
        section, _, name = key.partition(".")
        if of_run and key in ("algo", "experiment", "model", "model.path", "model.revision"):
            raise InputError(f"{key} is settled by the run. Leave it out, or leave out the run.")
        if of_run and key.startswith("reward.components") and not keys & {"reward", "dataset"}:
            raise InputError(f"{key} needs the reward that it changes. Name that too, as reward=NAME.")
        if section == "rollout" and name in DECODING:
            raise InputError(f"{key} is for training. Evaluation decodes by eval.{name.replace('min_p', 'top_p')}.")
        is_of_training = f"{key}.".startswith(tuple(f"{start}." for start in OF_TRAINING))
        if key != "algo" and is_of_training and key not in OF_BOTH:
            raise InputError(f"{key} is for training, and would do nothing in an evaluation. Leave it out.")


def _of_run(saved: Saved, composer: Composer, overrides: list[str], keys: set[str]) -> RunConfig:
    """Return the config for evaluating a saved model: its run's config with the overrides applied.

    Also registers the run's frozen copies of user code, where the originals are gone or the run's code has changed.
    """
    run = followed(Run(saved.run_folder))
    plugins.frozen_copies |= {file: copy for file, copy in run.frozen_copies.items() if not file.exists()}
    if (changes := code_changes(run)) and not keys & {"reward", "reward.function", "dataset"}:
        plugins.frozen_copies |= run.frozen_copies
        warn(
            f"warning: In run {run.id}, {' and '.join(map(str, changes))}. Each of its models is scored with the code "
            "that it ended with. For another reward, name it with reward.function=."
        )
    trained = replace(run.config(), name=None)
    if not (trained.train.evaluates or keys & NEW_ROWS or trained.dataset.eval_path or trained.dataset.eval_split):
        if not any(key.startswith("eval.sets.") for key in keys):
            raise InputError(f"Run {run.id} held no rows out. Name some that it has not seen, with dataset.path=FILE.")
        trained = with_values(trained, {"dataset.eval_size": 0.0, "train.eval_steps": TrainConfig.eval_steps})
    for role in trained_reward_models(trained):
        warn(f"warning: The reward uses the {role} that run {run.id} started from.")
    config = revise(trained, *read_overrides(composer, overrides))
    if keys & NEW_SOURCE and not any(key.startswith("dataset.eval_") for key in keys):
        # The run's held-out path and split belong to the data that it trained on.
        config = with_values(config, {"dataset.eval_path": None, "dataset.eval_split": None})
    if keys & NEW_ROWS and "dataset.limit" not in keys:
        config = with_values(config, {"dataset.limit": None, "dataset.streaming": False})
    elif "dataset.limit" in keys and not keys & NEW_ROWS:
        # Limit only the held-out rows: a different dataset.limit would change the split.
        config = with_values(config, {"dataset.limit": trained.dataset.limit, "eval.limit": config.dataset.limit})
    return with_values(config, {"model.path": str(saved), "model.revision": "main"})


def _with_a_whole_split(config: RunConfig, keys: set[str]) -> RunConfig:
    """Return the config set to evaluate on a whole dataset split: `dataset.split` if overridden, else the test split.

    `keys` are the overridden keys. The config is unchanged if there is no such split, or if it has a mixture of
    datasets or already names its held-out data.
    """
    from algorithms.data.opening import open_reader

    dataset = config.dataset
    if not dataset.path or dataset.mixture or dataset.eval_path or dataset.eval_split:
        return config
    task = open_reader(dataset, config.reward)
    for split in [dataset.split] if "dataset.split" in keys else TEST_SPLITS:
        source = task.source(dataset.path, split)
        if source.has_rows() and ("dataset.split" in keys or source.local != Path(dataset.path)):
            return with_values(config, {"dataset.eval_path": dataset.path, "dataset.eval_split": split})
    return config


def _only_evaluating(config: RunConfig, keys: set[str], *, has_new_rows: bool) -> RunConfig:
    """Turn a config into that of a standalone evaluation. `keys` are the keys that the command line overrides.

    If it names a data file, or `has_new_rows` says that the data is new, the data to evaluate on is chosen too.
    Training settings are reset, so that they do not make equal evaluations count as different runs.
    """
    if "dataset.path" in keys and Path(config.dataset.path or "").is_file() and not any("eval_" in key for key in keys):
        # Evaluate on the whole file, and not on a held-out share of it.
        config = with_values(config, {"dataset.eval_path": config.dataset.path, "dataset.eval_split": None})
    elif has_new_rows and not any(key.startswith("dataset.eval_") for key in keys):
        config = _with_a_whole_split(config, keys)
    return replace(
        config,
        algo=EvaluateConfig("algorithms.evaluation.standalone.Evaluate", num_generations=config.eval.num_samples),
        model=replace(config.model, lora=LoraConfig()),
        rollout=replace(config.rollout, max_staleness=0),
        train=TrainConfig(micro_batch_tokens=config.train.micro_batch_tokens, log_columns=config.train.log_columns),
        eval=replace(config.eval, best={}, max_perplexity_ratio=None, max_repetition_rise=None),
        derived={key: why for key, why in config.derived.items() if not key.startswith(("algo.", "train."))},
    )
