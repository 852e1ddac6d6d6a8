"""The kinds of run that suffer faults, each in the working folder. Each fault is a method."""

import contextlib
import json
import os
import random
import shutil
import time
from pathlib import Path
from typing import Any

import psutil

from launcher import scheduler
from tests.support import REPOSITORY, eventually, launch, merged, write_task
from tests.tiny import save_tiny_model

FAULTS = [
    "kill_ranks",
    "kill_a_reward_worker",
    "preempt",
    "warn_of_the_time_limit",
    "fill_the_disk",
    "move_the_project",
]
REWARD = """
import concurrent.futures, functools, os

pool = functools.cache(lambda: concurrent.futures.ProcessPoolExecutor(1))

def score(texts):
    return [text.count("a") / 8 + len(text) / 100 for text in texts]

def reward(completions, **_):
    texts = [completion[-1]["content"] for completion in completions]
    return pool().submit(score, texts).result() if "RANK" in os.environ else score(texts)
"""


class Trial:
    """One two-node ZeRO-2 run."""

    own_settings: tuple[str, ...] = ()
    left_alone: tuple[str, ...] = ()  # the further settings of the runs that it is compared with

    def __init__(self, steps: int, seed: int) -> None:
        Path("pooled.py").write_text(REWARD)
        shutil.copy(REPOSITORY / "tests" / "envs" / "own_agents.py", "agents.py")
        settings = [f"train.max_steps={steps}", "train.save_steps=1", "train.logging_steps=2", "train.eval_steps=20"]
        settings += ["hardware=slurm", "hardware.nodes=2", "algo.beta=0.1", "train.learning_rate=1e-4"]
        settings += ["reward.function=pooled.py:reward", "hardware.max_idle_requeues=50", "hardware.max_requeues=99"]
        task = write_task(Path(), save_tiny_model(Path("model")))
        self.words = merged(merged(task, settings), self.own_settings)
        self.draw = random.Random(seed)
        self.victim = Path()  # the folder of the run that the next fault is timed by, and aimed at

    def statuses(self) -> list[dict[str, Any]]:
        return [status for status in launch("status", "--json").json if status["name"] != "trunk"]

    def folders(self) -> list[Path]:
        """The runs' folders, in the order of their ids."""
        return sorted(Path("runs", status["id"]).resolve() for status in self.statuses())

    def launch(self, *more: str) -> None:
        result = launch(*merged(self.words, more))
        assert result.code == 0, result.out + result.err

    def processes(self, run: Path) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """A run's ranks and their children, known by the log that their output goes to."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                log = Path(f"/proc/{process.pid}/fd/1").readlink()
                if log.parent == run / "logs" and log.name.startswith("rank-"):
                    found.append((process, process.ppid()))
        pids = {process.pid for process, _ in found}
        return [p for p, parent in found if parent not in pids], [p for p, parent in found if parent in pids]

    def suffer(self, fault: str) -> str | None:
        """Inflict a fault once the job is under way again. Returns what became of it, or None if its work is done."""
        before = self.statuses()
        if any(status["state"] == "completed" for status in before):
            return None
        folders = self.folders()
        starts = {run: _starts_of(run) for run in folders}
        sizes = {run: len(_log_of(run)) for run in folders}
        if any(status["state"] not in ("queued", "running") for status in before):
            self.launch()
        self.victim = run = self.draw.choice(
            eventually(lambda: [run for run in folders if _starts_of(run) > starts[run] and self.processes(run)[0][1:]])
        )
        if fault == "kill_a_reward_worker" or self.draw.random() < 0.85:  # else while it starts up
            eventually(lambda: b"Saved checkpoint" in _log_of(run)[sizes[run] :])
        time.sleep(self.draw.uniform(0, 0.6))
        getattr(self, fault)()
        return "; ".join(f"{one['state']} at step {one['step']}: {one['detail']!s:.60}" for one in self.statuses())

    def await_the_end(self) -> None:
        eventually(lambda: not scheduler.call("squeue", "--noheader", "--partition=main").strip())

    def await_a_failure(self) -> None:
        self.await_the_end()

    def await_the_requeue(self) -> None:
        eventually(lambda: scheduler.call("squeue", "--noheader", "--partition=main", "--states=PENDING").strip())

    def kill_ranks(self) -> None:
        ranks = self.processes(self.victim)[0]
        for rank in self.draw.choice([ranks, ranks[:1], ranks[1:]]):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        self.await_a_failure()

    def kill_a_reward_worker(self) -> None:
        self.draw.choice(self.processes(self.victim)[1]).kill()
        self.await_a_failure()

    def preempt(self) -> None:
        scheduler.call("scontrol", "update", "PartitionName=main", f"GraceTime={self.draw.choice([0, 120])}")
        scheduler.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        self.await_the_requeue()

    def warn_of_the_time_limit(self) -> None:
        scheduler.call(
            "scancel", "--signal=USR2", next(one["job_id"] for one in self.statuses() if one["id"] == self.victim.name)
        )
        self.await_the_requeue()

    def fill_the_disk(self) -> None:
        with contextlib.suppress(OSError), Path("filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))
        self.await_the_end()
        Path("filler").unlink()

    def move_the_project(self) -> None:
        """While the job runs."""
        os.chdir(Path.cwd().rename(Path.cwd().with_name(f"project {self.draw.randrange(10**9)}:%j")))
        self.await_the_end()


class AgentTrial(Trial):
    """The same run, whose episodes an agent plays through the endpoint."""

    own_settings = ("env.agent=agents.py:echo", "env.max_turn_tokens=3", "rollout.max_completion_length=60")


class BranchTrial(Trial):
    """An unchanged branch of the same run, from its step 20. It must end as that run would."""

    def launch(self, *more: str) -> None:
        if not Path("runs").exists():
            super().launch("train.max_steps=20", "name=trunk", "--wait")
        [steps] = [word for word in self.words if word.startswith("train.max_steps=")]
        result = launch("branch", "trunk", "--checkpoint", "20", steps, *more)
        assert result.code == 0, result.out + result.err


class PackedTrial(Trial):
    """A sweep of three two-rank runs in one job of two slots."""

    own_settings = (
        *("-m", "seed=1,2,3", "hardware.nodes=1", "hardware.processes=2", "hardware.cpus_per_task=1"),
        *("hardware.runs_per_job=2", "hardware.max_parallel=2"),
    )
    left_alone = ("hardware.runs_per_job=1",)

    def await_a_failure(self) -> None:
        """Check that the others go on. Then stop their job, so that the next command packs all three again."""
        eventually(lambda: any(status["state"] == "failed" for status in self.statuses()))
        assert sum(status["state"] == "failed" for status in self.statuses()) == 1
        scheduler.call("scancel", "--partition=main", "--user=root")
        self.await_the_end()


def _starts_of(run: Path) -> int:
    return len(json.loads(file.read_text())["starts"]) if (file := run / "outcome.json").exists() else 0


def _log_of(run: Path) -> bytes:
    return file.read_bytes() if (file := run / "logs" / "rank-0.log").exists() else b""
