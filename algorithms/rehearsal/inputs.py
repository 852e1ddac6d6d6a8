"""The job that a rehearsal runs: the planned one, on made-up prompts of the longest length and a made-up reward."""

import itertools
import math
import string
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from algorithms.config.env import EnvConfig
from algorithms.config.evaluation import METRICS, PERPLEXITY
from algorithms.config.job import Job, ModelFiles, Recipe
from algorithms.data.examples import Example
from algorithms.data.stored import EXAMPLES, Writer
from algorithms.images.store import IMAGES, ImageStore
from algorithms.images.tokens import ImageTokens
from algorithms.rehearsal.records import Order
from rewards.config import Component
from rewards.rubric import is_built_in, needs_of, signals_of

WORDS = ["<end>", *string.ascii_lowercase]


def distinct_tokens(number: int, stop_ids: Collection[int] = ()) -> Iterator[int]:
    """Yield endless made-up token ids that differ for each `number`, and include none of `stop_ids`.

    They begin with the digits of `number`. They must differ because equal texts would be computed only once.
    """
    digits = [token for token in range(1, len(WORDS)) if token not in stop_ids]
    while True:
        number, digit = divmod(number, len(digits))
        yield digits[digit]


def varied_reward(completions: list[Any], **_: Any) -> list[float]:
    """A made-up reward that differs for every completion, since the update may skip a group of equal rewards."""
    return [number**0.5 for number in range(len(completions))]


def rehearsed_job(order: Order, folder: Path) -> Job:
    """Build the job to run on a simulated GPU: the run that `order` describes, cut to two or three steps.

    Its made-up tokenizer and prompts are written to `folder`.
    """
    recipe = _recipe(order)
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=WORDS[0]).save_pretrained(folder / "tokenizer")
    _write_examples(order, folder)
    (folder / "run").mkdir()
    # The optimiser's state only exists after the first step, so each length of completion needs a later one.
    steps = 2 if _filling_length(order) == recipe.rollout.room_after(order.prompt_tokens) else 3
    return Job(
        recipe=replace(recipe, train=replace(recipe.train, max_steps=steps, save_steps=steps, eval_steps=steps)),
        sizes=replace(order.sizes, max_steps=steps),
        model_files=ModelFiles(order.model_folder, str(folder / "tokenizer"), None),
        examples_file=folder / EXAMPLES,
        folder=folder / "run",
        auxiliary_files=order.auxiliary_files,
        on_gpu=True,
        offload_optimizer=order.offload_optimizer,
        shards_weights=order.shards_weights,
    )


def with_full_micro_batches(job: Job, order: Order) -> Job:
    """Return the job to simulate, with its completions shortened just enough to fill a micro-batch's tokens.

    Completions of full length may leave part of a micro-batch empty.
    """
    rollout = replace(job.recipe.rollout, max_completion_length=_filling_length(order), min_completion_length=0)
    return replace(job, recipe=replace(job.recipe, rollout=rollout))


def _filling_length(order: Order) -> int:
    """Return the completion length at which a micro-batch is fullest: one more completion, or group, just fits.

    If shortening gains nothing, this is the full length.
    """
    recipe = order.recipe
    budget = order.sizes.micro_batch_tokens
    prefix = order.prompt_tokens - 1
    full = recipe.rollout.room_after(order.prompt_tokens)
    rows = math.ceil(recipe.completions_per_step / order.ranks)
    group = min(recipe.algo.num_generations, rows)
    if prefix + group * full > budget:
        groups = 1
        completions = math.ceil((budget - prefix) / full)
    else:
        groups = min(math.ceil(budget / (prefix + group * full)), rows // group)
        completions = group
    length = (budget // groups - prefix) // completions if completions > 1 or groups > 1 else full
    return length if 0 < length < full else full


def _recipe(order: Order) -> Recipe:
    """Return the run's settings, simplified for a few steps on a simulated GPU.

    Of its rewards only the built-in ones that run a model stay, since a user's may call a service that charges.
    """
    recipe = order.recipe

    def runs_a_model(component: Component) -> bool:
        needs = set(needs_of(component)) - {"corpus"}
        return is_built_in(component) and bool(needs) and needs <= order.auxiliary_files.keys()

    signals = {signal for part in recipe.all_rewards.all_components().values() for signal in signals_of(part)}
    vars(varied_reward).update(signals=tuple(signals), whole_groups=False)
    kept = {name: replace(part, datasets=[]) for name, part in recipe.reward.all_components().items()}
    kept = {name: part for name, part in kept.items() if runs_a_model(part)}
    kept["varied"] = Component(f"{__name__}.{varied_reward.__name__}")
    metrics = [name for name in recipe.eval.metrics if name in METRICS and runs_a_model(Component(METRICS[name]))]
    return replace(
        recipe,
        model=replace(recipe.model, tokenizer_kwargs={}, chat_template=None),
        dataset=replace(recipe.dataset, mixture={}),
        env=EnvConfig(),  # one turn of the full length needs as much memory as any episode
        reward=replace(recipe.reward, components=kept, function=None, max_error_rate=0.0),
        rollout=replace(
            recipe.rollout,
            max_completion_length=max(part.rollout.max_completion_length for part in recipe.parts.values()),
            stop=[],
            stop_at_box=False,
            max_staleness=0,
        ),
        train=replace(
            recipe.train, log_prompts=0, report_to=[], lr_scheduler_type="constant", max_steps_without_signal=None
        ),
        derived={},  # or the run would stop, since each rehearsed completion is cut off
        eval=replace(
            recipe.eval,
            metrics=[*metrics, PERPLEXITY] if PERPLEXITY in recipe.eval.metrics else metrics,
            best={},
            sets={},  # the run's own held-out rows stand for them, at the longest length
            max_completion_length=max(
                one.eval.decoding(recipe.rollout).max_completion_length for one in recipe.evaluations.values()
            ),
            max_perplexity_ratio=None,
            max_repetition_rise=None,
        ),
    )


def _write_examples(order: Order, folder: Path) -> None:
    recipe = order.recipe
    writer = Writer(folder)
    images = ImageStore(folder / IMAGES)
    one_batch = math.ceil(order.sizes.generation_batch * order.ranks / recipe.eval.num_samples)
    splits = ["train"] * recipe.train.prompts_per_step + ["held_out"] * min(order.held_out, one_batch)
    gold = [1] * recipe.rollout.room_after(order.prompt_tokens)
    for number, split in enumerate(splits):
        # Under a limit on the total length, a batch is largest if one short prompt lengthens every row's cache.
        is_short = recipe.rollout.max_total_length and number in (1, recipe.train.prompts_per_step + 1)
        ids = [*itertools.islice(distinct_tokens(number), 2 if is_short else order.prompt_tokens)]
        text = " ".join(WORDS[token] for token in ids)
        if order.image_tokens and not is_short:
            ids[1 : 1 + order.image_tokens] = _made_up_image(number, order.image_tokens, images).ids
        columns = {"document": text, "summary": " ".join(WORDS[token] for token in gold)}
        writer.add(split, Example(f"row {number}", text, columns, ids, demonstration=[ids, gold], images=images))
    writer.finish({"search": ["a passage"]})


def _made_up_image(number: int, tokens: int, store: ImageStore) -> ImageTokens:
    """Store an image that differs for each `number`, and return it as a grid of so many tokens."""
    digest = store.add(Image.frombytes("L", (4, 1), number.to_bytes(4))).digest
    rows = max(size for size in range(1, math.isqrt(tokens) + 1) if not tokens % size)
    return ImageTokens(digest, rows, tokens // rows)
