"""Assemble the report's HTML page. Data enters the page only as JSON, which page.js only ever shows as text."""

import base64
import hashlib
import importlib.resources
import json
import math
import string
from dataclasses import asdict
from typing import Any

from launcher.results.cost import cost_of
from launcher.results.ranking import Ranking
from launcher.results.report.completions import sample_groups
from launcher.results.report.curves import curves_of, leading_metrics, points_per_curve
from launcher.results.report.images import store_of
from launcher.results.tables import as_rows
from launcher.runs.run import now

COMPLETION_BYTES = 3_000_000  # the budget for the sampled completions of all runs together


def render(ranking: Ranking) -> str:
    """Return the report of a ranking as one HTML page, with its style, scripts and data inlined."""
    assets = importlib.resources.files(__package__)
    library = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    scripts = [file.read_text(encoding="utf-8") for file in (library, assets / "charts.js", assets / "page.js")]
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return string.Template((assets / "page.html").read_text(encoding="utf-8")).substitute(
        allowed_scripts=" ".join(f"'sha256-{value}'" for value in hashes),
        style=(assets / "page.css").read_text(encoding="utf-8"),
        data=_as_json(_content(ranking)),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def _as_json(value: Any) -> str:
    """Encode a value as JSON with every `<` escaped, so that no text can close the HTML element that holds it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _content(ranking: Ranking) -> dict[str, Any]:
    """Return the data that the page shows: the ranking table, and each run's curves, findings and completions."""
    members = [(place, member) for place, row in enumerate(ranking.rows) for member in row.members]
    histories = [member.history for _, member in members]
    leading = leading_metrics(histories, ranking.objective.metrics)
    points = points_per_curve(histories, leading)
    # The best runs come first. Each gets an equal share of the remaining bytes, but at least a twentieth of them.
    runs = []
    room = COMPLETION_BYTES
    for number, (place, member) in enumerate(members):
        share = room // min(len(members) - number, 20)
        groups: list[dict[str, Any]] = []
        complete = True
        if member.status:
            groups, complete = sample_groups(member.file.parent, share, _as_json, store_of(member.status.run))
        room -= len(_as_json(groups))
        cost = cost_of(member)
        runs.append(
            {
                "name": member.name,
                "id": member.status and member.status.run.id,
                "row": place,
                "step": member.history.step,
                "score": ranking.scores[member],
                "stopped": bool(member.status and member.status.state != "completed"),
                "settings": ranking.settings.get(member, {}),
                "findings": [asdict(finding) for finding in member.findings],
                "phases": {name: seconds for name, seconds in cost.phases.items() if math.isfinite(seconds)},
                "gpuHours": cost.gpu_hours,
                "groups": groups,
                "hasAllGroups": complete,
                **curves_of(member.history_to_draw(ranking.scores), points),
            }
        )
    return {
        "created": now(),
        "objective": ranking.objective.text,
        "caption": ranking.caption,
        "table": as_rows(ranking),
        "keys": ranking.keys,
        "leading": leading,
        "runs": runs,
    }
