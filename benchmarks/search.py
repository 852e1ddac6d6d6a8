"""A 12-trial search of the learning rate against the full grid of 12 rates over the same range.

`tiny` is the tests' random Llama, which learns to echo its prompt's letter: too high a rate settles on one letter for
all prompts. `demo` is the demo, on SmolLM2. The grid is trained for
each seed. Each search has a training seed, a sampler seed and a runs_dir of its own, so it reuses nothing.

    python -m benchmarks.search tiny|demo [SEEDS] [FOLDER]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workload import LAUNCH
from tests.support import merged
from tests.tiny import save_tiny_model

TRIALS = 12
ECHO = """
def echo(completions, letter, **_):
    return [min(answer[-1]["content"].count(wanted) / 4, 1) for answer, wanted in zip(completions, letter)]
"""


def task(name: str, folder: Path) -> tuple[list[str], float, float]:
    """Its overrides, and the range of rates: from one that learns nothing to one that wrecks the model."""
    if name == "demo":
        return ["dataset.eval_size=16", "search.min_steps=4"], 1e-5, 1e-1
    if not (folder / "model").exists():
        save_tiny_model(folder / "model")
    for split, copies in (("train", 8), ("eval", 1)):
        (folder / f"{split}.csv").write_text("prompt,letter\n" + "".join(f"{c},{c}\n" for c in "abcd") * copies)
    (folder / "echo.py").write_text(ECHO)
    words = (
        f"dataset=custom model.path={folder}/model dataset.path={folder}/train.csv dataset.eval_path={folder}/eval.csv "
        f"reward.function={folder}/echo.py:echo model.lora.r=0 algo.num_generations=16 train.prompts_per_step=4 "
        "rollout.max_completion_length=4 train.max_steps=100 train.eval_steps=100% "
        "eval.temperature=1 eval.num_samples=32 dataset.allow_overlap=true"
    )
    return words.split(), 1e-5, 1.0


def sweep(runs_dir: Path, *words: str) -> list[dict[str, Any]]:
    """Its runs, the best first. A run may diverge and fail."""
    where = f"runs_dir={runs_dir}"
    subprocess.run(
        [*LAUNCH, "-m", *merged(list(words), ["hardware=local", "hardware.runs_per_job=1", where])], capture_output=True
    )
    return json.loads(subprocess.check_output([*LAUNCH, "compare", where, "--json", "--by", "eval_reward"]))


def main(name: str, seeds: int, folder: Path) -> None:
    words, low, high = task(name, folder)
    plain = [word for word in words if not word.startswith("search.")]
    rates = [f"{low * (high / low) ** (step / (TRIALS - 1)):.3g}" for step in range(TRIALS)]
    bests: dict[str, list[float]] = {"grid": [], "search": []}
    steps: dict[str, int] = dict.fromkeys(bests, 0)
    for seed in range(seeds):
        interval = f"train.learning_rate=tag(log, interval({low}, {high}))"
        ways = {
            "search": merged(words, [interval, f"search.trials={TRIALS}", f"search.seed={seed}"]),
            "grid": merged(plain, [f"train.learning_rate={','.join(rates)}"]),
        }
        for way, overrides in ways.items():
            runs = sweep(folder / f"{way}-{seed}", *overrides, f"seed={seed}")
            best = next(run for run in runs if run["state"] == "completed")
            bests[way].append(best["score"])
            steps[way] += (spent := sum(run["step"] for run in runs))
            rate = best["settings"]["train.learning_rate"]
            print(
                f"seed {seed}, {way}: {best['score']:.3f} at {rate:g}, in {spent} steps of {len(runs)} runs", flush=True
            )
    for way, scores in bests.items():
        spread = f" ± {statistics.stdev(scores):.3f}" if seeds > 1 else ""
        print(f"{way}: best held-out reward {statistics.fmean(scores):.3f}{spread}")
    print(f"The searches took {steps['search'] / steps['grid']:.0%} of the grids' steps.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[3] if sys.argv[3:] else scratch).absolute()
        kept.mkdir(exist_ok=True)
        main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 3, kept)
