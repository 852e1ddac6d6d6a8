"""Drive `launch` as a user does, and read what it leaves behind."""

import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from algorithms.system.control import Control

REPOSITORY = Path(__file__).resolve().parent.parent
SHARED_DATA = Path(os.environ.get("RL_LAUNCH_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
LAUNCH = [sys.executable, "-P", "-m", "launcher.cli"]


def require(condition, reason):
    """Skip on a developer's machine, but never in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def eventually(look, seconds=240):
    deadline = time.monotonic() + seconds
    while not (seen := look()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s"
        time.sleep(0.2)
    return seen


@contextlib.contextmanager
def warm_ranks():
    """From here on, ranks are forks of a process that has imported the libraries."""
    from launcher.execution.environment import QUIET_AND_QUICK

    here = Path(__file__).with_name("quick_start")
    environment = os.environ | QUIET_AND_QUICK | {"DS_ACCELERATOR": "cpu", "TRANSFORMERS_VERBOSITY": "error"}
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/s", family=socket.AF_UNIX) as listener,
    ):
        command = [sys.executable, "-P", here / "warm_ranks.py", str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=[listener.fileno()]):
            listener.close()
            os.environ["RL_LAUNCH_TEST_WARM"] = f"{folder}/s"
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(here), os.environ.get("PYTHONPATH")]))
            yield


def write_task(folder, model):
    prompts = ["abc", "b", "cdef gh", "dd", "e f g h i", "fa", "ghijkl", "h h", "ia", "jjjj"]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    shutil.copy(Path(__file__).with_name("scripted_reward.py"), folder)
    return [
        "dataset=custom",
        "hardware.processes=1",
        f"model.path={model}",
        f"dataset.path={folder / 'prompts.jsonl'}",
        f"reward.function={folder / 'scripted_reward.py'}:share_of_a",
        "dataset.eval_size=3",
        "model.lora.r=0",
        "algo.num_generations=4",
        "rollout.max_completion_length=8",
        "train.prompts_per_step=3",
        "train.max_steps=6",
        "train.learning_rate=0.003",
        "train.eval_steps=3",
    ]


def merged(base, changes):
    """`base` without the keys that `changes` sets again."""
    changed = {word.partition("=")[0] for word in changes}
    return [word for word in base if word.partition("=")[0] not in changed] + list(changes)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


def launch(*words):
    """In this process, which spares importing torch again. The ranks are real processes all the same."""
    from launcher import cli, scheduler

    for question in (
        scheduler.ping,
        scheduler.partitions,
        scheduler.node_sizes,
        scheduler.max_array_size,
        scheduler.is_all_on_this_machine,
    ):
        question.cache_clear()
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ending:
        cli.main([str(word) for word in words])
    return Result(ending.value.code, out.getvalue(), err.getvalue())


def plan(*words):
    [only] = launch("plan", "--json", *words).json
    return only


@dataclass
class Project:
    folder: Path
    inputs: list
    processes: list = field(default_factory=list)

    def launch(self, *words, code=0):
        """The tiny task, with these overrides, flags or command."""
        result = launch(*merged(self.inputs, words))
        assert result.code == code, result.out + result.err
        return result

    def start(self, *words):
        """The same in a process of its own."""
        command = [*LAUNCH, *merged(self.inputs, words)]
        self.processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return self.processes[-1]

    def end_processes(self):
        self.unpause()
        for process in self.processes:
            process.kill()
            process.wait()
            process.stdout.close()

    def script(self, action, step, rank=0, run_id=None):
        """Have the reward do this once `step` steps are finished, in any run or that one. See scripted_reward.py."""
        of_the_run = f"-of-{run_id}" if run_id else ""
        (self.folder / f"at-step-{step}-rank-{rank}{of_the_run}.json").write_text(json.dumps(action))

    def wait_until_paused(self):
        """The id of the process that is paused."""
        file = self.folder / "paused"
        return int(eventually(lambda: file.exists() and file.read_text()))

    def unpause(self):
        (self.folder / "paused").unlink(missing_ok=True)

    def statuses(self):
        return launch("status", "--json").json

    def ids(self, *words):
        """The ids that the runs of a sweep with these overrides will have."""
        return [one["id"] for one in self.launch("plan", "--json", *words).json]

    def states(self):
        return {status["id"]: status["state"] for status in self.statuses()}

    def status(self):
        [only] = self.statuses()
        return only

    def wait_for(self, *states):
        return eventually(lambda: (status := self.status())["state"] in states and status)

    @property
    def run(self):
        return Path(self.status()["dir"])


def history(run):
    return json.loads((run / "trainer_state.json").read_text())["log_history"]


def rows(file):
    """Never empty, so that no check of all of them passes on none."""
    lines = file.read_text().splitlines()
    assert lines, f"{file} is empty"
    return list(map(json.loads, lines))


def weights(run):
    from safetensors.torch import load_file

    [file] = (run / "final").glob("*.safetensors")
    return load_file(file)


def outcome_of(run):
    """Everything about a run that must not depend on how often it was interrupted."""
    return {
        "weights": {name: tensor.float().numpy().tobytes() for name, tensor in weights(run).items()},
        "metrics": [
            {key: value for key, value in entry.items() if not re.search("time|memory", key)} for entry in history(run)
        ],
        "completions": (run / "completions.jsonl").read_text().splitlines(),
        "evaluations": (run / "eval_completions.jsonl").read_text().splitlines(),
    }


def assert_a_killed_rank_changes_no_bit(project, words):
    """Kill rank 1 of a run that saves every second step, resume it, and compare it with one that was left alone."""
    project.script("die", step=3, rank=1)
    project.launch(*words, code=1)
    assert "resuming from step 2" in project.launch(*words).out
    resumed = outcome_of(project.run)
    project.launch(*words, "runs_dir=whole")
    assert resumed == outcome_of(next((project.folder / "whole").glob("[!.]*")))


def assert_close(run, other):
    """The same training, up to the order in which floats were added."""
    import torch

    assert [row["completion"] for row in rows(run / "completions.jsonl")] == [
        row["completion"] for row in rows(other / "completions.jsonl")
    ]
    for key in ("loss", "grad_norm", "entropy"):
        assert [e.get(key, 0) for e in history(run)] == pytest.approx([e.get(key, 0) for e in history(other)], abs=1e-4)
    torch.testing.assert_close(weights(run), weights(other), atol=2e-5, rtol=0)


def column(run, key):
    """Never empty, so that no check of all its values passes on none."""
    assert is_logged(run, key), f"{key} was never logged"
    return [entry[key] for entry in history(run) if key in entry]


def is_logged(run, key):
    return any(key in entry for entry in history(run))


class StopAfter(Control):
    """Asks to stop at some moment of the work, as a signal would."""

    def __init__(self, heartbeats):
        super().__init__()
        self.limit = heartbeats

    def heartbeat(self):
        super().heartbeat()
        if self.heartbeats >= self.limit:
            self.ask_to_stop("the test")
