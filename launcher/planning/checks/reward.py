"""Try the reward before the run is queued: on gold answers if the dataset has them, or else on a stand-in answer."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import TrainerState

from algorithms.data.chat_format import without_opening
from algorithms.data.examples import Example
from algorithms.engines.signals.recording import HOOKS
from rewards.completion_form import form_for
from rewards.config import DATASET_COLUMN, RewardConfig
from rewards.errors import InputError, suggest
from rewards.reasoning import CLOSE, conclusion_of
from rewards.rubric import Answer, Rubric, Score, declared, declared_methods, is_built_in, missing_columns

SAMPLE = 32  # gold answers to score, unless a reward declares its own trial_size
LOOKED_AT = 2000  # the most rows from which those answers are drawn
PATIENCE_SECONDS = 120  # caps reward.timeout_seconds during the trial


@dataclass(frozen=True)
class RewardCheck:
    """The outcome of trying a reward while planning."""

    summary: str
    warning: str | None = None
    deferred: str | None = None  # names the components that cannot be tried without model weights
    logged: frozenset[str] = frozenset()  # the names of the metrics that the reward logged
    highest: float | None = None  # the highest reward of a gold answer, if every component could be tried
    of_sets: frozenset[str] = frozenset()  # the metrics that eval.sets will log, each after its set's name
    form: str | None = None  # text or messages, if reward.completions is auto and a user's function needs one of them


def check_reward(
    config: RewardConfig, everything: Sequence[Example], tokenizer: Any, episode: Answer | None = None
) -> RewardCheck:
    """Try a reward on a sample of `everything`, the dataset's examples, and raise InputError if it fails on them.

    In a run with an environment, `episode` is a scripted episode of the first example, which is scored instead.
    """
    examples = list(everything[:: len(everything) // LOOKED_AT + 1])
    rubric = Rubric(replace(config, timeout_seconds=min(config.timeout_seconds, PATIENCE_SECONDS)))
    for signal in rubric.signals - HOOKS.keys():
        raise InputError(f"A reward asks for the signal {signal}, which is not on offer. {suggest(signal, HOOKS)}")
    if not rubric.weights:
        return RewardCheck("none")

    def trial() -> RewardCheck:
        found = _try_episode(rubric, examples[0], episode) if episode else _try(rubric, examples, tokenizer)
        return replace(found, form=rubric.form if rubric.form != config.completions else None)

    if not rubric.deferred:
        return trial()
    for name in rubric.deferred:
        datasets = rubric.components[name].datasets
        example = next((e for e in examples if e.columns.get(DATASET_COLUMN) in datasets), examples[0])
        if missing := missing_columns(config, name, example.columns):
            raise InputError(
                f"The reward or metric {name} needs the column {missing[0]}, which {example.source} lacks. "
                "Choose another dataset=."
            )
    for check_row in declared_methods(config, "check_row"):
        check_row(examples[0].prompt, examples[0].columns)
    tried = trial() if rubric.functions else RewardCheck("not tried yet")
    return replace(tried, deferred=f"Trying the reward {' and '.join(rubric.deferred)} needs weights.")


def _score(rubric: Rubric, examples: list[Example], answers: list[Answer]) -> list[Score]:
    """Score trial answers with the run's rewards, and raise InputError if a reward fails.

    If reward.completions is `auto`, first find out whether the user's functions need text or chat messages.
    """
    if rubric.form == "auto":
        rubric.form = form_for(rubric, answers, TrainerState(max_steps=1)) or "auto"
    scores = rubric.score(answers, TrainerState(max_steps=1))
    is_seldom = 2 * sum(bool(score.error) for score in scores) < len(scores)
    for example, score in zip(examples, scores, strict=True):
        failed = [rubric.components[name] for name in score.errors]
        if not failed or (is_seldom and all(declared(part, "may_give_up", False) for part in failed)):
            continue
        if all(map(is_built_in, failed)):
            raise InputError(f"On {example.source}, {score.error}.")
        raise InputError(
            f"On {example.source}, {score.error}.\nA reward is called with prompts, completions, completion_ids "
            f"and the dataset's columns ({', '.join(example.columns) or 'none'}) as keywords, so it needs "
            "**kwargs. It returns a number or None for each completion."
        )
    return scores


def _trial_answer(example: Example) -> str:
    """The gold answer as the model would write it. Where the prompt opens a think block, it closes that first."""
    text = without_opening(example.gold or "A trial answer.", example.opening)
    return f"{CLOSE}\n{text}" if conclusion_of(example.opening + text) is None else text


def _try_episode(rubric: Rubric, example: Example, episode: Answer) -> RewardCheck:
    """Score one scripted episode, and report its reward."""
    [score] = _score(rubric, [example], [episode])
    verdict = "gets no verdict" if score.reward is None else f"scores {score.reward:.3f}"
    return RewardCheck(f"the scripted episode {verdict}", logged=frozenset(score.metrics))


def _try(rubric: Rubric, examples: list[Example], tokenizer: Any) -> RewardCheck:
    """Score sampled gold answers, or a stand-in answer, with at least one row from each dataset of a mixture."""
    with_gold = [example for example in examples if example.gold]
    size = min(len(with_gold), *(declared(part, "trial_size", SAMPLE) for part in rubric.components.values()))
    chosen = random.Random(0).sample(with_gold, size) or examples[:2]
    tried = {example.columns.get(DATASET_COLUMN) for example in chosen}
    others = {e.columns.get(DATASET_COLUMN): e for e in examples if e.columns.get(DATASET_COLUMN) not in tried}
    for part, example in ({e.columns.get(DATASET_COLUMN): e for e in chosen} | others).items():
        weighted = [component for component in rubric.components.values() if component.weight]
        if part and weighted and not any(part in (component.datasets or [part]) for component in weighted):
            raise InputError(f"No reward scores {example.source}. Set +dataset.mixture.{part}.rewards=[NAME].")
    chosen += others.values()
    texts = list(map(_trial_answer, chosen))
    token_ids = [tokenizer.encode(text, add_special_tokens=False) if tokenizer else [0] for text in texts]
    answers = [
        Answer(e.prompt, text, ids, e.user_columns, opening=e.opening)
        for e, text, ids in zip(chosen, texts, token_ids, strict=True)
    ]
    scores = _score(rubric, chosen, answers)
    logged = frozenset(name for score in scores for name in score.metrics)
    if not any(rubric.weights[name] for name in rubric.functions):
        return RewardCheck("not tried yet" if rubric.deferred else "none", logged=logged)
    if not with_gold:
        return RewardCheck("ran on a trial answer; this dataset has no gold completions", logged=logged)
    scores = [score if example.gold else Score() for example, score in zip(chosen, scores, strict=True)]
    rewards = [score.reward for score in scores if score.reward is not None]
    if not rewards:
        said = "".join(
            f" Its {name} ends with {text[-200:]!r}."
            for name, text in scores[0].metrics.items()
            if isinstance(text, str)
        )
        fix = "Check the reward's settings" if said else "Choose another reward="
        raise InputError(f"The reward gives no verdict on any of {len(chosen)} gold answers.{said} {fix}.")
    accuracies = [score.metrics.get("execution_accuracy", score.metrics.get("accuracy")) for score in scores]
    wrong = [example.source for example, accuracy in zip(chosen, accuracies, strict=True) if accuracy == 0]
    warning = f"{len(wrong)} gold answers do not match themselves: {', '.join(wrong[:5])}." if wrong else None
    for example, score in zip(chosen, scores, strict=True):
        warning = warning or (score.error and f"On {example.source}, {score.error}.")
    if not any(rewards) and not rubric.deferred:
        warning = f"All {len(chosen)} sampled gold answers get reward 0, so a right answer earns nothing."
    return RewardCheck(
        f"{len(rewards)} gold answers score {statistics.fmean(rewards):.3f} on average",
        warning,
        logged=logged,
        highest=None if rubric.deferred else max(rewards),
    )
