"""Format a ranking as text for a terminal, as CSV for a spreadsheet, or as records for a program."""

import csv
import io
import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from launcher.results.cost import cost_of
from launcher.results.differences import as_text
from launcher.results.ranking import MAX_SETTINGS, RankedRow, Ranking
from launcher.terminal import paragraph, printable, table

MAX_CELL = 48  # characters of a setting's value in the table
MAX_EXPLAINED = 10  # with more runs than this, the findings are not printed in full


def as_rows(ranking: Ranking) -> list[list[str]]:
    """Return the ranking as rows of text cells, with the header first."""
    objective = ranking.objective
    keys = ranking.keys[:MAX_SETTINGS]
    parts = objective.metrics if len(objective.metrics) > 1 else []
    against = ["DIFFERENCE", "VERDICT"] if ranking.baseline else []
    rows = [["#", "RUN", "ID", "STATE", "STEP", objective.text, *against, *parts, *keys, "DIAGNOSIS"]]
    for place, row in enumerate(ranking.rows, 1):
        first = row.members[0]
        seeds = len(row.members)
        statuses = [member.status for member in row.members if member.status]
        rows.append(
            [
                "-" if row.score is None else str(place),
                f"{row.point or first.name} ({seeds} seeds)" if seeds > 1 else first.name,
                statuses[0].run.id if statuses else "",
                ", ".join(dict.fromkeys(status.state for status in statuses)),
                str(first.history.step),
                _number(row.score) + ("" if row.reach is None else f" ± {row.reach:.2g}"),
                *(_against(row, ranking) if against else ()),
                *(_number(row.level(name)) for name in parts),
                *(_shortened(as_text(row.settings[key])) if key in row.settings else "" for key in keys),
                _labels(row),
            ]
        )
    return rows


def _against(row: RankedRow, ranking: Ranking) -> list[str]:
    """Return a ranking row's DIFFERENCE and VERDICT cells, which compare it with the baseline."""
    if row.difference:
        return [str(row.difference), row.difference.verdict]
    return ["", "baseline" if row is ranking.baseline else ""]


def as_words(ranking: Ranking) -> str:
    """Return the ranking as terminal text: the table, its caption and, for a few runs, each run's findings."""
    members = [member for row in ranking.rows for member in row.members]
    blocks = [table(as_rows(ranking)), paragraph(ranking.caption)]
    if len(members) <= MAX_EXPLAINED:
        blocks += [member.explanation for member in members if member.findings]
    elif any(finding.advice for member in members for finding in member.findings):
        blocks.append("For the evidence and what to try, compare fewer runs, or use launch report.")
    return "\n\n".join(blocks)


def as_records(ranking: Ranking) -> list[dict[str, Any]]:
    """Return one dict for each run, in rank order, with its score, cost, settings, metrics and diagnosis."""
    records = []
    for place, row in enumerate(ranking.rows, 1):
        for member in row.members:
            history = member.history
            status = member.status
            cost = cost_of(member)
            records.append(
                {
                    "name": member.name,
                    "step": history.step,
                    "rank": None if row.score is None else place,
                    "id": status and status.run.id,
                    "state": status and status.state,
                    "file": str(member.file),
                    "objective": ranking.objective.text,
                    "score": ranking.scores[member],
                    "seeds": len(row.members),
                    "mean": row.score,
                    "ci_low": None if row.score is None or row.reach is None else row.score - row.reach,
                    "ci_high": None if row.score is None or row.reach is None else row.score + row.reach,
                    "hours": cost.seconds / 3600 if cost.phases and math.isfinite(cost.seconds) else None,
                    "gpu_hours": cost.gpu_hours,
                    "settings": ranking.settings.get(member, {}),
                    "metrics": {name: series.last for name in sorted(history.names) if (series := history.get(name))},
                    "diagnosis": [asdict(finding) for finding in member.findings],
                    "rollbacks": len(member.rollbacks),
                    "point": row.point,
                }
                | ({"difference": row.difference and asdict(row.difference)} if ranking.baseline else {})
            )
    return records


def as_csv(ranking: Ranking) -> str:
    """Return the ranking as CSV, with a line for each run and a column for each differing setting and each metric."""
    rows = []
    for record in as_records(ranking):
        settings = record.pop("settings")
        metrics = record.pop("metrics")
        if point := record.pop("point"):
            metrics |= {"point": point}
        record["diagnosis"] = "; ".join(finding["label"] for finding in record["diagnosis"])
        metrics |= {f"difference/{name}": value for name, value in (record.pop("difference", None) or {}).items()}
        rows.append(record | {key: value for key, value in (settings | metrics).items() if key not in record})
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    lines = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_cell, line) for line in lines)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Return a value as a CSV cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if value is None or type(value) in (int, float):
        return value
    text = printable(as_text(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _shortened(text: str) -> str:
    """Fit text on one line of `MAX_CELL` characters by cutting out its middle.

    Most of what is kept is the end, since paths differ at their ends. Templates may differ anywhere.
    """
    line = " ".join(text.split())
    return line if len(line) <= MAX_CELL else f"{line[:12]}...{line[15 - MAX_CELL :]}"


def _labels(row: RankedRow) -> str:
    """Return the DIAGNOSIS cell of a ranking row: the labels of its runs' health findings.

    A label has a count where only some of the row's seeds have that finding.
    """
    labels = [finding.label for member in row.members for finding in member.findings]
    seeds = len(row.members)
    # Percentages differ by seed, so drop them from the labels before counting.
    counts = Counter(label.rpartition("% ")[2] if seeds > 1 else label for label in labels)
    return "; ".join(label if count == seeds else f"{label} ({count} of {seeds})" for label, count in counts.items())
