"""Planning a million rows: the first time, and again with another learning rate.

python -m benchmarks.large_dataset [ROWS]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workload import LAUNCH


def plan(label: str, *words: str) -> None:
    start = time.monotonic()
    process = subprocess.Popen([*LAUNCH, "plan", "hardware=local", "dataset=custom", *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    seconds = time.monotonic() - start
    print(
        f"{label}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} of CPU; {usage.ru_maxrss / 2**20:.2f} GB",
        flush=True,
    )


def main(scratch: Path, rows: int) -> None:
    os.environ["RL_LAUNCH_CACHE"] = str(scratch / "cache")
    for count in (100, rows):
        with (scratch / "rows.csv").open("w") as file:
            file.write("question,answer\n")
            file.writelines(f"What is {number} plus {number % 97}?,{number + number % 97}\n" for number in range(count))
        words = [f"dataset.path={scratch / 'rows.csv'}", "reward=accuracy", "dataset.eval_size=0.01"]
        plan(f"{count:,} rows", *words)
    plan("again", *words, "train.learning_rate=1e-5")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
