"""Make a dataset ready for a job: read it, drop what cannot be learnt from, hold some out, and tokenise."""

import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from algorithms.config.dataset import DatasetConfig
from algorithms.config.job import Recipe
from algorithms.data.examples import Example, Splits, as_plain_text
from algorithms.data.sources import local_file, read_corpus
from algorithms.data.task import Findings, Task
from algorithms.tools.toolbox import instructions
from rewards.config import RewardConfig
from rewards.rubric import Text
from rewards.support import plugins
from rewards.support.errors import InputError, describe
from rewards.support.files import digest


@dataclass
class Prepared:
    splits: Splits
    findings: Findings
    fingerprint: str  # changes when the rows or their databases do
    rendered_prompt: str | None = None  # the first, as the model sees it

    @cached_property
    def longest_prompt(self) -> int:
        return max(len(example.prompt_ids) for example in self.splits.train + self.splits.held_out)

    @cached_property
    def highest_token(self) -> int:
        return max(max(example.prompt_ids, default=0) for example in self.splits.train + self.splits.held_out)


def open_task(config: DatasetConfig, reward: RewardConfig) -> Task:
    task: Task = plugins.load(config._target_)(config, reward)
    return task


def what_decides_the_data(recipe: Recipe) -> list[Any]:
    """Recipes that agree in these get the same from `prepare`."""
    reward = recipe.reward
    return [recipe.dataset, reward.sql, reward.math, recipe.rollout.tools, recipe.train.evaluates]


def prepare(recipe: Recipe, tokenizer: Any) -> Prepared:
    """Without a tokenizer, prompts are neither tokenised nor checked for length."""
    config, tools = recipe.dataset, recipe.rollout.tools
    task, findings = open_task(config, recipe.reward), Findings()
    # Split before dropping rows, so that models with different tokenizers are evaluated on the same ones.
    splits = _read_splits(task, config, recipe.train.evaluates)
    everything = splits.train + splits.held_out
    if about_tools := instructions(tools):
        for example in everything:
            example.prompt = _with_instructions(example.prompt, about_tools)
    corpora = {"search": read_corpus("rollout.tools.search_corpus", tools.search_corpus)} if tools.search_corpus else {}
    fingerprint = digest([[(e.prompt, e.columns) for e in everything], task.fingerprint(everything), corpora])
    train, held_out = (task.screen(examples, findings) for examples in (splits.train, splits.held_out))
    if not train:
        reasons = "; ".join(f"{reason} ({rows[0]})" for reason, rows in findings.dropped.items())
        raise InputError(f"No row of {config.path} is usable: {reasons}. Check that the files belong together.")
    if tokenizer is None:
        return Prepared(Splits(train, held_out, corpora), findings, fingerprint)
    limit = config.max_prompt_length
    splits = Splits(
        _tokenize(train, tokenizer, limit, findings), _tokenize(held_out, tokenizer, limit, findings), corpora
    )
    if not splits.train:
        longest = max(len(example.prompt_ids) for example in train + held_out)
        raise InputError(
            f"No prompt fits dataset.max_prompt_length={limit}. Set dataset.max_prompt_length={longest}."
            if longest
            else "Every prompt is empty. Check dataset.prompt_template."
        )
    return Prepared(splits, findings, fingerprint, tokenizer.decode(splits.train[0].prompt_ids))


def _read_splits(task: Task, config: DatasetConfig, evaluate: bool) -> Splits:
    examples = task.read(config.path, config.split)
    if not evaluate:
        return Splits(examples, [])
    if not (config.eval_path or config.eval_split):
        return _hold_out(examples, config.eval_size)
    if not config.eval_path and (config.path is None or _same_file(config.path, config.split, config.eval_split)):
        raise InputError(
            f"dataset.eval_split={config.eval_split} would evaluate on the training rows. Set dataset.eval_path."
        )
    return Splits(examples, task.read(config.eval_path or config.path, config.eval_split or "validation"))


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


def _with_instructions(prompt: Text, instructions: str) -> Text:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]


def _tokenize(examples: list[Example], tokenizer: Any, max_length: int, findings: Findings) -> list[Example]:
    is_chat = bool(tokenizer.chat_template)
    kept = []
    for example in examples:
        try:
            if is_chat:
                text = tokenizer.apply_chat_template(example.prompt, add_generation_prompt=True, tokenize=False)
            else:
                text = example.prompt = as_plain_text(example.prompt)
            example.prompt_ids = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        except Exception as error:
            raise InputError(
                f"The tokenizer rejects the prompt of {example.source} ({describe(error)}). "
                "If its chat template has no system role, set dataset.system_prompt=null."
            ) from error
        if not example.prompt_ids:
            findings.dropped["the prompt is empty"].append(example.source)
        elif len(example.prompt_ids) > max_length:
            findings.dropped[f"the prompt is over dataset.max_prompt_length={max_length}"].append(example.source)
        else:
            kept.append(example)
    return kept
