"""Compare the rewards that a run logged with those of another reward function on the same completions."""

import itertools
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.results.logged_completions import Row, prompt_of
from launcher.terminal import table

STRETCHES = 4  # of the run, for each of which the means are shown
SHOWN_CHARACTERS = 400


class Rescored(NamedTuple):
    """A logged completion that has both its run's reward and the new one."""

    row: Row
    logged: float
    new: float


def describe(pairs: Sequence[Rescored], count: int) -> str:
    """The two rewards' means along the run, how well they agree, and the `count` completions where they do least."""
    if not pairs:
        return "No completion has both rewards."
    return "\n\n".join([table([["STEPS", "ROWS", "LOGGED", "NEW"], *_means(pairs)]), *_findings(pairs, count)])


def _means(pairs: Sequence[Rescored]) -> Iterator[list[str]]:
    steps = sorted({pair.row["step"] for pair in pairs})
    stretch_of = {step: at * STRETCHES // len(steps) for at, step in enumerate(steps)}
    for _, members in itertools.groupby(pairs, lambda pair: stretch_of[pair.row["step"]]):
        rows, logged, new = zip(*members, strict=True)
        span = " to ".join(dict.fromkeys(str(row["step"]) for row in (rows[0], rows[-1])))
        yield [span, f"{len(rows):,}", f"{statistics.fmean(logged):.4g}", f"{statistics.fmean(new):.4g}"]


def _findings(pairs: Sequence[Rescored], count: int) -> Iterator[str]:
    if all(abs(pair.logged - pair.new) < 1e-9 for pair in pairs):
        yield "The two rewards agree on every completion."
        return
    yield _agreement_within_groups(pairs)
    logged = _standardised([pair.logged for pair in pairs])
    new = _standardised([pair.new for pair in pairs])
    gaps = [(abs(a - b), abs(pair.logged - pair.new)) for pair, a, b in zip(pairs, logged, new, strict=True)]
    ranked = sorted(zip(gaps, range(len(pairs)), strict=True), reverse=True)
    distinct: dict[str, Rescored] = {}
    for (_, difference), at in ranked:
        if difference and len(distinct) < count:
            distinct.setdefault(pairs[at].row["completion"], pairs[at])
    yield "== Where they disagree most, each measured against its own spread"
    yield from map(_shown, distinct.values())


def _agreement_within_groups(pairs: Sequence[Rescored]) -> str:
    """How often the rewards prefer different completions of one prompt, which is all that GRPO learns from."""
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.row["step"], pair.row["source"], pair.row.get("group")].append(pair)
    orders = [
        (_sign(a.logged - b.logged), _sign(a.new - b.new))
        for group in groups.values()
        for a, b in itertools.combinations(group, 2)
    ]
    if not (told_apart := [(old, new) for old, new in orders if old or new]):
        return "Neither reward tells any two completions of one prompt apart."
    same = statistics.fmean(old == new for old, new in told_apart)
    opposite = statistics.fmean(old == -new for old, new in told_apart)
    return (
        f"Of {len(told_apart):,} pairs of completions of one prompt that either reward tells apart, both prefer the "
        f"same in {same:.0%}, and opposite ones in {opposite:.0%}. In the rest, one of them sees a tie."
    )


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)


def _standardised(values: list[float]) -> list[float]:
    mean = statistics.fmean(values)
    spread = statistics.pstdev(values, mean) or 1.0
    return [(value - mean) / spread for value in values]


def _shown(pair: Rescored) -> str:
    row = pair.row
    facts = f"step {row['step']}, {row['source']}: logged {pair.logged:.3g}, new {pair.new:.3g}"
    return "\n".join([facts, _quoted(prompt_of(row), "> "), _quoted(row["completion"], "| ")])


def _quoted(text: str, mark: str) -> str:
    half = SHOWN_CHARACTERS // 2
    cut = text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
    return textwrap.indent(cut, mark, lambda _: True) or mark
