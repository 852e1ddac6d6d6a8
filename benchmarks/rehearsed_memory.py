"""The plan's memory estimate against the rehearsed peak, for the main job and each shipped experiment on GPUs.

    python -m benchmarks.rehearsed_memory [WORD...]

Each is tried with LoRA and fully trained, and the main job also offloaded. With words, only the cases that have them
all. It prints a Markdown table, and exits with 1 if an estimate is over 15% above its rehearsal or over 3% below.
"""

import itertools
import sys
import time
from collections.abc import Iterator

from algorithms.config.model import LoraConfig
from launcher import ROOT
from launcher.config.composition import Composer
from launcher.config.points import expand
from launcher.execution.rehearsing import rehearse
from launcher.planning.planner import Planner
from launcher.planning.slurm.placement import GB
from rewards.errors import InputError

LOWEST, HIGHEST = 0.97, 1.15
MAIN_JOB = "algo=grpo model=qwen7b"
FOR_CPUS = ("dots", "treasure", "warehouse")
EXPERIMENTS = sorted(file for file in (ROOT / "conf" / "experiment").glob("*.yaml") if file.stem not in FOR_CPUS)
JOBS = [
    *(f"{MAIN_JOB} hardware={preset}" for preset in ("a100x8", "h100x1 hardware.offload_optimizer=true")),
    "algo=grpo model=qwen3_5_4b hardware=h100x8",
    "algo=grpo model=qwen3_5_9b hardware=h100x8",
    *(f"experiment={file.stem}" + " hardware=h100x8" * ("/hardware" not in file.read_text()) for file in EXPERIMENTS),
]


def cases() -> Iterator[list[str]]:
    for job, rank in itertools.product(JOBS, (16, 0)):
        plain = [f"model.lora.alpha={LoraConfig().alpha}", "model.lora.target_modules=null"] * (not rank)
        yield [*job.split(), f"model.lora.r={rank}", *plain]


def compare(planner: Planner, words: list[str]) -> tuple[str, float | None]:
    """A row's last cells, and the ratio of plan to rehearsal. A run that the plan refuses has none."""
    try:
        plan = planner.plan(*expand(Composer(), words, multirun=False))
    except InputError as refusal:
        return f"refused: {str(refusal).partition('. ')[0]} | | | |", None
    start, rehearsal, planned = time.monotonic(), rehearse(plan), plan.workload.total / GB
    if rehearsal.peak_gb is None:
        raise SystemExit(f"{' '.join(words)} cannot be rehearsed: {rehearsal.problem}")
    ratio = planned / rehearsal.peak_gb
    cells = f"{planned:.1f} | {rehearsal.peak_gb:.1f} | {ratio:.3f} | {rehearsal.peak_phase}"
    return f"{cells} | {time.monotonic() - start:.0f}", ratio


def main(wanted: list[str]) -> int:
    print("| Run | Plan, GB | Rehearsed, GB | Ratio | Peak in | Seconds |\n|---|---|---|---|---|---|")
    planner, ratios = Planner(), []
    for words in cases():
        if set(wanted) <= set(words):
            cells, ratio = compare(planner, words)
            print(f"| `{' '.join(words)}` | {cells} |", flush=True)
            ratios += filter(None, [ratio])
    if not ratios:
        raise SystemExit("No case with these words was rehearsed.")
    print(f"\n{len(ratios)} runs: the plan is {min(ratios):.3f} to {max(ratios):.3f} times the rehearsed peak.")
    return int(min(ratios) < LOWEST or max(ratios) > HIGHEST)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
