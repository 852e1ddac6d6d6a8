"""What `train.on_collapse=roll_back` recovers from a real collapse, and how often the rule raises a false alarm.

    python -m benchmarks.collapses recovery|alarms [LOG...]

`recovery` trains the tiny echo task of benchmarks/search.py with a rate that warms up until it is too high. `alarms`
applies the live rule, and the rule for a hacked reward, to each run that the learning benchmarks have left in
runs/benchmarks, to each LOG, and to simulated sparse rewards.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from algorithms.health.collapse import find_collapse
from algorithms.health.trends import Numbers
from algorithms.runtime.collapse_watch import MIN_STEPS
from algorithms.system.rollbacks import rollbacks_of
from benchmarks.learning import RUNS, history, mean_and_spread, train_seeds
from benchmarks.search import task
from benchmarks.workload import LAUNCH
from launcher.results.history import read_history

COLLAPSING = Path("runs/collapses")
TOO_HIGH = ["train.learning_rate=0.16", "train.warmup_steps=160", "train.max_steps=160"]
SPARSE = ((0.01, 8), (0.05, 8), (0.1, 4), (0.3, 4), (0.5, 2))  # a mean reward, and the prompts of a step
SIMULATED = 200


def echo_task() -> list[str]:
    folder = (RUNS / "echo").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return task("tiny", folder)[0]


def recovery() -> None:
    for choice in ("continue", "roll_back"):
        runs = train_seeds([*echo_task(), *TOO_HIGH, f"train.on_collapse={choice}"], COLLAPSING)
        rewards = [[entry["reward"] for entry in history(run) if "reward" in entry] for run in runs]
        best = [max(np.convolve(found, np.ones(10) / 10, "valid")) for found in rewards]
        last = [statistics.fmean(found[-10:]) for found in rewards]
        each = ", ".join(f"{value:.2f}" for value in last)
        count = [len(rollbacks_of(run)) for run in runs]
        print(f"{choice}: best {mean_and_spread(best)}, last {mean_and_spread(last)} ({each}), roll-backs {count}")


def has_a_live_alarm(rewards: Numbers) -> bool:
    return any(find_collapse(rewards[:end]) for end in range(MIN_STEPS, len(rewards) + 1))


def alarms(logs: list[Path]) -> None:
    train_seeds([*echo_task(), "train.learning_rate=1e-3,3e-3,1e-2", "hardware.runs_per_job=auto"])
    logs = [*sorted(RUNS.glob("*/trainer_state.json")), *logs]
    for log in logs:
        rewards = read_history(log).series["reward"].values
        source = log.parent if log.is_relative_to(RUNS) else log
        [found] = json.loads(subprocess.check_output([*LAUNCH, "compare", "--json", source]))
        labels = [one["label"] for one in found["diagnosis"]]
        print(f"{found['name']}, {len(rewards)} steps: live alarm {has_a_live_alarm(rewards)}, {labels}", flush=True)
    for mean, prompts in SPARSE:
        draws = map(np.random.default_rng, range(SIMULATED))
        series = (draw.binomial(8, draw.beta(mean, 1 - mean, (200, prompts))).mean(1) / 8 for draw in draws)
        print(f"A flat {mean} on {prompts} prompts a step: {sum(map(has_a_live_alarm, series))} of {SIMULATED} runs")


if __name__ == "__main__":
    if sys.argv[1] == "recovery":
        recovery()
    else:
        alarms([*map(Path, sys.argv[2:])])
