"""Kill a two-node ZeRO-2 run 50 times at seeded random moments, and compare it with a run that was left alone.

The run saves after every step, so many kills land in a save. Each is a SIGKILL, of one rank or of both. The cluster
that sbatch reaches must have its nodes on this machine, as tests/cluster/slurm-sandbox does.

    python -m benchmarks.faults
"""

import contextlib
import json
import os
import random
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import eventually, history, launch, merged, outcome_of, write_task
from tests.tiny import save_tiny_model

KILLS, STEPS = 50, 300


def ranks_of(run: Path) -> list[psutil.Process]:
    """The processes whose output goes to this run's rank logs."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{process.pid}/fd/1").readlink().match(f"{run}/logs/rank-*.log"):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def main(scratch: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    hardware = ["hardware=slurm", "hardware.nodes=2"]
    settings = [f"train.max_steps={STEPS}", "train.save_steps=1", "train.logging_steps=2", "train.learning_rate=1e-4"]
    words = merged(write_task(scratch, save_tiny_model(scratch / "model")), [*hardware, *settings, "algo.beta=0.1"])
    assert launch(*words, f"runs_dir={scratch / 'calm'}", "--wait").code == 0
    [calm] = (scratch / "calm").glob("[!.]*")
    run, words = scratch / "runs" / calm.name, [*words, f"runs_dir={scratch / 'runs'}"]

    def status() -> dict:
        return launch("status", run, "--json").json[0]

    def starts() -> int:
        return len(json.loads(file.read_text())["starts"]) if (file := run / "outcome.json").exists() else 0

    draw, steps, in_saves = random.Random(0), [], 0
    for kill in range(KILLS):
        log_size = log.stat().st_size if (log := run / "logs" / "rank-0.log").exists() else 0
        assert launch(*words).code == 0
        eventually(lambda kill=kill: starts() > kill and len(ranks_of(run)) == 2)
        if kill % 5:  # every fifth kill comes while the ranks start up or load their checkpoint
            eventually(lambda size=log_size: b"Saved checkpoint" in log.read_bytes()[size:])
        time.sleep(draw.uniform(0, 0.6 if kill % 5 else 8.0))
        ranks = ranks_of(run)
        for rank in draw.choice([ranks, ranks[:1], ranks[1:]]):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        in_saves += any(run.glob(".*.partial"))
        steps.append(eventually(lambda: (now := status())["state"] not in ("queued", "running") and now)["step"])
        print(f"kill {kill + 1}: at step {steps[-1]}, {status()['detail']}", flush=True)
    assert launch(*words, "--wait").code == 0
    logged = [entry["step"] for entry in history(run)]
    print(f"{KILLS} kills at {len(set(steps))} different steps up to {max(steps)} of {STEPS}, {in_saves} during a save")
    print(f"state: {status()['state']}; steps logged twice: {len(logged) - len(set(logged))}")
    print(f"weights, metrics and completions identical: {outcome_of(run) == outcome_of(calm)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
