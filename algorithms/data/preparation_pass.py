"""One pass over a run's rows: hold some out, drop what cannot be learnt from, tokenise the rest and store them.

Rows stream from their files to the prepared one, a chunk at a time.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from algorithms.config.dataset import DatasetConfig
from algorithms.config.evaluation import PERPLEXITY
from algorithms.config.job import Recipe
from algorithms.data.chat_format import ChatFormat
from algorithms.data.corpora import read_corpora
from algorithms.data.demonstrations import Imitated
from algorithms.data.encoding import Encoder
from algorithms.data.examples import Example, as_plain_text
from algorithms.data.opening import open_reader_for
from algorithms.data.overlap import Ancestor, TrainedOn, questions_of
from algorithms.data.reader import Findings, Reader
from algorithms.data.row_images import RowImages
from algorithms.data.sources import Row
from algorithms.data.splitting import Split, split_rows
from algorithms.data.stored import Writer, held_out_split
from algorithms.data.tokenizing import Tokenizing
from algorithms.data.tool_prompt import ToolPrompt, instructions
from algorithms.images.marks import marks_in_messages
from rewards.config import DATASET_COLUMN
from rewards.errors import InputError
from rewards.rubric import Variant, variant_makers

CHUNK = 2000
CHUNK_WITH_IMAGES = 32  # an image may have thousands of tokens
WAIVER = "(to allow that: dataset.allow_overlap=true)"


def needs_gold(recipe: Recipe) -> dict[str, bool]:
    """Whether gold completions must be tokenised, for the "train" and for the "held_out" rows."""
    imitates = recipe.is_supervised or recipe.algo.needs.sft_loss_weight > 0
    return {"train": imitates, "held_out": PERPLEXITY in recipe.eval.metrics}


@dataclass
class Preparation:
    """One pass of data preparation: writes the held-out rows, the rows of eval.sets, and then the training rows."""

    recipe: Recipe
    tokenizer: Any
    writer: Writer
    findings: Findings
    images: RowImages
    on_rows: Callable[[int], None]
    tools: Mapping[str, ToolPrompt] = field(default_factory=dict)  # of each environment, by the repr of its settings
    rows_read: int = 0
    longest: int = 0  # the tokens of the longest prompt, even if it was dropped
    # The prompts that the runs which the model comes from have trained on.
    trained_on: TrainedOn = field(default_factory=lambda: TrainedOn(()))
    # For the hash of each form of a held-out question, the name of its set.
    held_out: dict[int, str] = field(default_factory=dict)

    def run(self, readers: dict[str, Reader], ancestors: Sequence[Ancestor]) -> None:
        recipe = self.recipe
        trains = recipe.trains
        for reader in readers.values():
            reader.images = self.images
        self.trained_on = TrainedOn(ancestors)
        # `launch eval` must draw the same rows as the evaluated run did, so it avoids only that run's ancestors.
        avoided = self.trained_on if trains else TrainedOn(ancestors[1:])
        # Split before dropping rows, so that models with different tokenizers are evaluated on the same ones.
        splits = {
            name: split_rows(reader, trains, recipe.train.evaluates, self.findings, avoided)
            for name, reader in readers.items()
        }
        sources: set[str] = set()
        kept = sum(self._add_held_out(name, reader, splits[name], sources) for name, reader in readers.items())
        kept += sum(self._add_set(name, one) for name, one in recipe.eval_sets.items())
        if not (trains or kept):
            raise InputError(self._why_nothing_is_left(recipe.dataset))
        for name, reader in readers.items() if trains else ():
            chunks = _chunks(reader, splits[name].train)
            if not sum(self._add("train", name, reader, self._not_held_out(reader, examples)) for examples in chunks):
                raise InputError(self._why_nothing_is_left(reader.config))
        self.writer.finish(read_corpora(recipe, sources))

    def _add_held_out(self, part: str, reader: Reader, split: Split, sources: set[str]) -> int:
        """Store a dataset's own held-out rows up to eval.limit, and return how many are kept.

        The source of every held-out row, stored or not, is added to `sources`.
        """
        recipe = self.recipe
        template = recipe.eval.prompt_template
        eval_reader = reader
        if template:
            eval_reader = open_reader_for(recipe.parts[part], replace(reader.config, prompt_template=template))
            eval_reader.images = self.images
        chosen: list[Example] = []
        kept = 0
        for number, row in enumerate(split.held_out):
            sources.add(row.source)
            is_new = self._hold_out(reader, reader.read(row), "the held-out rows")
            if is_new and number < (recipe.eval.limit or number + 1):
                chosen.append(eval_reader.read(row))
            if _is_a_whole_chunk(chosen):
                kept += self._add("held_out", part, eval_reader, chosen, is_named=split.is_named)
                chosen = []
        return kept + self._add("held_out", part, eval_reader, chosen, is_named=split.is_named)

    def _add_set(self, name: str, recipe: Recipe) -> int:
        """Store the rows of one of eval.sets, read with the set's own recipe, and return how many are kept."""
        reader = open_reader_for(recipe, recipe.dataset)
        reader.images = self.images
        own = replace(self, recipe=recipe)
        kept = 0
        try:
            rows = itertools.islice(reader.rows(reader.config.path, reader.config.split), recipe.eval.limit)
            for examples in _chunks(reader, rows):
                new = [one for one in examples if self._hold_out(reader, one, f"eval.sets.{name}")]
                kept += own._add(held_out_split(name), "", reader, new, is_named=True)
            if not kept:
                raise InputError(own._why_nothing_is_left(reader.config))
        except InputError as error:
            raise type(error)(f"In eval.sets.{name}: {error}") from error
        return kept

    def _hold_out(self, reader: Reader, example: Example, set_name: str) -> bool:
        """Record an example's prompt as held out in the set `set_name`, to keep it out of training, and return True.

        If an earlier run that the model comes from trained on the prompt, record it as dropped and return False.
        """
        if run := self.trained_on and self.trained_on.by(example, reader):
            self.findings.dropped[f"run {run} trained on this prompt of {set_name} {WAIVER}"].append(example.source)
            return False
        if not self.recipe.dataset.allow_overlap:
            self.held_out.update(dict.fromkeys(questions_of(example, reader), set_name))
        return True

    def _not_held_out(self, reader: Reader, examples: list[Example]) -> list[Example]:
        """Drop the training examples whose prompts are also held out, and return the rest."""
        kept = []
        for example in examples:
            questions = questions_of(example, reader) if self.held_out else ()
            if set_name := next(filter(None, map(self.held_out.get, questions)), None):
                self.findings.dropped[f"the same prompt is among {set_name} {WAIVER}"].append(example.source)
            else:
                kept.append(example)
        return kept

    def _screened(self, reader: Reader, examples: list[Example], *, is_named: bool) -> list[Example]:
        """Return the examples that the reader finds fit to use, and record the others as dropped.

        With `is_named` (a held-out set that the user chose, not a random draw), examples whose answers cannot be judged
        are flagged and kept.
        """
        if not is_named:
            return reader.screen(examples, self.findings)
        examples = Reader.screen(reader, examples, self.findings)
        found = Findings(flagged=self.findings.flagged)
        reader.screen(examples, found)
        for reason, rows in found.dropped.items():
            self.findings.flagged[f"{reason}, so no answer to this held-out row can earn anything"] += rows
        return examples

    def _add(self, split: str, part: str, reader: Reader, examples: list[Example], *, is_named: bool = False) -> int:
        """Filter, tokenise and store these examples under `split`, and return how many are kept.

        `part` is their dataset's name in a mixture, or "". `is_named` marks a held-out set that the user chose, as
        opposed to a random draw. It also keeps overlong prompts, and examples whose answers cannot be judged.
        """
        recipe = self.recipe
        self.rows_read += len(examples)
        self.on_rows(self.rows_read)
        examples = self._screened(reader, examples, is_named=is_named)
        if recipe.is_supervised:
            examples = reader.without_bad_answers(examples, self.findings)
        for example in examples:
            for doubt in example.conversation.doubts:
                self.findings.flagged[doubt].append(example.source)
        if part:
            for example in examples:
                example.source = f"{part}: {example.source}"
                example.columns[DATASET_COLUMN] = part
        for variants in variant_makers(recipe.reward):  # after the split, so no form of a held-out prompt is trained on
            examples = [form for example in examples for form in _forms(example, variants)]
        kept = examples
        if self.tokenizer is not None:
            recipe = recipe.parts[part]
            tools = self.tools.get(repr(recipe.env)) or ToolPrompt(instructions(recipe.rollout.tools))
            tokenizer = self.tokenizer
            if tools.template:
                tokenizer = copy.copy(tokenizer)
                tokenizer.chat_template = tools.template
            encoder = Encoder.of(tokenizer, recipe.model)
            chat = ChatFormat(tokenizer, recipe.model.chat_template_kwargs)
            imitated = Imitated(recipe.algo.needs.every_turn, recipe.algo.needs.rejected)
            tokenizing = Tokenizing(
                recipe, reader, encoder, chat, tools, self.findings, imitated, keeps_long_prompts=is_named
            )
            held_out = split != "train"
            with_gold = needs_gold(recipe)["held_out" if held_out else "train"]
            kept = tokenizing.apply(examples, with_gold, held_out=held_out)
        self.longest = max([self.longest, *(len(example.prompt_ids) for example in examples)])
        for example in kept:
            self.writer.add(split, example, part)
        return len(kept)

    def _why_nothing_is_left(self, config: DatasetConfig) -> str:
        if not self.findings.dropped:
            return "No rows are held out, so there is nothing to evaluate. Set dataset.eval_path or dataset.eval_size."
        reasons = "; ".join(f"{reason} ({rows[0]})" for reason, rows in self.findings.dropped.items())
        fix = f"Set dataset.max_prompt_length={self.longest}." if self.longest > config.max_prompt_length else ""
        return (
            f"No row of {config.path or 'the dataset'} is usable: {reasons}. {fix or 'Check the files and settings.'}"
        )


def _chunks(reader: Reader, rows: Iterable[Row]) -> Iterator[list[Example]]:
    chunk: list[Example] = []
    for row in rows:
        chunk.append(reader.read(row))
        if _is_a_whole_chunk(chunk):
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _is_a_whole_chunk(examples: list[Example]) -> bool:
    """Whether enough examples have been read to tokenise and store them."""
    if len(examples) < CHUNK_WITH_IMAGES:
        return False
    return len(examples) >= CHUNK or bool(marks_in_messages(examples[-1].prompt))


def _forms(example: Example, variants: Callable[[str], list[Variant]]) -> Iterator[Example]:
    """Yield a copy of the example for each variant of its prompt that a reward asks for.

    `variants` maps the prompt's text to pairs of (a prefix for the prompt, further columns).
    """
    for prefix, columns in variants(as_plain_text(example.prompt)):
        yield replace(example, prefix=prefix + example.prefix, columns=example.columns | columns)
