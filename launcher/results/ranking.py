"""Rank results by an objective. Runs that differ only in their seed share a row."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.config.objective import DEFAULTS, Objective
from launcher.config.schema import RunConfig, flatten, to_plain
from launcher.config.settings import is_operational
from launcher.results.baseline import Difference, difference
from launcher.results.differences import as_text, differing_settings
from launcher.results.loading import RunResult
from launcher.runs.run import Run
from launcher.runs.search_record import searches_in
from launcher.runs.store import Store
from rewards.disk_cache import digest
from rewards.errors import InputError
from rewards.unscored import UNSCORED

MAX_SETTINGS = 8  # the most settings that a table or a label shows


@dataclass
class RankedRow:
    """One row of a ranking: runs that differ only in their seed, with their mean score."""

    members: list[RunResult]  # the best first
    settings: dict[str, Any]  # the settings that differ between rows
    score: float | None
    reach: float | None  # the half-width of the score's 95% confidence interval over seeds
    difference: Difference | None = None  # from the baseline, if one is named and this is another row

    def level(self, name: str) -> float | None:
        """Return the mean over seeds of a metric's final value, or None if no seed has one."""
        return statistics.fmean(found) if (found := self.levels(name)) else None

    def levels(self, name: str) -> list[float]:
        """Return a metric's final value in each seed that has one."""
        return [level for member in self.members if (level := member.history.level(name)) is not None]

    @property
    def point(self) -> str | None:
        """The name of the sweep point, from a `--points` file, that the row's runs belong to. None if there is none."""
        return next(
            (one.status.run.record.point for one in self.members if one.status and one.status.run.record.point), None
        )


@dataclass
class Ranking:
    """Runs sorted into rows by an objective, with each run's score and the settings in which the runs differ."""

    objective: Objective
    rows: list[RankedRow]  # the best first, and those without a score last
    scores: dict[RunResult, float | None]
    settings: dict[RunResult, dict[str, Any]]
    baseline: RankedRow | None = None

    def set_baseline(self, word: str, files: Collection[Path]) -> None:
        """Make the row that holds `files` the baseline, and compute each other scored row's difference from it.

        `word` is the user's value of --baseline, for error messages.
        """
        rows = [row for row in self.rows if any(member.file in files for member in row.members)]
        if all(row.score is None for row in rows):
            raise InputError(f"--baseline {word} has no {self.objective.text} yet. Wait for it, or set --by.")
        if len(rows) > 1:
            raise InputError(
                f"--baseline {word} names runs that differ in more than their seed or their step. Name one."
            )
        self.baseline = rows[0]
        for row in self.rows:
            if row is not self.baseline and row.score is not None:
                row.difference = difference(row.members, self.baseline.members, self.objective)

    def label(self, row: RankedRow) -> str:
        """Return a row's label for a paper's table or figure: its name, plus the settings that tell it from namesakes.

        The name is that from a `--points` file, the run's own, or the settings in which the row differs from others.
        """
        name = _name_of(row)
        namesakes = [other.settings for other in self._rows_by_name[name] if other is not row]
        apart = {key: x for key, x in row.settings.items() if any(x != other.get(key) for other in namesakes)}
        if len(apart) > 1:
            apart.pop("model.path", None)  # the path differs between the evaluations of any two seeds
        return f"{name} ({_listed(apart)})" if apart and name != _listed(row.settings) else name

    @functools.cached_property
    def _rows_by_name(self) -> dict[str, list[RankedRow]]:
        rows = defaultdict(list)
        for row in self.rows:
            rows[_name_of(row)].append(row)
        return rows

    def chosen_metrics(self, given: str | None) -> list[str]:
        """Return the metric names in `given`, the comma-separated value of --metrics, and check that they are logged.

        The default is the objective's metrics and each held-out set's reward, as far as they are logged.
        """
        known = {name for result in self.scores for name in result.history.names}
        if given is None:
            defaults = dict.fromkeys([*self.objective.metrics, *_held_out_rewards([*self.scores])])
            return [name for name in defaults if name in known]
        names = [name.strip() for name in given.split(",")]
        Objective(given, tuple((1.0, name) for name in names)).require(known, "--metrics")
        return names

    @property
    def keys(self) -> list[str]:
        """The keys of the settings that differ between rows."""
        return list(dict.fromkeys(key for row in self.rows for key in row.settings))

    @property
    def doubts(self) -> list[str]:
        """A warning sentence if the scored runs differ in their held-out data or reward. Otherwise an empty list."""
        tasks = {
            (result.held_out_data, *result.config.reward.all_components())
            for result, score in self.scores.items()
            if result.config and score is not None
        }
        if len(tasks) > 1:
            return ["These runs differ in their data or reward, so their scores may not compare."]
        return []

    def counts(self, metrics: Sequence[str]) -> list[str]:
        """Return a sentence for each held-out set in `metrics`, with its number of prompts and of unscored answers."""
        sets = {name for result in self.scores if result.config for name in result.config.eval.sets}
        firsts = (name.removeprefix("eval_").partition("/")[0] for name in metrics if name.startswith("eval_"))
        sentences = []
        for name in dict.fromkeys(first if first in sets else "" for first in firsts):
            start = f"eval_{name}/" if name else "eval_"
            if sizes := {size for result in self.scores if (size := result.history.level(f"{start}examples"))}:
                span = " to ".join(dict.fromkeys(f"{extreme(sizes):,.0f}" for extreme in (min, max)))
                unscored = max(result.history.level(start + UNSCORED) or 0 for result in self.scores)
                lost = f"; up to {unscored:,.0f} of a run's answers could not be judged, and earn nothing"
                sentences.append(f"The held-out set {name}".strip() + f" has {span} prompts{lost if unscored else ''}.")
        return sentences

    @property
    def caption(self) -> str:
        """The text under the ranking table, which says how the scores were computed and how to read them."""
        are_held_out = {name.startswith("eval_") for name in self.objective.metrics if name != "eval_objective"}
        parts = [f"Ranked by {self.objective.text}, {'highest' if self.objective.sign > 0 else 'lowest'} first."]
        if "eval_objective" in self.objective.metrics:
            parts.append("eval_objective is of the best evaluation.")
        if True in are_held_out:
            parts.append("Held-out metrics are of the last evaluation.")
        if False in are_held_out:
            parts.append("Training metrics are means over the last tenth of the log.")
        if any(row.reach is not None for row in self.rows):
            parts.append("± is the 95% interval over seeds, whose best run is named.")
        if self.baseline:
            parts.append(
                "DIFFERENCE is from the baseline, with its 95% interval over held-out prompts and seeds, paired where "
                "they are the same."
            )
        parts += self.counts([*self.objective.metrics]) + self.doubts
        if (hidden := len(self.keys) - MAX_SETTINGS) > 0:
            parts.append(f"Settings that differ but are not shown: {hidden}. launch compare --csv has all.")
        return " ".join(parts)


def rank(results: Sequence[RunResult], by: str | None) -> Ranking:
    """Rank results by the objective `by`, or by a default if None. Runs that differ only in their seed share a row."""
    objective = Objective.parse(_default_objective(results) if by is None else by)
    if by is not None:
        objective.require({name for result in results for name in result.history.names}, "--by")
    scores = {result: objective.value(result.history.level) for result in results}
    settings = differing_settings(results)
    rows = []
    for members in _seeds_together(results, scores):
        members.sort(key=lambda member: -objective.sign * (scores[member] or 0))
        values = [score for member in members if (score := scores[member]) is not None]
        shown = dict(settings.get(members[0], {}))
        if len(members) > 1:
            shown.pop("seed", None)
        rows.append(RankedRow(members, shown, statistics.fmean(values) if values else None, _reach(values)))
    rows.sort(key=lambda row: math.inf if row.score is None else -objective.sign * row.score)
    return Ranking(objective, rows, scores, settings)


def _name_of(row: RankedRow) -> str:
    """Return a name for a ranking row, which holds runs that differ only in their seed.

    It is their name in a `--points` file, else the name chosen for the row's only run, else the settings in which the
    row differs from others. A row without such settings takes its best run's name.
    """
    first = row.members[0]
    chosen = first.config and first.config.name
    is_named = not first.status or (chosen and chosen != first.status.run.record.sweep)
    if row.point:
        return row.point
    if (is_named and len(row.members) == 1) or not row.settings:
        return first.name
    return _listed(row.settings)


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in [*settings.items()][:MAX_SETTINGS])


def _default_objective(results: Sequence[RunResult]) -> str:
    """Return the default objective: that of the runs' search, or else the first default metric that most runs log."""
    runs = [result.status.run for result in results if result.status]
    if len(runs) == len(results):
        for search in searches_in(Store(runs[0].folder.parent)):
            if all(run.record.sweep == search.record.name for run in runs):
                return search.record.objective
    started = [result for result in results if result.history.step]
    logged = [result.history.names for result in started or results]
    candidates = dict.fromkeys([DEFAULTS[0], *_held_out_rewards(results), *DEFAULTS])
    usable = [name for name in candidates if any(name in names for names in logged)]
    usable = [name for name in usable if "loss" not in name] or usable  # an RL run's loss says nothing
    counts = {name: sum(name in names for names in logged) for name in usable}
    return max(counts, key=lambda name: counts[name], default="reward")


def _held_out_rewards(results: Sequence[RunResult]) -> list[str]:
    sets = (name for result in results if result.config for name in result.config.eval.sets)
    return ["eval_reward", *(f"eval_{name}/reward" for name in dict.fromkeys(sets))]


def _seeds_together(results: Sequence[RunResult], scores: dict[RunResult, float | None]) -> list[list[RunResult]]:
    """Group the runs that differ only in their seed and have reached the same step.

    Runs of different lengths stay apart, because their mean would describe none of them.
    """
    groups: dict[object, list[RunResult]] = defaultdict(list)
    repeats: Counter[object] = Counter()
    for result in sorted(results, key=lambda result: result.status.run.record.created if result.status else ""):
        key: object = result
        if result.config and result.status and result.status.run.attempt and scores[result] is not None:
            # With dynamic sampling, equal epochs take different numbers of steps.
            step = result.status.max_steps if result.status.state == "completed" else result.history.step
            alike = digest([_but_for_the_seed(result.status.run, result.config), step])
            repeats[alike, result.config.seed] += 1  # a seed that was run again, with --fresh, is no further sample
            key = alike, repeats[alike, result.config.seed]
        groups[key].append(result)
    return list(groups.values())


def _but_for_the_seed(run: Run, config: RunConfig) -> list[Any]:
    """Return everything but the seed that decides a run's result: settings, examples, user code and model commit.

    A model that another run saved, as in an evaluation, is described by that run's values and the checkpoint's step.
    """
    record = run.record
    code = run.attempt and run.attempt.user_code
    settings = flatten(to_plain(replace(config, seed=0))).items()
    deciding = {name: value for name, value in settings if not is_operational(name) or name in record.swept}
    if record.model.saved:
        parent = Run(run.folder.with_name(Path(record.model.saved).parent.name))
        if parent.config_file.exists():
            deciding["model.path"] = [_but_for_the_seed(parent, parent.config()), record.model.step]
    if record.branch.step:
        trunk = run.branched_from
        deciding["branch"] = [_but_for_the_seed(trunk, trunk.config()) if trunk else None, record.branch.step]
    return [deciding, record.examples, code, record.model.commit]


def _reach(values: list[float]) -> float | None:
    """Return the half-width of Student's 95% interval for the values' mean. None for fewer than two values."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
