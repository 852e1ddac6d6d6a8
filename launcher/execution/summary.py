"""What a launch says once its runs have ended."""

import json
from collections.abc import Sequence
from typing import Any

from algorithms.data.examples import as_plain_text
from algorithms.run_folder import EVAL_COMPLETIONS, FINAL, TRAINER_STATE, saved_step
from launcher.execution.following import count_states
from launcher.runs.run import Run
from launcher.runs.status import Status
from launcher.terminal import say, table, warn
from rewards.support.files import read_json

SAMPLES = 3


def conclude(found: Sequence[Status]) -> int:
    """Print how they ended, and return the exit code."""
    unfinished = [status for status in found if status.state != "completed"]
    if len(found) > 1:
        say(count_states(found))
    elif not unfinished:
        _show_result(found[0].run)
    for status in unfinished[:20]:
        run = status.run
        warn(f"Run {run.id} {status.state}" + (f": {status.detail}" if status.detail else ""))
        warn(f"  Step {saved_step(run.folder)} is saved. See launch logs {run.id}; go on with launch resume {run.id}")
    return int(bool(unfinished))


def _show_result(run: Run) -> None:
    history = (read_json(run.folder / TRAINER_STATE) or {}).get("log_history", [])
    evaluations = [entry for entry in history if "eval_reward" in entry]
    if len(evaluations) > 1:
        first, last = evaluations[0], evaluations[-1]
        rows = [["Held out", f"step {first['step']}", f"step {last['step']}"]]
        for name, form in (("eval_execution_accuracy", ".0%"), ("eval_accuracy", ".0%"), ("eval_reward", ".3f")):
            if name in first and name in last:
                label = name.removeprefix("eval_").replace("_", " ")
                rows.append([label, format(first[name], form), format(last[name], form)])
        say(f"\n{table(rows)}")
        _show_answers(run, first["step"], last["step"])
    say(f"\nRun {run.id} is completed: {run.folder}\nThe trained model is in {run.folder / FINAL}")


def _show_answers(run: Run, first_step: int, last_step: int) -> None:
    """The first held-out prompts, whichever way they went."""
    answers: dict[int, list[dict[str, Any]]] = {first_step: [], last_step: []}
    if not (run.folder / EVAL_COMPLETIONS).exists():
        return
    with (run.folder / EVAL_COMPLETIONS).open() as lines:
        for row in map(json.loads, lines):
            if row["step"] in answers and len(answers[row["step"]]) < SAMPLES:
                answers[row["step"]].append(row)
    for before, after in zip(answers[first_step], answers[last_step], strict=False):
        prompt = before["prompt"]
        say("\n" + _one_line(as_plain_text(prompt if isinstance(prompt, str) else prompt[-1:])))
        for label, row in (("before", before), ("after", after)):
            reward = "none" if row["reward"] is None else f"{row['reward']:.2f}"
            say(f"  {label:<6} {reward}  {_one_line(row['completion'])}")


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 140 else f"{line[:68]} ... {line[-68:]}"
