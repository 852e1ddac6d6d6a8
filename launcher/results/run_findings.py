"""Put together all that is to be said of a run's health: from its metrics, its completions and its folder."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from algorithms.system.rollbacks import ABANDONED, rollbacks_of
from algorithms.system.run_folder import COMPLETIONS, CollapseRecord
from launcher.config.schema import RunConfig
from launcher.results.diagnosis import diagnose
from launcher.results.finding import COLLAPSED, HELD_OUT_FELL, ROSE, Finding
from launcher.results.hacking import find_hack
from launcher.results.history import History
from launcher.results.logged_completions import last_rows
from launcher.runs.attempt_history import code_changes
from launcher.runs.run import Run


def findings_of_a_log(history: History) -> list[Finding]:
    """Diagnose another trainer's run, of which only the metrics are known."""
    with np.errstate(all="ignore"):
        return _with_hack(diagnose(history), find_hack(history, {}, list))


def findings_of_a_run(history: History, run: Run, config: RunConfig) -> list[Finding]:
    """Diagnose one of our runs. If its reward or data changed on the way, only the steps since then are judged."""
    events = list(_rollbacks(run))
    if task_step := run.record.branch.task_step:
        history = history.after(task_step)
    if changes := code_changes(run):
        step = changes[-1].after_step
        history = history.after(step)
        evidence = (
            f"In this run, {' and '.join(map(str, changes))}, so its metrics before and after cannot be compared."
        )
        advice = "Only the later steps are diagnosed. For a result to publish, launch a new run."
        events.append(Finding(f"code changed at step {step}", evidence, advice))
    is_fixed = config.rollout.min_completion_length == config.rollout.max_completion_length
    weights = {name: part.weight for name, part in config.all_rewards.all_components().items()}
    with np.errstate(all="ignore"):
        hack = find_hack(history, weights, lambda: last_rows(run.folder / COMPLETIONS))
    findings = _with_hack(diagnose(history, fixed_length=is_fixed), hack)
    return events + _with_the_way_back(findings, run)


def _with_hack(findings: list[Finding], hack: Finding | None) -> list[Finding]:
    """The findings, with a hacked reward in place of those that tell only half of that."""
    if hack is None:
        return findings
    return [hack, *(one for one in findings if one.label not in (ROSE, HELD_OUT_FELL, COLLAPSED))]


def _with_the_way_back(findings: list[Finding], run: Run) -> list[Finding]:
    """The findings, with the command that branches from before a collapse which the trainer noticed.

    A run whose reward has risen again since gets no such advice.
    """
    collapse = CollapseRecord.read(run.folder)
    if collapse is None or any(one.label == ROSE for one in findings):
        return findings
    seen = Finding(COLLAPSED, f"Reward collapsed {collapse.fall} by step {collapse.step}.")
    kept = "No healthy checkpoint was saved"
    if collapse.checkpoint:
        kept = f"checkpoint-{collapse.checkpoint} is the last healthy one, and is kept"
    own = next((one for one in findings if one.label == COLLAPSED), seen)
    advised = replace(own, advice=f"{kept}. Go back with: {collapse.way_back(run.id)}")
    return [advised, *(one for one in findings if not one.label.startswith("reward "))]


def _rollbacks(run: Run) -> Iterator[Finding]:
    if rollbacks := rollbacks_of(run.folder):
        count = len(rollbacks)
        steps = ", and ".join(
            f"{one.fall} by step {one.from_step}, and went back to {one.to_step}" for one in rollbacks
        )
        yield Finding(
            "rolled back" if count == 1 else f"rolled back {count} times",
            f"The run rolled back: its reward collapsed {steps}. Its learning rate was halved each time.",
            f"Say so where you report it. The steps that it gave up are in its folder {ABANDONED}/.",
        )
