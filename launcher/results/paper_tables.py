"""Format a ranking as a LaTeX or Markdown table for a paper, with the mean and standard deviation over seeds."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from launcher.results.headings import heading_of
from launcher.results.ranking import RankedRow, Ranking
from launcher.terminal import printable

_IN_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # after a LaTeX line break, [ and * would be read as the break's options
    "*": "{*}",
    "-": "-{}",  # two hyphens would become a dash
}


class Notation(NamedTuple):
    """How a markup language, LaTeX or Markdown, writes the text and numbers of a table."""

    text: Callable[[str], str]  # escapes plain text
    numbers: str  # a format string that wraps numbers and their signs
    plus_minus: str
    mark: str  # follows a difference that rests on too little data


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


LATEX = Notation(lambda text: _one_line(text).translate(str.maketrans(_IN_LATEX)), "${}$", r"\pm", r"$^\dagger$")
MARKDOWN = Notation(lambda text: re.sub(r"([\\`*_\[\]<>|&~$!#:@])", r"\\\1", _one_line(text)), "{}", "±", " †")


def as_latex(ranking: Ranking, metrics: Sequence[str]) -> str:
    """Return the ranking as a LaTeX tabular for \\input. A comment in it suggests a caption for the paper."""
    header, *rows = (" & ".join(cells) + r" \\" for cells in _cells(ranking, metrics, LATEX))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        f"% {_one_line(_caption(ranking, metrics)).replace('±', '+-').replace('†', 'A dagger')}",
    ]
    number_columns = 1 + len(metrics)
    if ranking.baseline:
        number_columns += 1
    lines += [rf"\begin{{tabular}}{{l{'r' * number_columns}}}", r"\toprule", header]
    return "\n".join([*lines, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def as_markdown(ranking: Ranking, metrics: Sequence[str]) -> str:
    """Return the ranking as a Markdown table, followed by its caption."""
    header, *rows = _cells(ranking, metrics, MARKDOWN)
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows)]
    return "\n".join([*lines, "", MARKDOWN.text(_caption(ranking, metrics)), ""])


def _cells(ranking: Ranking, metrics: Sequence[str], notation: Notation) -> list[list[str]]:
    """Return the table's cells by row: the header, the baseline if any, then the other rows in rank order."""
    against = ["Difference"] if ranking.baseline else []
    table = [[notation.text(name) for name in ("Run", "Seeds", *map(heading_of, metrics), *against)]]
    places = {name: _decimals([row.level(name) or 0 for row in ranking.rows]) for name in metrics}
    score_places = _decimals([row.score for row in ranking.rows if row.score is not None])
    for row in sorted(ranking.rows, key=lambda row: row is not ranking.baseline):
        cells = [_spread(row.levels(name), places[name], notation) for name in metrics]
        cells += [_difference(row, score_places, notation) for _ in against]
        rolled_back = sum(bool(member.rollbacks) for member in row.members)
        label = ranking.label(row) + (f" ({rolled_back} rolled back)" if rolled_back else "")
        table.append([notation.text(label), str(len(row.members)), *cells])
    return table


def _decimals(values: Sequence[float]) -> int:
    """Return the number of decimal places, from 0 to 8, that gives the largest value three significant digits."""
    largest = max(map(abs, values), default=0)
    return min(max(2 - math.floor(math.log10(largest)), 0), 8) if largest else 3


def _spread(values: Sequence[float], places: int, notation: Notation) -> str:
    """Format values as their mean ± standard deviation, or as the mean alone if there is only one value."""
    if not values:
        return ""
    spread = f" {notation.plus_minus} {statistics.stdev(values):.{places}f}" if len(values) > 1 else ""
    return notation.numbers.format(f"{statistics.fmean(values):.{places}f}{spread}")


def _difference(row: RankedRow, places: int, notation: Notation) -> str:
    """Format a ranking row's difference from the baseline with its 95% interval, to `places` decimal places.

    A mark is appended if there were too few seeds or shared prompts for a verdict.
    """
    if not (found := row.difference):
        return ""
    mean = notation.numbers.format(f"{found.mean:+.{places}f}")
    interval = "" if found.ci_low is None else f"[{found.ci_low:+.{places}f}, {found.ci_high:+.{places}f}]"
    text = f"{mean} {notation.numbers.format(interval)}" if interval else mean
    return text if found.is_telling else text + notation.mark


def _caption(ranking: Ranking, metrics: Sequence[str]) -> str:
    parts = ["Mean ± standard deviation over seeds, at the last evaluation or over the last tenth of training."]
    if ranking.baseline:
        parts.append(
            f"Differences are in {ranking.objective.text}, from {ranking.label(ranking.baseline)}, with 95% intervals "
            "over prompts and seeds."
        )
    if any(row.difference and not row.difference.is_telling for row in ranking.rows):
        parts.append("† marks too few seeds or prompts to tell.")
    if any(member.rollbacks for member in ranking.scores):
        parts.append("A run that rolled back went on from before a collapse of its reward, at half the learning rate.")
    return " ".join(parts + ranking.counts(metrics) + ranking.doubts)
