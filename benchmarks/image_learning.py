"""Whether SmolVLM learns to count dots by looking: `experiment=dots` over three seeds, and with its images shuffled.

    python -m benchmarks.image_learning [OVERRIDES]

The control has the same rows, but each training row shows another row's image. Its held-out rows keep their own.
"""

import json
import random
import sys
from pathlib import Path

from algorithms.data.stored import Splits
from algorithms.images.marks import marks_in
from benchmarks.learning import RUNS, history, mean_and_spread, train_seeds
from launcher.runs.run import Run

SHUFFLED = RUNS / "shuffled-dots"


def write_shuffled(data: Splits) -> list[str]:
    """Write a run's rows as files, with the training rows' images shuffled. Returns the overrides that read them."""
    SHUFFLED.mkdir(exist_ok=True)
    for split, examples in (("train", list(data.train)), ("held-out", list(data.held_out))):
        names = []
        for example in examples:
            assert example.images
            [mark] = marks_in(example.columns["image"])
            names.append(f"{mark.digest}.png")
            example.images.open(mark.digest).save(SHUFFLED / names[-1])
        if split == "train":
            random.Random(0).shuffle(names)
        rows = [example.columns | {"image": name} for example, name in zip(examples, names, strict=True)]
        (SHUFFLED / f"{split}.json").write_text(json.dumps(rows))
    return [f"dataset.path={SHUFFLED}/train.json", f"dataset.eval_path={SHUFFLED}/held-out.json"]


def show(label: str, runs: list[Path]) -> None:
    rewards = [[entry["eval_reward"] for entry in history(run) if "eval_reward" in entry] for run in runs]
    before = [found[0] for found in rewards]
    after = [found[-1] for found in rewards]
    each = ", ".join(f"{value:.3f}" for value in after)
    print(f"{label}: {mean_and_spread(before)} -> {mean_and_spread(after)} ({each})", flush=True)


if __name__ == "__main__":
    settings = ["experiment=dots", *sys.argv[1:]]
    looking = train_seeds(settings)
    show("Its own images", looking)
    run = Run(looking[0].resolve())
    files = write_shuffled(Splits.read(run.shared / run.record.examples))
    show("Shuffled images", train_seeds([*settings, *files]))
