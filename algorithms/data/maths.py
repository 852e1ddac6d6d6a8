"""Maths problems with one right answer: MATH, GSM8K and their many copies, and generated arithmetic."""

import itertools
import random
import re

from algorithms.data.examples import Example
from algorithms.data.sources import Row
from algorithms.data.task import Findings, Task
from rewards.maths.extraction import last_box
from rewards.maths.reward import shared_grader
from rewards.support.errors import InputError

PROBLEM_COLUMNS = ("problem", "question", "input", "prompt")
SOLUTION_COLUMNS = ("solution", "output", "response")
ANSWER_COLUMNS = ("gold_answer", "gold", "final_answer", "answer")
_GSM8K_RESULT = re.compile(r"#### *([^\s#]+)\Z")  # and not a Markdown heading


class Maths(Task):
    gold_separator = " "

    def example(self, row: Row) -> Example:
        problem = row.text(*PROBLEM_COLUMNS)
        if not {name.strip().lower() for name in row.columns} & {*ANSWER_COLUMNS, *SOLUTION_COLUMNS}:
            row.text(*ANSWER_COLUMNS, *SOLUTION_COLUMNS)  # refuses, and lists the columns
        given, worked = (row.find(*names, kind=str | int | float) for names in (ANSWER_COLUMNS, SOLUTION_COLUMNS))
        stated, solution = ("" if value is None else str(value).strip() for value in (given, worked))
        answer = _marked_answer(stated) or stated or _marked_answer(solution)
        if not solution and _marked_answer(stated):  # GSM8K's answer is the worked solution
            solution = stated
        columns = row.columns | {"problem": problem, "solution": solution, "gold_answer": answer}
        gold = _GSM8K_RESULT.sub("", solution).strip()
        if last_box(gold) != answer:
            gold = f"{gold}\nThe answer is $\\boxed{{{answer}}}$.".strip()
        return Example(row.source, self.prompt(row.source, columns), columns, gold=gold)

    def screen(self, examples: list[Example], findings: Findings) -> list[Example]:
        try:
            usable = shared_grader(**vars(self.reward.math)).usable([e.columns["gold_answer"] for e in examples])
        except RuntimeError as error:
            raise InputError(f"Gold answers cannot be checked: {error}. Reinstall math-verify.") from error
        kept = []
        for example in examples:
            if not example.columns["problem"].strip():
                findings.dropped["the problem is empty"].append(example.source)
            elif not (answer := example.columns["gold_answer"]):
                findings.dropped["no answer is given or boxed"].append(example.source)
            elif answer not in usable:
                findings.dropped["the gold answer cannot be parsed"].append(f"{example.source}: {answer:.40}")
            else:
                kept.append(example)
        return kept


def _marked_answer(text: str) -> str | None:
    if result := _GSM8K_RESULT.search(text):
        return result[1].replace(",", "")
    return last_box(text)


class Arithmetic(Maths):
    """Sums and differences of numbers below 30, for a quick trial."""

    def read(self, path: str | None, split: str) -> list[Example]:
        if path is not None:
            return super().read(path, split)
        pairs = list(itertools.combinations(range(1, 30), 2))
        problems = [(f"{b} + {a}", b + a) for a, b in pairs] + [(f"{b} - {a}", b - a) for a, b in pairs]
        random.Random(0).shuffle(problems)
        return [
            self.example(Row(f"arithmetic row {number}", {"problem": term, "answer": value}))
            for number, (term, value) in enumerate(problems[: self.config.limit], 1)
        ]
