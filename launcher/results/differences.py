"""Find the settings in which runs differ."""

import json
from collections.abc import Sequence
from typing import Any

from launcher.config.schema import GROUPS, flatten, to_plain
from launcher.config.settings import is_operational
from launcher.results.loading import RunResult

DEFAULT = "(default)"  # shown for a config group in which a run chose no option
BRANCH = "branched_at"  # shown like a setting: the step at which a run branched from another, or 0


def differing_settings(results: Sequence[RunResult]) -> dict[RunResult, dict[str, Any]]:
    """Return each rl-launch run's values of the settings that differ between the runs, swept keys first.

    Keys that only follow from a group choice such as algo=ppo are left out, as are operational keys that were not
    swept.
    """
    settings = {}
    typed: set[str] = set()
    swept: set[str] = set()
    commits: set[str | None] = set()
    for result in results:
        if result.status and result.config:
            record = result.status.run.record
            given = {key.lstrip("+~"): value for key, _, value in (line.partition("=") for line in record.overrides)}
            chosen = {group: given.get(group, DEFAULT) for group in GROUPS}
            settings[result] = chosen | flatten(to_plain(result.config))
            settings[result][BRANCH] = record.branch.step
            commits.add(record.model.commit)
            typed |= {BRANCH, *given}
            swept |= record.swept.keys()

    def column(key: str) -> list[str]:
        return [as_text(values.get(key)) for values in settings.values()]

    keys = dict.fromkeys(key for values in settings.values() for key in values)
    if len(commits) == 1:  # a branch names by its commit what its parent called main
        keys.pop("model.revision", None)
    differing = [key for key in keys if (key in swept or not is_operational(key)) and len(set(column(key))) > 1]
    options = [tuple(values[group] for group in GROUPS) for values in settings.values()]
    shown = [
        key for key in differing if key in typed or len(set(zip(options, column(key), strict=True))) > len(set(options))
    ]
    shown.sort(key=lambda key: (key not in swept, key not in typed))
    return {result: {key: values.get(key) for key in shown or differing} for result, values in settings.items()}


def as_text(value: Any) -> str:
    """Return a string unchanged, and any other value as compact JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
