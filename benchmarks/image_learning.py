"""Whether SmolVLM learns to count dots by looking: `experiment=dots` over three seeds, and with its images shuffled.

    python -m benchmarks.image_learning [OVERRIDES]

The control has the same rows, but each training row shows another row's image. Each model's held-out reward is given
with the rows' own images, and as the mean over all ways to shuffle those.
"""

import json
import random
import statistics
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


def blind_reward(run: Path, step: int, golds: list[str]) -> float:
    """The held-out reward if each row showed any row's image. All ask one question, so the image decides the answer."""
    rows = map(json.loads, (run / "eval_completions.jsonl").read_text().splitlines())
    answers = [row["metrics"]["final_answer"] for row in rows if row["step"] == step]
    return statistics.fmean(answer == gold for answer in answers for gold in golds)


def show(label: str, runs: list[Path], golds: list[str]) -> None:
    rewards = [[entry["eval_reward"] for entry in history(run) if "eval_reward" in entry] for run in runs]
    before = [found[0] for found in rewards]
    after = [found[-1] for found in rewards]
    each = ", ".join(f"{value:.3f}" for value in after)
    print(f"{label}: {mean_and_spread(before)} -> {mean_and_spread(after)} ({each})", flush=True)
    blind = ([blind_reward(run, history(run)[at]["step"], golds) for run in runs] for at in (0, -1))
    print(f"  with the held-out images shuffled: {' -> '.join(map(mean_and_spread, blind))}", flush=True)


if __name__ == "__main__":
    settings = ["experiment=dots", *sys.argv[1:]]
    looking = train_seeds(settings)
    run = Run(looking[0].resolve())
    data = Splits.read(run.shared / run.record.examples)
    golds = [str(example.columns["answer"]) for example in data.held_out]
    show("Trained on its own images", looking, golds)
    show("Trained on shuffled images", train_seeds([*settings, *write_shuffled(data)]), golds)
