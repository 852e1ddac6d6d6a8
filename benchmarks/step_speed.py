"""A whole GRPO step: the built-in loop against TRL's GRPOTrainer.

    make bench
    python -m benchmarks.step_speed [sql] [maths] [image] [GSM8K.jsonl] [--trl-setting N]
    .venv-vllm/bin/python -m benchmarks.step_speed --vllm ...

Both get the same model, prompts, reward, precision, threads and allocator settings, each in a process of its own, with
checkpointing off. TRL first takes a step at each of its settings, unless one is named. At the fastest, the two then
take turns, step by step, so that a noisy host slows both alike. The figures are medians of the steps after the first.
With --vllm both generate with a colocated vLLM.
The case `image` is SmolVLM with a frozen tower, and a new image a step.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch

from algorithms.data.dots import drawn_dots
from algorithms.data.order import prompt_at
from benchmarks.limit import least_seconds
from benchmarks.workload import SMOL, SMOLVLM, grpo, phases, run, write_prompts
from launcher import ROOT
from launcher.execution.environment import QUIET_AND_QUICK


class Shape(NamedTuple):
    prompt: int
    group: int
    completion: int
    at_full_length: bool = True


SHAPES = {"sql": Shape(512, 16, 64), "maths": Shape(96, 8, 192)}
IMAGE = "image"
ON_GPU = torch.cuda.is_available()
STEPS, SEED = 4, 0
TRL_SETTINGS = [
    {"per_device_train_batch_size": 1},
    {"per_device_train_batch_size": 4},
    {"per_device_train_batch_size": 8},
    {"per_device_train_batch_size": 4 if ON_GPU else 2, "use_transformers_continuous_batching": True},
]


def median_of(log: list[dict[str, float]]) -> dict[str, float]:
    """The median of each metric, but the highest peak of memory."""
    medians = {key: statistics.median(entry[key] for entry in log) for key in log[-1]}
    return medians | {"peak_memory_gb": log[-1]["peak_memory_gb"]}


def show(name: str, step: dict[str, float], shape: Shape) -> None:
    tokens = step["completions/mean_length"] * shape.group
    print(f"  {name}: {phases(step)}; {tokens:.0f} tokens; {step['peak_memory_gb']:.2f} GB", flush=True)


def time_trl(
    prompts: Path,
    shape: Shape,
    model: dict[str, str],
    steps: int,
    tried: list[dict[str, Any]],
    patience: float | None = None,
) -> list[dict[str, float]]:
    """The median step under each of these settings that runs. Of several steps, the first does not count."""
    found = []
    for settings in tried:
        options = settings | {"num_generations": shape.group, "max_completion_length": shape.completion}
        least = shape.completion if shape.at_full_length else 0
        options["generation_kwargs"] = {"min_new_tokens": least}
        if model.get("engine") == "vllm":
            options |= {"use_vllm": True, "vllm_mode": "colocate", "generation_kwargs": {"min_tokens": least}}
            options["vllm_max_model_length"] = max(shape.prompt, 512) + shape.completion
        arguments = [str(prompts), json.dumps(model), json.dumps(options | {"max_steps": steps})]
        command, start = [sys.executable, "-m", "benchmarks.trl_step", *arguments], time.monotonic()
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=patience, cwd=ROOT)
        except subprocess.TimeoutExpired:
            print(f"  TRL {settings}: ended, being slower than an earlier setting or its time limit", flush=True)
            continue
        if done.returncode:
            print(f"  TRL {settings}: does not run here ({done.stderr.strip()[-160:]!r})", flush=True)
            continue
        found.append(
            median_of(json.loads(done.stdout.splitlines()[-1])[steps > 1 :]) | {"setting": TRL_SETTINGS.index(settings)}
        )
        patience = min(patience or 1e9, time.monotonic() - start + 10)
        show(f"TRL {settings}", found[-1], shape)
    return found


def write_questions(file: Path, source: Path) -> Path:
    questions = [json.loads(line)["question"] for line in source.read_text().splitlines()[:STEPS]]
    file.write_text(json.dumps([{"prompt": [{"role": "user", "content": question}]} for question in questions]))
    return file


def write_image_prompts(file: Path) -> Path:
    rows = []
    for number in range(STEPS):
        picture = file.with_name(f"{number}.png")
        drawn_dots(number, 1 + number).save(picture)
        rows.append({"prompt": [{"role": "user", "content": "Describe this picture."}], "image": str(picture)})
    file.write_text(json.dumps(rows))
    return file


def compare(name: str, scratch: Path, setting: int | None, *, with_vllm: bool) -> None:
    shape = Shape(0, 8, 32) if name == IMAGE else SHAPES.get(name, Shape(0, 8, 192, at_full_length=False))
    path = SMOLVLM if name == IMAGE else SMOL
    prompts = scratch / "prompts.json"
    print(f"{name}: {shape}", flush=True)
    if name in SHAPES:
        write_prompts(prompts, SMOL, shape.prompt, STEPS)
        print(f"  the limit: {phases(least_seconds(SMOL, *shape[:3]))}", flush=True)
    elif name == IMAGE:
        write_image_prompts(prompts)
    else:
        write_questions(prompts, Path(name))
    rows, in_our_order = json.loads(prompts.read_text()), scratch / "ordered.json"
    in_our_order.write_text(json.dumps([rows[prompt_at(SEED, step, STEPS)] for step in range(STEPS)]))
    model = {"model": path, "tokenizer": path, "dtype": "float32", "engine": "vllm" if with_vllm else "builtin"}
    if setting is None:
        tried = time_trl(in_our_order, shape, model, 1 + ON_GPU, TRL_SETTINGS)
        setting = int(min(tried, key=lambda step: step["step_time"])["setting"])
    where = "hardware.gpus_per_node=1" if ON_GPU else "hardware.processes=1"
    words = f"runs_dir={scratch} {where} model.dtype=float32 train.gradient_checkpointing=false dataset.eval_size=0"
    words += f" rollout.engine={model['engine']} seed={SEED}"
    words += f" rollout.min_completion_length={shape.completion * shape.at_full_length}"
    if name == IMAGE:  # with its 17 tiles an image, one step of TRL's would take ten minutes
        words += " +model.image_processor_kwargs.do_image_splitting=false"
    before = psutil.cpu_times()
    with mock.patch.dict(os.environ, BENCHMARK_TURNS=str(scratch / "turns")), ThreadPoolExecutor() as beside:
        timing = beside.submit(time_trl, in_our_order, shape, model, STEPS, [TRL_SETTINGS[setting]])
        ours = median_of(run(grpo(path, prompts, shape.group, shape.completion, STEPS), words)[1][1:])
        [theirs] = timing.result()
    show("rl-launch", ours, shape)
    spent = {kind: now - then for kind, now, then in zip(before._fields, psutil.cpu_times(), before, strict=True)}
    if (stolen := spent.get("steal", 0) / sum(spent.values())) > 0.02:
        print(f"  Other virtual machines took {stolen:.0%} of the CPU time, so these times are noisy.")
    print(
        f"  {theirs['step_time'] / ours['step_time']:.2f} times as fast as TRL, "
        f"in {ours['peak_memory_gb'] / theirs['peak_memory_gb']:.2f} of its memory.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[*SHAPES], help="sql, maths, image, or a file of GSM8K's rows")
    parser.add_argument("--trl-setting", type=int, choices=range(len(TRL_SETTINGS)), help="an index of TRL_SETTINGS")
    parser.add_argument("--vllm", action="store_true", help="generate with vLLM on both sides")
    given = parser.parse_args()
    os.environ |= QUIET_AND_QUICK | {"OMP_NUM_THREADS": str(psutil.cpu_count(logical=False))}
    for name in given.cases:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), given.trl_setting, with_vllm=given.vllm)
