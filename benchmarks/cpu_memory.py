"""The plan's memory estimate against the measured peak of a rank's process, on CPUs.

    python -m benchmarks.cpu_memory [PATTERN...]      # such as smol-* or *-lora-1-*

Runs are kept, so after a change to the estimate alone nothing trains again. Remove runs/memory to measure anew.
"""

import fnmatch
import itertools
import shutil
import sys
from pathlib import Path

from benchmarks.workload import SMOL, grpo, run, write_prompts

RUNS = Path("runs/memory")
MODELS = {"smol": SMOL, "gpt2": "openai-community/gpt2", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
PROMPTS = {"short": 96, "long": 768}
TOO_LARGE = "granite-full-2-*"  # for 24 GB


def measure(model: str, trained: str, ranks: int, length: str) -> None:
    name = f"{model}-{trained}-{ranks}-{length}"
    if fnmatch.fnmatch(name, TOO_LARGE) or not any(fnmatch.fnmatch(name, wanted) for wanted in sys.argv[1:] or "*"):
        return
    prompts = write_prompts(RUNS / f"{model}-{length}.json", MODELS[model], PROMPTS[length], rows=2)
    settings = f"runs_dir={RUNS} name={name} hardware.processes={ranks} seed={ranks} hardware.check_memory=false"
    if trained == "full":  # Adam's state for all of Granite would not fit
        settings += " model.lora.r=0" + " train.optim=sgd algo.beta=0" * (model == "granite")
    plan, log = run(grpo(MODELS[model], prompts, group=4, completion=8, steps=2), settings)
    for saved in [*(RUNS / plan["id"]).glob("checkpoint-*"), *(RUNS / plan["id"]).glob("final")]:
        shutil.rmtree(saved)
    estimate, peak = plan["memory"]["total_gb"], log[-1]["peak_memory_gb"]
    print(f"{name:<22} estimated {estimate:5.2f} GB, measured {peak:5.2f}, {estimate / peak - 1:+.0%}", flush=True)


if __name__ == "__main__":
    for case in itertools.product(MODELS, ("lora", "full"), (1, 2), PROMPTS):
        measure(*case)
