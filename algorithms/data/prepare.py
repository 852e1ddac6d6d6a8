"""Make a dataset ready for a job: read it, drop what cannot be learnt from, hold some out, and tokenise."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from algorithms.config.dataset import DatasetConfig
from algorithms.config.evaluation import PERPLEXITY
from algorithms.config.job import Recipe
from algorithms.data.examples import Example, Splits, as_plain_text
from algorithms.data.sources import local_file, read_corpus
from algorithms.data.task import Findings, Task
from algorithms.data.tokenizing import Tokenizing
from algorithms.tools.toolbox import instructions
from rewards.config import RewardConfig
from rewards.rubric import Variant, variant_makers
from rewards.support import plugins
from rewards.support.errors import InputError
from rewards.support.files import digest


@dataclass
class Prepared:
    splits: Splits
    findings: Findings
    fingerprint: str  # changes when the rows or their databases do
    rendered_prompt: str | None = None  # the first, as the model sees it

    @cached_property
    def longest_prompt(self) -> int:
        return max(len(example.prompt_ids) for example in self.splits.everything)

    @cached_property
    def highest_token(self) -> int:
        return max(max(example.prompt_ids, default=0) for example in self.splits.everything)


def open_task(config: DatasetConfig, reward: RewardConfig) -> Task:
    task: Task = plugins.load(config._target_)(config, reward)
    return task


def what_decides_the_data(recipe: Recipe) -> list[Any]:
    """Recipes that agree in these get the same from `prepare`."""
    reward, algo, gold = recipe.reward, recipe.algo, _needs_gold(recipe)
    return [
        *(recipe.dataset, reward.sql, reward.math, reward.reconstruction.tfidf_corpus, recipe.rollout.tools),
        *(recipe.train.evaluates, recipe.eval.prompt_template, recipe.eval.limit, algo.trains, gold),
        variant_makers(reward) and (reward.all_components(), reward.expert_cache),
        any(gold) and (recipe.rollout.max_completion_length, algo.is_supervised, algo.needs_rejected),
    ]


def _needs_gold(recipe: Recipe) -> tuple[bool, bool]:
    """Whether training does, and whether evaluation does."""
    return recipe.algo.is_supervised or recipe.algo.imitation_weight > 0, PERPLEXITY in recipe.eval.metrics


def prepare(recipe: Recipe, tokenizer: Any) -> Prepared:
    """Without a tokenizer, prompts are neither tokenised nor checked for length."""
    config, findings = recipe.dataset, Findings()
    task = eval_task = open_task(config, recipe.reward)
    if template := recipe.eval.prompt_template:
        eval_task = open_task(replace(config, prompt_template=template), recipe.reward)
    # Split before dropping rows, so that models with different tokenizers are evaluated on the same ones.
    splits = _read_splits(recipe, task, eval_task)
    corpora = read_corpora(recipe, splits.held_out)
    splits.held_out = splits.held_out[: recipe.eval.limit]
    rows = [(example.prompt, example.columns) for example in splits.everything]
    fingerprint = digest([rows, task.fingerprint(splits.everything), corpora])
    parts = [task.screen(examples, findings) for examples in (splits.train, splits.held_out)]
    for variants in variant_makers(
        recipe.reward
    ):  # after the split, so that no form of a held-out prompt is trained on
        parts = [[form for example in examples for form in _forms(example, variants)] for examples in parts]
    about_tools = instructions(recipe.rollout.tools)
    if tokenizer is not None:
        parts = [
            Tokenizing(recipe, owner, tokenizer, about_tools, findings).apply(examples, with_gold, held_out)
            for owner, examples, with_gold, held_out in zip(
                (task, eval_task), parts, _needs_gold(recipe), (False, True), strict=True
            )
        ]
    needed = parts[0] if recipe.algo.trains else parts[1]
    if not needed:
        raise InputError(_why_nothing_is_left(config, splits, findings))
    rendered = tokenizer.decode(needed[0].prompt_ids) if tokenizer else None
    return Prepared(Splits(parts[0], parts[1], corpora), findings, fingerprint, rendered)


def _forms(example: Example, variants: Callable[[str], list[Variant]]) -> Iterator[Example]:
    for prefix, columns in variants(as_plain_text(example.prompt)):
        yield replace(example, prefix=prefix + example.prefix, columns=example.columns | columns)


def read_corpora(recipe: Recipe, held_out: Sequence[Example] = ()) -> dict[str, list[str]]:
    """A corpus that is the dataset itself leaves out the held-out rows."""
    named = {
        "search": ("rollout.tools.search_corpus", recipe.rollout.tools.search_corpus),
        "tfidf": ("reward.reconstruction.tfidf_corpus", recipe.reward.reconstruction.tfidf_corpus),
    }
    data, sources = recipe.dataset, {example.source for example in held_out if not recipe.dataset.eval_path}
    return {
        use: read_corpus(key, path, data.split, data.subset, sources) if path == data.path else read_corpus(key, path)
        for use, (key, path) in named.items()
        if path
    }


def _why_nothing_is_left(config: DatasetConfig, splits: Splits, findings: Findings) -> str:
    if not findings.dropped:
        return "No rows are held out, so there is nothing to evaluate. Set dataset.eval_path or dataset.eval_size."
    reasons = "; ".join(f"{reason} ({rows[0]})" for reason, rows in findings.dropped.items())
    longest = max(len(example.prompt_ids) for example in splits.everything)
    fix = f"Set dataset.max_prompt_length={longest}." if longest > config.max_prompt_length else ""
    return f"No row of {config.path or 'the dataset'} is usable: {reasons}. {fix or 'Check the files and settings.'}"


def _read_splits(recipe: Recipe, task: Task, eval_task: Task) -> Splits:
    config, trains = recipe.dataset, recipe.algo.trains
    if not recipe.train.evaluates:
        return Splits(task.read(config.path, config.split), [])
    if config.eval_path or config.eval_split:
        if not config.eval_path and (config.path is None or _same_file(config.path, config.split, config.eval_split)):
            raise InputError(
                f"dataset.eval_split={config.eval_split} would evaluate on the training rows. Set dataset.eval_path."
            )
        held_out = eval_task.read(config.eval_path or config.path, config.eval_split or "validation")
        return Splits(task.read(config.path, config.split) if trains else [], held_out)
    splits = _hold_out(task.read(config.path, config.split), config.eval_size)
    if eval_task is not task:
        splits.held_out = _hold_out(eval_task.read(config.path, config.split), config.eval_size).held_out
    return splits if trains else Splits([], splits.held_out)


def _same_file(path: str, split: str, other_split: str | None) -> bool:
    file = local_file(path, split)
    return split == other_split or (file is not None and file == local_file(path, other_split or split))


def _hold_out(examples: list[Example], size: float) -> Splits:
    count = int(size if size >= 1 else size * len(examples))
    if count >= len(examples):
        raise InputError(
            f"dataset.eval_size={size:g} leaves none of the {len(examples)} rows to train on. "
            "Set a share such as dataset.eval_size=0.2, or train.eval_steps=0."
        )
    # Not the run's seed: runs that differ in seed are compared on the same rows.
    held_out = set(random.Random(0).sample(range(len(examples)), count))
    return Splits(
        [example for index, example in enumerate(examples) if index not in held_out],
        [example for index, example in enumerate(examples) if index in held_out],
    )
