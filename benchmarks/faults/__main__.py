"""Put ZeRO-2 runs, agents, branches and packed sweeps through seeded faults, and compare them with runs left alone.

Each trial has a private cluster and a small disk of its own, so this needs root. Runs save after every step, so that
many faults land in a save. After a fault that ends the job, the same command is given again; the others need none.

    python -m benchmarks.faults [FAULTS_OF_EACH_TRIAL [FIRST_SEED]]
"""

import contextlib
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.faults.trials import FAULTS, AgentTrial, BranchTrial, PackedTrial, Trial
from benchmarks.sandbox import private_cluster
from tests.support import history, outcome_of, warm_ranks

STEPS_PER_FAULT = 2.5  # on two cores. A trial whose work is done sooner suffers fewer
SELDOM = "train.save_steps=1000"  # where no fault is to come
TRIALS = [*[Trial] * 3, *[AgentTrial] * 2, *[BranchTrial] * 2, *[PackedTrial] * 3]
COMPARED_WITH = {Trial: Trial, AgentTrial: AgentTrial, BranchTrial: Trial, PackedTrial: PackedTrial}


class Ending(NamedTuple):
    faults: list[str]
    outcomes: list[dict[str, Any]]  # of each of its runs
    logged_twice: int  # steps


@contextlib.contextmanager
def small_disk() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", folder], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def one_trial(kind: type[Trial], seed: int, faults: int, steps: int) -> Ending:
    with small_disk() as disk, private_cluster(), tempfile.TemporaryDirectory() as cache:
        os.environ["RL_LAUNCH_CACHE"] = cache
        (disk / "project").mkdir()
        os.chdir(disk / "project")
        trial = kind(steps, seed)
        settings = () if faults else (*kind.left_alone, SELDOM)
        trial.launch(*settings)
        suffered = []
        for fault in trial.draw.choices(FAULTS, k=faults):
            if not (result := trial.suffer(fault)):
                break
            suffered.append(fault)
            print(f"{kind.__name__} {seed}, fault {len(suffered)}, {fault}: {result}", file=sys.stderr, flush=True)
        trial.launch(*settings or [SELDOM], "--wait")
        logged = [[entry["step"] for entry in history(run)] for run in trial.folders()]
        return Ending(suffered, [*map(outcome_of, trial.folders())], sum(len(one) - len(set(one)) for one in logged))


def main(faults: int = 54, first_seed: int = 0) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    steps = 20 + int(STEPS_PER_FAULT * faults)
    total = Counter[str]()
    importlib.import_module("launcher.planning.planner")  # once, for all the trials
    with warm_ranks(), ProcessPoolExecutor(2 * len(TRIALS), multiprocessing.get_context("fork")) as pool:
        calm = {kind: pool.submit(one_trial, kind, 0, 0, steps) for kind in set(COMPARED_WITH.values())}
        trials = [pool.submit(one_trial, kind, seed, faults, steps) for seed, kind in enumerate(TRIALS, first_seed)]
        for kind, trial in zip(TRIALS, trials, strict=True):
            if error := trial.exception():
                print(f"{kind.__name__}: did not finish: {error.__cause__ or error}", flush=True)
                continue
            ending = trial.result()
            total.update(ending.faults)
            is_identical = ending.outcomes == calm[COMPARED_WITH[kind]].result().outcomes
            print(
                f"{kind.__name__}: {len(ending.faults)} faults, {ending.logged_twice} steps logged twice, "
                f"weights, metrics and completions identical: {is_identical}",
                flush=True,
            )
    print(total.total(), dict(total))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
