"""What runs in the maths reward's workers. Any of it may never return, so call it nowhere else."""

import logging
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from rewards.maths.latex import warm_up

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off


def equals(gold: str, answer: str) -> bool | None:
    """None if the gold cannot be parsed."""
    expected = _parse(gold)
    if all(isinstance(reading, str) for reading in expected):
        return None
    return bool(verify(expected, _parse(answer), timeout_seconds=None))


def _parse(latex: str) -> list[Any]:
    r"""Always in a box: bare, \dfrac{9}{7} parses to nothing, and an equation to its last number.

    Only the LaTeX parser is allowed. math-verify's other one hands text to Python's eval.
    """
    readings: list[Any] = parse(
        f"\\boxed{{{latex}}}",
        [LatexExtractionConfig(boxed_match_priority=0)],
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return readings


warm_up()
