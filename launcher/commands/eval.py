"""launch eval. An evaluation is a run of no steps, so it is queued, found again and cancelled like any other."""

import contextlib
import json
import sys
from argparse import Namespace
from dataclasses import replace

from algorithms.config.algo import EvaluateConfig
from algorithms.config.model import LoraConfig
from algorithms.config.train import TrainConfig
from algorithms.run_folder import FINAL
from launcher.commands.launch import finish
from launcher.commands.selection import one_run, split_words
from launcher.config.composition import Composer
from launcher.config.points import Point, expand
from launcher.config.revision import read_overrides, revise
from launcher.config.schema import RunConfig
from launcher.config.validation import validate
from launcher.execution.summary import evaluations_of
from launcher.runs.parents import Saved
from launcher.runs.run import Run
from launcher.runs.store import Store
from launcher.terminal import say
from rewards.support.errors import InputError

HELD_OUT = {"dataset", "dataset.path", "dataset.eval_path", "dataset.eval_split"}


def main(args: Namespace) -> int:
    store, names, overrides = split_words(args, overrides_allowed=True)
    composer = Composer(args.config_dir)
    keys = {override.key_or_group for override in composer.parse(overrides)}
    if names:
        run = one_run(store, names)
        store, label = Store(run.folder.parent), run.record.name
        config = _of_run(Saved.chosen(run, args.checkpoint or FINAL), composer, overrides, keys)
    elif args.checkpoint or not overrides:
        raise InputError(
            "Name a run, as launch eval RUN, or a base model, as launch eval model=smol135m dataset=gsm8k."
        )
    else:
        [point] = expand(composer, overrides, multirun=False)
        config, label = point.config, point.label.partition("-")[2]
    config = _only_evaluating(replace(config, runs_dir=str(store.folder)))
    validate(config)
    from launcher.execution.dispatch import Dispatcher
    from launcher.planning.explanation import explain
    from launcher.planning.planner import Planner

    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        planner = Planner()
        plan = planner.plan(Point(config, overrides, {}, f"eval-{label}"))
        say(explain([plan]) + "\n")
        runs, ran_here = Dispatcher(store, planner, fresh=args.fresh).start([plan])
        code = finish(runs, ran_here, wait=args.wait or args.json)
    if args.json and not code:
        print(json.dumps({"id": runs[0].id, "metrics": evaluations_of(runs[0])[-1]}, indent=2, allow_nan=False))
    return code


def _of_run(saved: Saved, composer: Composer, overrides: list[str], keys: set[str]) -> RunConfig:
    run = Run(saved.run_folder)
    for key in keys:
        if key.partition(".")[0] in ("algo", "experiment") or key in ("model", "model.path", "model.revision"):
            raise InputError(f"{key} is settled by run {run.id}. Leave it out, or leave out the run.")
    trained = replace(run.config(), name=None)
    if not (trained.train.evaluates or keys & HELD_OUT or trained.dataset.eval_path or trained.dataset.eval_split):
        raise InputError(f"Run {run.id} held no rows out. Name some that it has not seen, with dataset.eval_path=FILE.")
    config = revise(trained, *read_overrides(composer, overrides))
    return replace(config, model=replace(config.model, path=str(saved), revision="main"))


def _only_evaluating(config: RunConfig) -> RunConfig:
    """Without the settings of training, so that they do not tell equal evaluations apart."""
    return replace(
        config,
        algo=EvaluateConfig("algorithms.evaluation.standalone.Evaluate", num_generations=config.eval.num_samples),
        model=replace(config.model, lora=LoraConfig()),
        train=TrainConfig(micro_batch_tokens=config.train.micro_batch_tokens, log_columns=config.train.log_columns),
        eval=replace(config.eval, best={}),
    )
