"""Time planning and submitting a sweep of the default run, and `launch status` over it, at 100 and 1,000 points.

The jobs go to the cluster that sbatch reaches. They are submitted on hold, so none runs, and are cancelled afterwards.

    python -m benchmarks.sweep_scale
"""

import subprocess
import tempfile
import time

from benchmarks.workload import LAUNCH


def seconds(*words: str) -> float:
    start = time.perf_counter()
    subprocess.run([*LAUNCH, *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds("plan", "hardware=local")  # fills the caches
    for points in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            here = f"runs_dir={folder}"
            sweep = ["-m", f"seed=range({points // 10})", "train.learning_rate=range(1e-5,1.05e-4,1e-5)", "name=scale"]
            sweep += ["hardware=slurm", "hardware.processes=1", "+hardware.sbatch.hold=true", here]
            try:
                first, status, again = seconds(*sweep), seconds("status", here), seconds(*sweep)
            finally:
                seconds("cancel", "scale", here)
            print(
                f"{points} points: plan and submit {first:.1f} s, status {status:.2f} s, the same again {again:.1f} s"
            )
