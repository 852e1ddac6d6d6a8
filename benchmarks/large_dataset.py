"""Planning a million rows: the first time, and again with another learning rate. Or 200 images, and then 2,000.

python -m benchmarks.large_dataset [ROWS | images]
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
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


def with_images(scratch: Path) -> None:
    """Plan on a parquet file with the bytes of an image of 512 by 512 random pixels in each row, 0.8 MB."""
    os.environ["RL_LAUNCH_CACHE"] = str(scratch / "cache")
    for count in (200, 2000):
        file = scratch / f"{count}.parquet"
        with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts from its parent's
            apart.submit(write_images, file, count).result()
        plan(f"{count:,} images", f"dataset.path={file}", "model=smolvlm256m", "reward=accuracy")


def write_images(file: Path, count: int) -> None:
    import pyarrow
    import pyarrow.parquet
    from PIL import Image

    from algorithms.images.store import as_png

    pictures = (Image.frombytes("RGB", (512, 512), os.urandom(3 * 512**2)) for _ in range(count))
    rows = [{"question": "What is it?", "answer": "noise", "image": {"bytes": as_png(one)}} for one in pictures]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=100)  # as `datasets` cuts them


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1:] == ["images"]:
            with_images(Path(folder))
        else:
            main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
