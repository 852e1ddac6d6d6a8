"""The tiny task's reward. A test can have it misbehave at an exact step, through files in the working folder."""

import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

RAISING = set()


def share_of_a(completions, trainer_state, **_):
    if "RANK" in os.environ:  # not while planning
        act(trainer_state.global_step)
    texts = [completion[-1]["content"] for completion in completions]
    return [text.count("a") / 8 + len(text) / 100 for text in texts]


def share_of_letters(completions, trainer_state, **_):
    """For a tokenizer of bytes, of which few are an a."""
    share_of_a(completions, trainer_state)
    return [sum(map(str.isalpha, completion[-1]["content"])) / 12 for completion in completions]


def act(step):
    if step in RAISING:  # also when it is asked again, a prompt at a time
        raise ValueError("the scripted grader error")
    name = f"at-step-{step}-rank-{os.environ['RANK']}"
    run_id = os.environ.get("RL_LAUNCH_RUN", "").rpartition("-")[2]
    script = next(filter(Path.exists, [Path(f"{name}.json"), Path(f"{name}-of-{run_id}.json")]), None)
    if not script:
        return
    action = json.loads(script.read_text())
    script.unlink()
    if action == "crash":
        from algorithms.training.passes import Passes

        Passes.cut = lambda *_: sys.exit("the scripted crash")
    if action == "raise":
        RAISING.add(step)
        act(step)
    if action == "die":
        die()
    if action == "die while saving":
        from algorithms.reporting.logger import RunLogger

        RunLogger.save = die  # by then the optimiser's files are written, and the manifest is not
    if action == "die while rolling back":
        os.execve = die  # by then the roll-back is decided, and no checkpoint is discarded
    if action == "generate slowly":
        from algorithms.system.control import Control

        heartbeat, until = Control.heartbeat, time.monotonic() + 18

        def slow_beat(control):
            heartbeat(control)
            time.sleep(2 * (time.monotonic() < until))

        Control.heartbeat = slow_beat
    if action == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if action == "pause until signalled":
        for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, functools.partial(wake_up, signal.getsignal(number)))
    if action.startswith("pause"):
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # like a call into compiled code, it cannot be interrupted
        Path("paused").write_text(str(os.getpid()))
        while Path("paused").exists():
            time.sleep(0.05)


def wake_up(the_workers_handler, *arguments):
    the_workers_handler(*arguments)
    Path("paused").unlink(missing_ok=True)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def collapsing(completions, trainer_state, **_):
    """High until step 23, and then gone, unless the learning rate has been lowered from 0.003."""
    rates = [entry["learning_rate"] for entry in trainer_state.log_history if "learning_rate" in entry]
    level = 0.0 if trainer_state.global_step >= 23 and rates[-1] > float(os.environ.get("SAFE_RATE", 0.002)) else 1.0
    return [level + share / 100 for share in share_of_a(completions, trainer_state)]
