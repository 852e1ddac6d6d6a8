"""Compute the time and GPU-hours of a run's logged steps and evaluations.

Steps that a roll-back gave up count too. Queueing, start-up and lost steps are not in the log, and do not.
"""

from dataclasses import dataclass

import numpy as np

from algorithms.health.trends import Numbers
from launcher.results.loading import RunResult


@dataclass(frozen=True)
class Cost:
    """The wall-clock time by phase and the GPU-hours that a run's logged steps and evaluations took."""

    phases: dict[str, float]  # seconds spent in each phase
    gpu_hours: float | None  # None for another trainer's run, which does not say what it ran on

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


def cost_of(result: RunResult) -> Cost:
    history = result.history
    spent: dict[str, tuple[Numbers, Numbers]] = {}  # by phase: the logged steps, and the seconds since the entry before
    for name, series in history.series.items():
        if name == "step_time" or name.startswith("time/"):  # an entry is the mean of the steps since the last
            spent[name.removeprefix("time/")] = series.steps, series.values * np.diff(series.steps, prepend=0)
    if evaluations := history.get("eval_runtime"):
        spent["evaluate"] = evaluations.steps, evaluations.values
    phases = {name: float(seconds.sum()) for name, (_, seconds) in spent.items()}
    in_steps = phases.pop("step_time", None)
    whole = history.level("train_runtime") if in_steps is None else in_steps + phases.get("evaluate", 0)
    if whole is not None:
        phases["other" if phases.keys() - {"evaluate"} else "steps"] = max(0.0, whole - sum(phases.values()))
    if result.status is None:
        return Cost(phases, None)
    if result.rollbacks:
        steps, seconds = np.array([(one.to_step + 1, one.seconds) for one in result.rollbacks]).T
        spent["rolled back"] = steps, seconds
        phases["rolled back"] = float(seconds.sum())
    paid = (spent[name] for name in ("step_time", "evaluate", "rolled back") if name in spent)
    return Cost(phases, sum(float(seconds @ _gpus_at(steps, result)) for steps, seconds in paid) / 3600)


def hours_until(steps: Numbers, result: RunResult, *, of_gpus: bool) -> Numbers | None:
    """Return the cumulative hours, or GPU-hours, that a run had spent by each of `steps`. None if unknown.

    Only logged training steps and evaluations count.
    """
    timed = result.history.get("step_time")
    if timed is None or (of_gpus and result.status is None):
        return None
    spent = [(timed.steps, timed.values * np.diff(timed.steps, prepend=0))]
    if evaluations := result.history.get("eval_runtime"):
        spent.append((evaluations.steps, evaluations.values))
    total = np.zeros(len(steps))
    for at, seconds in spent:
        so_far = np.cumsum(np.append(0, seconds * _gpus_at(at, result) if of_gpus else seconds))
        total += so_far[np.searchsorted(at, steps, side="right")]
    return total / 3600


def _gpus_at(steps: Numbers, result: RunResult) -> Numbers:
    """Return the number of GPUs that the run held at each step, since it may have resumed on other hardware.

    A branch's steps from its parent count as on the branch's first hardware.
    """
    assert result.status and result.config
    run = result.status.run
    gpus = np.zeros(len(steps))
    for number, start in enumerate(run.outcome().starts):
        attempt = run.record.attempts[start.attempt - 1]
        held = attempt.ranks + attempt.nodes * result.config.rollout.vllm.server_gpus
        first_step = start.step + 1 if start.step and number else 0
        gpus[steps >= first_step] = held if attempt.on_gpu else 0
    return gpus
