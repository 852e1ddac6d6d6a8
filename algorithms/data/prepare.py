"""Make a run's data ready for its job, or find it in the cache."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from algorithms.config.job import Recipe
from algorithms.data.cache import Prepared, cached
from algorithms.data.image_files import reading_images
from algorithms.data.opening import open_reader_for, open_readers
from algorithms.data.overlap import Ancestor
from algorithms.data.preparation_pass import Preparation, needs_gold
from algorithms.data.reader import Findings
from algorithms.data.stored import Writer
from algorithms.data.tool_prompt import ToolPrompt
from rewards.disk_cache import digest
from rewards.rubric import variant_makers


def what_decides_the_data(recipe: Recipe) -> list[Any]:
    """The settings that the prepared data depends on, which go into its cache key."""
    reward = recipe.reward
    algo = recipe.algo
    gold = needs_gold(recipe)
    limits = recipe.rollout.max_completion_length, recipe.rollout.max_total_length
    return [
        *(recipe.dataset, reward.sql, reward.math, reward.corpora, recipe.rollout.tools),
        *(recipe.train.evaluates, recipe.eval.prompt_template, recipe.eval.limit, recipe.trains, gold),
        *(
            recipe.model.tokenizer,
            recipe.model.tokenizer_kwargs,
            recipe.model.chat_template,
            recipe.model.chat_template_kwargs,
            recipe.model.image_processor_kwargs,
            recipe.model.vision == "off",
        ),
        variant_makers(reward) and reward,
        any(gold.values()) and (*limits, algo.needs.supervised, algo.needs.rejected),
        algo.needs.every_turn,
        replace(recipe.env, max_turns=None, max_turn_tokens=None, timeout_seconds=1, max_concurrent=1),
        *((name, what_decides_the_data(one)) for name, one in recipe.eval_sets.items()),
    ]


def prepare(
    recipe: Recipe,
    tokenizer: Any,
    context: Any = None,
    on_rows: Callable[[int], None] = lambda _: None,
    tools: Mapping[str, ToolPrompt] | None = None,
    ancestors: Sequence[Ancestor] = (),
) -> Prepared:
    """Read, split, screen and tokenise a run's data. Without a tokenizer, prompts are neither tokenised nor measured.

    `context` is a cache key for the tokenizer and the code. If it is given, the result is cached. `on_rows` is called
    with the number of rows read so far. `tools` describes each environment's tools, by the repr of its settings.
    `ancestors` are the runs that the model comes from, the latest first.
    """
    readers = open_readers(recipe)
    every = [*readers.values(), *(open_reader_for(one, one.dataset) for one in recipe.eval_sets.values())]
    code = [*every, *(getattr(maker, "__self__", maker) for maker in variant_makers(recipe.reward))]
    # `context` covers this project's code and the user's files, but not a package that the user has installed.
    is_known = all(type(one).__module__.startswith(("algorithms.", "rewards.")) for one in code)
    inputs = [reader.inputs() for reader in every] if context and is_known and not recipe.corpora else [None]
    ancestors = () if recipe.dataset.allow_overlap or not recipe.train.evaluates else ancestors
    key = (
        digest([context, repr(what_decides_the_data(recipe)), [*(tools or {}).values()], inputs, ancestors])[:24]
        if all(inputs)
        else None
    )

    def write(writer: Writer, findings: Findings) -> None:
        with reading_images(writer.folder) as images:
            Preparation(recipe, tokenizer, writer, findings, images, on_rows, tools or {}).run(readers, ancestors)

    with _without_full_collections():
        return cached(key, write)


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Keep the garbage collector from looking through the millions of objects of imports after each chunk of rows."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
