"""A local sweep of eight short runs, from the command to the table: in turn, packed, and as a shell loop over TRL.

    python -m benchmarks.packed_sweep tiny|GSM8K.jsonl [--trl-setting N]

In turn, each run is a new Python with all cores, as with hardware.runs_per_job=1. With GSM8K's rows the model is
SmolLM2-135M, and each run takes two steps of eight completions. TRL gets the same model, prompts, reward and adapters.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from algorithms.data.order import prompt_at
from benchmarks.step_speed import STEPS as PROMPTS
from benchmarks.step_speed import TRL_SETTINGS, write_questions
from benchmarks.workload import LAUNCH, SMOL, grpo
from launcher.execution.environment import QUIET_AND_QUICK
from tests.support import merged
from tests.tiny import save_tiny_model

RATES = [f"{number}e-6" for number in range(1, 9)]
STEPS = 2
GROUP = 8


def seconds_of(*commands: list[str]) -> float:
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def trl_loop(folder: Path, model: str, completion: int, setting: int) -> list[list[str]]:
    """The commands of a loop over the rates, on the prompts that rl-launch's runs take."""
    rows = json.loads((folder / "prompts.json").read_text())
    ordered = folder / "ordered.json"
    ordered.write_text(json.dumps([rows[prompt_at(0, step, PROMPTS)] for step in range(STEPS)]))
    files = json.dumps({"model": model, "tokenizer": model, "dtype": "float32"})
    options = TRL_SETTINGS[setting] | {"num_generations": GROUP, "max_completion_length": completion}
    each = (options | {"max_steps": STEPS, "learning_rate": float(rate)} for rate in RATES)
    return [[sys.executable, "-m", "benchmarks.trl_step", str(ordered), files, json.dumps(one)] for one in each]


def main(case: str, setting: int, folder: Path) -> None:
    prompts = folder / "prompts.json"
    if case == "tiny":
        model = str(save_tiny_model(folder / "model"))
        prompts.write_text(json.dumps([{"prompt": [{"role": "user", "content": letter}]} for letter in "abcd"]))
    else:
        model = SMOL
        write_questions(prompts, Path(case))
    completion = 8 if case == "tiny" else 96
    words = ["hardware=local", "seed=0", "model.dtype=float32", "train.gradient_checkpointing=false"]
    words += merged(grpo(model, prompts, GROUP, completion, STEPS).split(), ["rollout.min_completion_length=0"])
    seconds_of([*LAUNCH, "plan", *words])  # fills the caches
    words = merged(words, [f"train.learning_rate={','.join(RATES)}"])
    found = {}
    for name, more in (("in turn", ["hardware.runs_per_job=1"]), ("packed", [])):
        found[name] = seconds_of([*LAUNCH, "-m", *words, *more, f"runs_dir={folder / name.replace(' ', '-')}"])
        print(f"{name}: {found[name]:.1f} s", flush=True)
    os.environ |= QUIET_AND_QUICK
    found["TRL"] = seconds_of(*trl_loop(folder, model, completion, setting))
    print(f"TRL: {found['TRL']:.1f} s")
    for name in ("in turn", "TRL"):
        print(f"Packed is {found[name] / found['packed']:.2f} times as fast as {name}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", help="tiny, or a file of GSM8K's rows")
    parser.add_argument("--trl-setting", type=int, default=0, help="an index of step_speed.py's TRL_SETTINGS")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.case, given.trl_setting, Path(scratch))
