"""Detect examples that ask the same question, even if another template or kind of dataset words them differently."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algorithms.data.examples import Example, as_plain_text
from algorithms.data.question_parts import CHOICE_COLUMNS, CONTEXT_COLUMNS
from algorithms.data.reader import PLAIN_TEMPLATE, Reader
from algorithms.data.row_images import PLACE
from algorithms.data.stored import Splits, Stored
from algorithms.images.marks import MARK, marks_in_messages
from rewards.columns import first_of
from rewards.config import DATASET_COLUMN
from rewards.rubric import messages_of


@dataclass(frozen=True)
class Ancestor:
    """An earlier run that the model's weights come from, with what is needed to tell which prompts it trained on."""

    id: str
    examples: Path  # the run's file of prepared examples
    wordings: tuple[tuple[str, str], ...]  # the system prompt and the prompt template of each of its datasets


def questions_of(example: Example, reader: Reader) -> list[int]:
    """Hash the texts that identify an example's question, to find it in both training and held-out rows.

    The barest text, such as the question without its prompt template, comes first. Case and spacing are ignored.
    """
    return list(map(hash, _forms(example, reader)))


class TrainedOn:
    """An index of the prompts that earlier runs have trained on, to keep those out of the held-out rows."""

    def __init__(self, runs: Sequence[Ancestor]) -> None:
        self.questions: dict[int, str] = {}  # for each question's hash, the id of a run that trained on it
        # For each source (file and line): the id, the training set and the index of each run's example from it.
        self.places: dict[str, list[tuple[str, Stored, int]]] = defaultdict(list)
        for run in runs:
            trained = Splits.read(run.examples).train
            for at, example in enumerate(trained):
                self.questions.update(dict.fromkeys(map(hash, _possible_forms(example, run.wordings)), run.id))
                source = example.source.removeprefix(f"{example.columns.get(DATASET_COLUMN)}: ")
                self.places[source].append((run.id, trained, at))

    def __bool__(self) -> bool:
        return bool(self.places)

    def by(self, example: Example, reader: Reader) -> str | None:
        """The id of a run that trained on this example's prompt, or None if none did."""
        forms = _forms(example, reader)
        for form in forms:
            if run := self.questions.get(hash(form)):
                return run
        # A tool's or a reward's instructions may have been added to the prompt that this line gave.
        for run, trained, at in self.places.get(example.source, ()) if forms else ():
            if f" {forms[0]} " in f" {_plain(as_plain_text(trained[at].prompt))} ":
                return run
        return None


def _forms(example: Example, reader: Reader) -> list[str]:
    """The normalised texts that identify an example's question when training and held-out rows are compared.

    The barest comes first, such as a maths problem without the prompt template's wording around it.
    """
    said = _said(example, "user")
    system = _said(example, "system")
    if not (reader.needs_prompt or (reader.keeps_rows and said)):  # an environment makes its task from the columns
        return [f"{said} {_columns(example)}"]
    own_system = "" if system == _plain(reader.config.system_prompt or "") else system
    others = reader.inserted - {"prompt", "problem", "question", *CONTEXT_COLUMNS, *CHOICE_COLUMNS}
    forms = [f"{own_system} {said}"]
    if problem := _maths_problem(example):
        forms.insert(0, _joined([problem, *(first_of(example.columns, (name,)) for name in sorted(others))]))
    elif reader.inserted == {"prompt"} and isinstance(bare := example.conversation.prompt, str):
        forms.insert(0, f"{own_system} {bare}")
    elif reader.inserted and "prompt" not in reader.inserted and example.conversation.prompt is None:
        forms.append(_columns(example))  # the prompt is made from the columns alone
    return list(filter(None, (_with_images(form, example) for form in forms)))


def _possible_forms(stored: Example, wordings: Iterable[tuple[str, str]]) -> set[str]:
    """Every normalised text by which an earlier run's example could be recognised, whichever reader reads it now.

    `wordings` are the (system prompt, prompt template) pairs that may have been wrapped around its question.
    """
    said = _said(stored, "user")
    columns = _columns(stored)
    forms = {said, _maths_problem(stored)}
    for system, template in wordings:  # a model without a system role has read both as one text
        unescaped = template.replace("{{", "{").replace("}}", "}")
        before, is_inserted, after = map(_plain, unescaped.partition(PLAIN_TEMPLATE))
        text = said.removeprefix(_plain(system)).lstrip()
        forms |= {text, text.removeprefix(before).removesuffix(after) if is_inserted else text}
    forms |= {f"{_said(stored, 'system')} {form}" for form in forms}
    return {*(_with_images(form, stored) for form in forms), _plain(columns), f"{said} {columns}"}


def _with_images(question: str, example: Example) -> str:
    """A question's normalised text, followed by the example's images. With another image it is another question."""
    marks = marks_in_messages(example.prompt)
    return _plain(" ".join([MARK.sub("", question).replace(PLACE, ""), *map(str, marks)]) if marks else question)


def _maths_problem(example: Example) -> str:
    """A maths example's problem, with its passage and choices. Empty for any other example."""
    columns = example.columns
    if not ("gold_answer" in columns and isinstance(columns.get("problem"), str)):
        return ""
    return _joined([first_of(columns, CONTEXT_COLUMNS), columns["problem"], first_of(columns, CHOICE_COLUMNS)])


def _said(example: Example, role: str) -> str:
    """The normalised text of the prompt's messages that have this role."""
    return _plain(" ".join(turn["content"] or "" for turn in messages_of(example.prompt) if turn["role"] == role))


def _columns(example: Example) -> str:
    return str({name: value for name, value in example.columns.items() if name != DATASET_COLUMN})


def _joined(parts: Iterable[Any]) -> str:
    return " ".join(map(str, filter(None, parts)))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
