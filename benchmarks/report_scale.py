"""Time `launch report` on 100 made-up runs of 10,000 logged steps, each with 30 metrics and 80,000 completions.

python -m benchmarks.report_scale
"""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.workload import LAUNCH
from tests.made_up_runs import learning, make_runs, write_completions

STEPS = 10_000
MORE = [
    *("loss", "grad_norm", "learning_rate", "entropy", "updates", "num_tokens", "epoch", "peak_memory_gb"),
    *("reward_std", "frac_reward_zero_std", "rewards/accuracy/mean", "rewards/accuracy/std"),
    *(f"completions/{name}" for name in ("clipped_ratio", "mean_length", "min_length", "max_length")),
    *(f"completions/{name}_terminated_length" for name in ("mean", "min", "max")),
    *(f"clip_ratio/{name}" for name in ("low_mean", "low_min", "high_mean", "high_max", "region_mean")),
    "time/reward",
]


def main(scratch: Path) -> None:
    rates = ",".join(f"{10 ** (-6 + step / 6):.3g}" for step in range(20))
    sweep = f"train.learning_rate={rates}", "seed=range(5)"
    first, *others = make_runs(scratch, *sweep, log=lambda config: learning(config, STEPS, MORE), gpus=8)
    write_completions(first, STEPS, [f"Let me think. {'Two and two make four. ' * 10}{n}" for n in range(8)])
    for run in others:
        (run.folder / "completions.jsonl").hardlink_to(first.folder / "completions.jsonl")
    print(f"{sum(file.stat().st_size for file in scratch.glob('*/trainer_state.json')) / 1e9:.2f} GB of logs")
    for words in (["report", "-o", str(scratch / "report.html")], ["compare"], ["status"]):
        start = time.monotonic()
        subprocess.run([*LAUNCH, *words, f"runs_dir={scratch}"], check=True, stdout=subprocess.DEVNULL)
        print(f"launch {words[0]}: {time.monotonic() - start:.1f} s")
    print(f"The report has {(scratch / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
