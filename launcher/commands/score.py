"""`launch score`: apply the configured reward to the completions in a dataset, without generating or training."""

import contextlib
import functools
import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from algorithms.config.auxiliary_models import reward_models
from algorithms.config.dataset import DatasetConfig
from algorithms.data.chat_format import ChatFormat, Rejected, opening_of
from algorithms.data.conversation import Cells
from algorithms.data.corpora import read_corpora
from algorithms.data.examples import Example, as_plain_text
from algorithms.data.opening import open_reader
from algorithms.data.sources import Row
from launcher.config.composition import Composer
from launcher.config.points import expand
from launcher.config.schema import RunConfig, with_values
from launcher.planning.memo import Memo
from launcher.terminal import say, table, warn
from rewards.advice import swallowed_arguments
from rewards.columns import first_of, normal
from rewards.completion_form import form_for
from rewards.config import DATASET_COLUMN
from rewards.errors import InputError
from rewards.means import summarize
from rewards.rubric import EMPTY, Answer, Rubric, Score, is_built_in, messages_of, needs_of, signals_of
from rewards.secrets import redacted
from rewards.unscored import values_of, with_unscored_counted

BATCH = 256


def main(args: Namespace) -> int:
    [point] = expand(Composer(args.config_dir), args.words, multirun=False)
    config = point.config
    with contextlib.redirect_stdout(sys.stderr):  # a user's reward may print
        if any(part.env for part in config.parts.values()):
            raise InputError(
                "launch score plays no episodes. Add env=none to score the texts alone, or use launch eval."
            )
        if not config.reward.all_components():
            raise InputError(EMPTY)
        for name, component in config.reward.all_components().items():
            if signals := signals_of(component):
                raise InputError(
                    f"The reward {name} reads the policy's {signals[0]}, which a file lacks. Use launch eval."
                )
        examples = [example for name, part in config.dataset.parts().items() for example in _read(name, part, config)]
        rubric = Rubric(config.reward, _load_reward_models(config, examples))
        tokenizer = functools.partial(Memo(), "tokenizer", lambda: _load_tokenizer(config))
        answers = [_answer(example, config, tokenizer) for example in examples]
        if _is_for_a_base_model(config, tokenizer):
            answers = [replace(answer, prompt=as_plain_text(answer.prompt)) for answer in answers]
        if rubric.form == "auto":
            rubric.form = form_for(rubric, answers) or "auto"
        scores = [s for start in range(0, len(answers), BATCH) for s in rubric.score(answers[start : start + BATCH])]
        broken = [row for row, score in enumerate(scores) if score.error]
        # An exception fails every row of its prompt, so failed rows are scored alone to find the one that raises.
        alone = ((row, error) for row in broken[:BATCH] if (error := rubric.score([answers[row]])[0].error))
        culprit = next(alone, None) or (broken and (broken[0], scores[broken[0]].error))
    if args.json:
        for score in scores:
            print(redacted(json.dumps(_as_json(score), default=str)))
    else:
        means = [[name, f"{value:.4f}"] for name, value in sorted(_means(scores).items()) if "std" not in name]
        say(table([[f"{len(scores):,} rows", "mean"], *means]))
    for warning in swallowed_arguments(config.reward):
        warn(f"warning: {warning}")
    if culprit:
        row, error = culprit
        warn(f"error: {len(broken)} rows could not be scored. The first cause is {examples[row].source}: {error}")
    return int(bool(broken))


def _means(scores: list[Score]) -> dict[str, float]:
    """Return each metric's mean. As in an evaluation, a row that could not be judged stays in the denominator."""
    rows = with_unscored_counted([values_of(score.reward, score.parts, score.metrics) for score in scores])
    counted = summarize([Score(metrics=row) for row in rows])
    return {
        name: value if name.startswith("frac_") else counted.get(name, value)
        for name, value in summarize(scores).items()
    }


def _is_for_a_base_model(config: RunConfig, tokenizer: Callable[[], Any]) -> bool:
    """Whether training would pass a user's reward strings instead of messages, as the model has no chat template."""
    if config.reward.completions != "auto" or all(map(is_built_in, config.reward.all_components().values())):
        return False
    try:
        return not tokenizer().chat_template
    except InputError as error:
        warn(f"warning: Completions are handed over as messages, as for a chat model. {error}")
        return False


def _read(name: str, dataset: DatasetConfig, config: RunConfig) -> Iterator[Example]:
    """Yield the examples of one dataset. A named part of a mixture gets its name as a column."""
    task = open_reader(dataset, config.reward)
    for example in map(task.read, task.rows(dataset.path, dataset.split)):
        if name:
            example.columns |= {DATASET_COLUMN: name}
        yield example


def _answer(example: Example, config: RunConfig, tokenizer: Callable[[], Any]) -> Answer:
    """Build the rewards' input from an example's completion column, or else from its gold answer.

    `tokenizer` loads the tokenizer, and is called only if it is needed.
    """
    columns = dict(example.columns)
    name = next((name for name in columns if normal(name) == "completion"), None)
    if name is None and not example.conversation.gold:
        raise InputError(
            f"{example.source} has no completion column to score. Name it with +dataset.columns.completion=NAME."
        )
    value = columns.pop(name) if name else example.conversation.gold
    turns = Cells(Row(example.source, {"completion": value}), ()).answer("completion", to=example.conversation.prompt)
    if isinstance(value, list | dict) and not turns:
        raise InputError(f"{example.source}: a completion must be text, or messages with role and content.")
    if turns:
        text = turns[-1]["content"] or ""
    elif value is None:
        text = ""
    else:
        text = str(value)
    # Only a completion that closes a think block which it did not open is worth loading a tokenizer for.
    opening = _opening(example, config, tokenizer) if "</think>" in text and "<think>" not in text else ""
    return Answer(
        example.prompt,
        text,
        _TokensOnDemand(text, tokenizer),
        columns | {name: example.user_columns[name] for name in example.image_columns},
        opening=opening,
        is_cut_off=_is_cut_off(columns),
    )


def _is_cut_off(columns: dict[str, Any]) -> bool:
    """Whether a row is marked as truncated, by completions.jsonl's `truncated` or OpenAI's `finish_reason`."""
    truncated = str(first_of(columns, ("truncated",))).lower()
    reason = str(first_of(columns, ("finish_reason",))).lower()
    return truncated == "true" or reason == "length"


def _opening(example: Example, config: RunConfig, tokenizer: Callable[[], Any]) -> str:
    """Return the start of the `<think>` block if the example's rendered prompt would hold it, or else ""."""
    last = messages_of(example.prompt)[-1]
    content = last["content"] or ""
    prefill = content if last["role"] == "assistant" else ""
    if opening := opening_of(content, prefill):
        return opening
    with contextlib.suppress(InputError, Rejected):  # a file can be scored without the model
        chat = ChatFormat(tokenizer(), config.model.chat_template_kwargs)
        return opening_of(chat.prompt(messages_of(example.prompt), example.conversation))
    return ""


class _TokensOnDemand(Sequence[int]):
    """The token ids of a text, computed on first use.

    Few rewards read `completion_ids`, and the rest should need neither a tokenizer nor the Hub.
    """

    def __init__(self, text: str, tokenizer: Callable[[], Any]) -> None:
        self.ids = functools.cache(lambda: tokenizer().encode(text, add_special_tokens=False))

    def __len__(self) -> int:
        return len(self.ids())

    def __getitem__(self, index: Any) -> Any:
        return self.ids()[index]


def _load_tokenizer(config: RunConfig) -> Any:
    from algorithms.models.loading import load_tokenizer
    from launcher.planning.inputs import hub

    model = config.model
    name, revision = (model.tokenizer, "main") if model.tokenizer else (model.path, model.revision)
    source = hub.locate("model.tokenizer", name, revision, "tokenizer_config.json")
    return load_tokenizer(str(source.folder), model)


def _load_reward_models(config: RunConfig, examples: list[Example]) -> dict[str, Any]:
    """Fetch and load the models that the reward's components need, on a GPU if there is one."""
    auxiliary = reward_models(config, config.reward)
    if not any(map(needs_of, config.reward.all_components().values())):
        return {}
    import torch

    from algorithms.models.parent_weights import inherit
    from algorithms.reward_models.loading import load_reward_models
    from algorithms.system.device import has_bfloat16
    from launcher.planning.inputs import hub
    from launcher.planning.inputs.auxiliary_models import inspect_auxiliary
    from launcher.planning.inputs.sources import Finder

    sources = {name: Finder(Memo()).locate(one.key, one.path, one.revision, config) for name, one in auxiliary.items()}
    for name, source in sources.items():
        inspect_auxiliary(name, config, source)
        hub.fetch_weights(source)
        if source.inherited:
            inherit(source.inherited, config.model.trust_auxiliary_code)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return load_reward_models(
        with_values(config, {"model.dtype": config.model.precision(has_bfloat16(device))}),
        {name: source.files() for name, source in sources.items()},
        read_corpora(config),
        examples,
        device,
        lambda: None,
    )


def _as_json(score: Score) -> dict[str, Any]:
    """Return one row's score as a JSON record, without the metrics that are None or not finite."""
    known = {name: value for name, value in (score.parts | score.public_metrics).items() if value is not None}
    metrics = {name: value for name, value in known.items() if not isinstance(value, float) or math.isfinite(value)}
    return {"reward": score.reward, "metrics": metrics} | ({"error": score.error} if score.error else {})
