"""`launch score`: apply a reward to the completions in a dataset or in a run's log, without generating or training."""

import contextlib
import json
import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from algorithms.data.examples import Example
from algorithms.system.run_folder import COMPLETIONS, EVAL_COMPLETIONS, TRAINER_STATE
from launcher.commands.selection import one_run, split_words
from launcher.config.composition import Composer
from launcher.config.from_run import Origin
from launcher.config.points import PointOrigin, expand, key_of
from launcher.config.schema import RunConfig
from launcher.runs.follow_moved_run import followed
from launcher.runs.run import Run
from launcher.scoring import disagreement, logged_answers
from launcher.scoring.dataset_answers import answers_in, read_examples
from launcher.scoring.scorer import load_rubric, refuse_what_needs_the_policy, tokenizer_on_demand
from launcher.terminal import say, table, warn
from launcher.workflow.origins import config_with_its_code
from rewards.advice import swallowed_arguments
from rewards.atomic_files import read_json
from rewards.errors import InputError
from rewards.means import summarize
from rewards.rubric import Answer, Rubric, Score
from rewards.secrets import redacted
from rewards.unscored import values_of, with_unscored_counted

BATCH = 256


def main(args: Namespace) -> int:
    store, names, _ = split_words(args, overrides_allowed=True)
    overrides = [word for word in args.words if word not in names]
    if names:
        return _score_a_run(followed(one_run(store, names)), overrides, args)
    if args.held_out or args.step is not None:
        raise InputError("--held-out and --step choose among a run's completions. Name the run: launch score RUN.")
    [point] = expand(Composer(args.config_dir), overrides, multirun=False)
    return _score_a_dataset(point.config, as_json=args.json)


def _score_a_dataset(config: RunConfig, *, as_json: bool) -> int:
    """Score the `completion` column of the config's dataset, and print each row's score or the means."""
    if any(part.env for part in config.parts.values()):
        raise InputError("launch score plays no episodes. Add env=none to score the texts alone, or use launch eval.")
    with contextlib.redirect_stdout(sys.stderr):  # a user's reward may print
        refuse_what_needs_the_policy(config)
        examples = read_examples(config)
        answers = answers_in(examples, config, tokenizer_on_demand(config))
        rubric = load_rubric(config, examples, answers)
        scores = [s for start in range(0, len(answers), BATCH) for s in rubric.score(answers[start : start + BATCH])]
        problem = _first_failure(rubric, examples, answers, scores)
    if as_json:
        for score in scores:
            print(redacted(json.dumps(_as_json(score), default=str)))
    else:
        means = [[name, f"{value:.4f}"] for name, value in sorted(_means(scores).items()) if "std" not in name]
        say(table([[f"{len(scores):,} rows", "mean"], *means]))
    return _conclude(config, problem)


def _score_a_run(run: Run, overrides: list[str], args: Namespace) -> int:
    """Score a run's logged completions with its reward as `overrides` change it, and compare the two rewards."""
    if others := [key for key in map(key_of, overrides) if key.partition(".")[0] not in ("reward", "runs_dir")]:
        raise InputError(f"{others[0]} is settled by the run. Only reward settings can be tried on its completions.")
    if args.count < 1:
        raise InputError(f"-n {args.count} must be at least 1.")
    origin = Origin(PointOrigin(run.folder), run.id, config_with_its_code(run), run.record.overrides)
    [point] = origin.expand(Composer(args.config_dir), overrides, multirun=False)
    config = point.config
    is_held_out = args.held_out or not config.samples_in_training
    rows, logged = logged_answers.sample_of_rows(
        run.folder / (EVAL_COMPLETIONS if is_held_out else COMPLETIONS), args.step
    )
    if not rows and not any((run.folder / name).exists() for name in (COMPLETIONS, EVAL_COMPLETIONS)):
        raise InputError(f"Run {run.id} has logged no completions. Write some with launch eval, and score that run.")
    if not rows:
        raise InputError(f"Run {run.id} has logged no such completion. Try another --step, or --held-out.")
    with contextlib.redirect_stdout(sys.stderr):
        refuse_what_needs_the_policy(config)
        examples = logged_answers.examples_of(rows, run)
        tokenizer = tokenizer_on_demand(config)
        answers = [logged_answers.answer_of(*pair, tokenizer) for pair in zip(rows, examples, strict=True)]
        rubric = load_rubric(config, examples, answers)
        trainer: dict[str, Any] = {"max_steps": None} | (read_json(run.folder / TRAINER_STATE) or {})
        scores = []
        for indices in logged_answers.steps_of(rows):
            finished = rows[indices.start]["step"] - (0 if is_held_out else 1)
            so_far = [entry for entry in trainer.get("log_history", []) if entry["step"] <= finished]
            state = SimpleNamespace(**trainer | {"global_step": finished, "log_history": so_far})
            scores += rubric.score(answers[indices.start : indices.stop], state)
        problem = _first_failure(rubric, examples, answers, scores, state)
    if args.json:
        for row, score in zip(rows, scores, strict=True):
            facts = {name: row[name] for name in ("step", "source", "completion")} | {"logged_reward": row["reward"]}
            print(redacted(json.dumps(facts | _as_json(score), default=str)))
    else:
        if len(rows) < logged:
            say(f"{len(rows):,} of {logged:,} completions are scored, from evenly spaced steps.\n")
        pairs = [
            disagreement.Rescored(row, row["reward"], score.reward)
            for row, score in zip(rows, scores, strict=True)
            if row["reward"] is not None and score.reward is not None
        ]
        say(disagreement.describe(pairs, args.count))
    return _conclude(config, problem)


def _first_failure(
    rubric: Rubric, examples: Sequence[Example], answers: Sequence[Answer], scores: list[Score], state: Any = None
) -> str | None:
    """A message that counts the rows which could not be scored, and names the first cause. None if there is none."""
    broken = [row for row, score in enumerate(scores) if score.error]
    if not broken:
        return None
    # An exception fails every row of its prompt, so failed rows are scored alone to find the one that raises.
    alone = ((row, error) for row in broken[:BATCH] if (error := rubric.score([answers[row]], state)[0].error))
    row, error = next(alone, (broken[0], scores[broken[0]].error))
    return f"{len(broken)} rows could not be scored. The first cause is {examples[row].source}: {error}"


def _conclude(config: RunConfig, problem: str | None) -> int:
    """Print any warnings and the `problem` of rows that failed, and return the exit code."""
    for warning in swallowed_arguments(config.reward):
        warn(f"warning: {warning}")
    if problem:
        warn(f"error: {problem}")
    return 1 if problem else 0


def _means(scores: list[Score]) -> dict[str, float]:
    """Return each metric's mean. As in an evaluation, a row that could not be judged stays in the denominator."""
    rows = with_unscored_counted([values_of(score.reward, score.parts, score.metrics) for score in scores])
    counted = summarize([Score(metrics=row) for row in rows])
    return {
        name: value if name.startswith("frac_") else counted.get(name, value)
        for name, value in summarize(scores).items()
    }


def _as_json(score: Score) -> dict[str, Any]:
    """Return one row's score as a JSON record, without the metrics that are None or not finite."""
    known = {name: value for name, value in (score.parts | score.public_metrics).items() if value is not None}
    metrics = {name: value for name, value in known.items() if not isinstance(value, float) or math.isfinite(value)}
    return {"reward": score.reward, "metrics": metrics} | ({"error": score.error} if score.error else {})
