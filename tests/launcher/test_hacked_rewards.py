"""A hacked reward is named, and `launch score RUN` tries another on the run's completions."""

import json

import numpy as np
import pytest

from tests.made_up_runs import make_runs
from tests.support import launch, rows

REWARDS = """
def proxy(completions, **_):
    return [completion[-1]["content"].count("a") / 8 for completion in completions]

def truth(completions, **_):
    return [len(set(completion[-1]["content"])) / 8 for completion in completions]

def echo(completions, letter, **_):
    return [float(wanted in completion[-1]["content"]) for completion, wanted in zip(completions, letter)]
"""


@pytest.mark.processes
def test_a_planted_hack_is_named_and_another_reward_is_tried_on_its_completions(project):
    (project.folder / "own.py").write_text(REWARDS)
    (project.folder / "rows.csv").write_text("prompt,letter\n" + "".join(f"{c} {c},{c}\n" for c in "bcdefghijk"))
    watched = ["+reward.components.truth._target_=own.py:truth", "+reward.components.truth.weight=0"]
    quick = ["train.max_steps=24", "train.learning_rate=0.02", "algo.num_generations=8"]
    project.launch("dataset.path=rows.csv", "reward.function=own.py:proxy", *watched, *quick, "name=hack")
    first = project.status()["diagnosis"][0]
    assert first["label"] == "reward hacked"
    assert "rewards/truth/mean fell" in first["evidence"]
    assert "For example: 'aaaaaaaa' (reward 1, truth 0.125)" in first["evidence"]

    assert "agree on every completion" in launch("score", "hack").out
    other = ["hack", "reward.function=own.py:echo"]
    scored = [json.loads(line) for line in launch("score", *other, "--json").out.splitlines()]
    logged = rows(project.run / "completions.jsonl")
    assert [one["reward"] for one in scored] == [row["prompt"][0]["content"][0] in row["completion"] for row in logged]
    assert "Where they disagree most" in launch("score", *other).out
    assert "Only reward settings" in launch("score", "hack", "train.max_steps=3").err


def labels_of(tmp_path, texts=None, **columns):
    """The diagnosis of a made-up run whose reward rises. Each column goes from its first value to its second."""
    draw = np.random.default_rng(0)
    noisy = {name: np.linspace(*ends, 80) + draw.normal(0, 0.02, 80) for name, ends in (columns | RISING).items()}
    log = [{"step": at + 1} | {name: float(values[at]) for name, values in noisy.items()} for at in range(80)]
    [run] = make_runs(tmp_path, log=lambda _: log)
    lines = ({"step": 80, "source": "", "prompt": str(at), "completion": text, "reward": 1} for at, text in texts or ())
    (run.folder / "completions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return [one["label"] for one in launch("status", "--json", f"runs_dir={tmp_path}").json[0]["diagnosis"]]


RISING = {"reward": (0.2, 0.8)}


@pytest.mark.parametrize("name", ["eval_reward", "eval_far/reward", "execution_accuracy", "eval_gsm/pass@4"])
def test_a_measure_of_quality_that_falls_is_a_hack(tmp_path, name):
    assert labels_of(tmp_path, **{name: (0.6, 0.1)}) == ["reward hacked"]


@pytest.mark.parametrize(
    "columns",
    [
        {"accuracy": (0.6, 0.52)},
        *({name: (0.6, 0.1)} for name in ("rewards/length/mean", "eval_reward/ci_low", "rewards/incorrect/mean")),
    ],
)
def test_a_small_fall_or_one_of_something_else_is_none(tmp_path, columns):
    assert labels_of(tmp_path, **columns) == ["reward rose"]


@pytest.mark.parametrize(
    ("prompts", "columns", "label"), [(8, {}, "hacked"), (2, {}, "rose"), (8, {"accuracy": (0.9, 1)}, "rose")]
)
def test_one_text_for_many_prompts_is_a_hack_unless_it_is_right(tmp_path, prompts, columns, label):
    assert labels_of(tmp_path, [(at % prompts, "Yes!") for at in range(16)], **columns) == [f"reward {label}"]
