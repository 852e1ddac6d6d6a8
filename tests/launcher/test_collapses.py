"""`train.on_collapse`, with a reward that is scripted to collapse after step 23 unless the rate is lowered."""

import json

import numpy as np
import pytest

from algorithms.health.collapse import find_collapse
from algorithms.run_state import RunState
from algorithms.runtime.collapse_watch import MIN_STEPS
from launcher.results.history import read_history
from tests.support import column, history, launch, merged, outcome_of, rows

ROLLING_BACK = ["train.on_collapse=roll_back", "hardware.processes=2"]


@pytest.fixture(scope="module")
def inputs(inputs):
    [reward] = [word.replace("share_of_a", "collapsing") for word in inputs if word.startswith("reward.")]
    small = ["train.eval_steps=100%", "rollout.max_completion_length=3", "train.prompts_per_step=2"]
    return merged(inputs, [reward, "train.max_steps=32", *small])


def has_a_live_alarm(rewards):
    return any(find_collapse(rewards[:end]) for end in range(MIN_STEPS, len(rewards) + 1))


@pytest.mark.processes
def test_by_default_it_goes_on_and_status_gives_a_branch_command_that_works_after_cleaning(project):
    project.launch("name=trunk")
    run = project.run
    command = f"launch branch {run.name} --checkpoint 20 train.learning_rate=0.0015"
    assert command in launch("status").out
    assert "the last healthy one" in launch("clean", "--yes").out
    assert launch(*command.split()[1:]).code == 0
    assert project.statuses()[1]["reward"] >= 1


@pytest.mark.processes
def test_stop_saves_the_hours_and_the_same_command_does_not_queue_again(project):
    words = ["train.on_collapse=stop"]
    assert "--checkpoint 20" in project.launch(*words, code=1).err
    assert 23 < project.status()["step"] < 28
    assert "not resumed, because its reward has collapsed" in project.launch(*words, code=1).out
    assert launch("resume", project.run.name, "train.on_collapse=continue").code == 0


@pytest.mark.processes
def test_a_roll_back_halves_the_rate_takes_other_prompts_and_keeps_the_abandoned_steps(uninterrupted, tmp_path):
    run = uninterrupted(*ROLLING_BACK)
    assert column(run, "learning_rate") == [0.003] * 20 + [0.0015] * 12
    assert min(column(run, "reward")) >= 1
    abandoned = rows(run / "abandoned" / "1" / "completions.jsonl")
    again = [row for row in rows(run / "completions.jsonl") if row["step"] > 20]
    assert abandoned[0]["step"] == again[0]["step"] == 21
    assert [row["source"] for row in abandoned] != [row["source"] for row in again[: len(abandoned)]]
    assert history(run / "abandoned" / "1")[-1]["reward"] < 0.1
    assert "step 24" in launch("show", run, "--abandoned", 1, "--step", 24).out
    assert "rolled back" in launch("compare", run).out
    launch("compare", run, "-o", tmp_path / "table.md")
    assert "1 rolled back" in (tmp_path / "table.md").read_text()


@pytest.mark.processes
def test_kills_before_during_and_after_a_roll_back_change_nothing(project, uninterrupted):
    often = ["train.save_steps=1", "train.save_total_limit=1"]
    for action, step in (("die", 23), ("die while rolling back", 23), ("die", 22)):
        project.script(action, step, rank=1)
        project.launch(*ROLLING_BACK, *often, code=1)
    project.launch(*ROLLING_BACK, *often)
    assert outcome_of(project.run) == outcome_of(uninterrupted(*ROLLING_BACK))
    assert [path.name for path in (project.run / "abandoned").iterdir()] == ["1"]


@pytest.mark.processes
def test_it_rolls_back_a_bounded_number_of_times_and_then_stops(project, monkeypatch):
    monkeypatch.setenv("SAFE_RATE", "0")
    result = project.launch(ROLLING_BACK[0], "train.max_rollbacks=2", code=1)
    assert "train.learning_rate=0.000375" in result.err
    assert project.status()["rollbacks"] == 2


def test_noise_raises_no_live_alarm_and_a_collapse_is_seen_soon():
    draws = [np.random.default_rng(seed) for seed in range(30)]
    rising = np.linspace(0.1, 0.8, 100)
    for completions in (8, 64):
        assert not any(has_a_live_alarm(draw.binomial(completions, rising) / completions) for draw in draws)
    assert all(find_collapse(draw.binomial(64, [*rising, *[0.02] * 12]) / 64) for draw in draws)


@pytest.mark.parametrize(("mean", "prompts"), [(0.05, 8), (0.1, 4), (0.3, 4)])
def test_a_sparse_reward_on_prompts_of_unequal_difficulty_raises_no_live_alarm(mean, prompts):
    for draw in map(np.random.default_rng, range(10)):
        assert not has_a_live_alarm(draw.binomial(8, draw.beta(mean, 1 - mean, (200, prompts))).mean(1) / 8)


@pytest.mark.processes
def test_a_second_collapse_pins_a_later_checkpoint(project, reward_file):
    twice = reward_file(
        "step = trainer_state.global_step\n"
        "    return [(not (12 <= step < 16 or step >= 45)) + random.random() / 100 for _ in completions]"
    )
    project.launch(twice, "train.max_steps=52")
    assert "--checkpoint 40" in launch("status").out


@pytest.mark.processes
def test_a_branch_of_a_run_that_rolled_back_takes_the_rate_that_is_typed(uninterrupted):
    run = uninterrupted(*ROLLING_BACK)

    def branch(*words):
        return launch("branch", run, "--checkpoint", 30, "--plan", "--json", *words).json[0]

    typed = branch("train.learning_rate=0.003")
    assert typed["branch"]["changes"] == ["train.learning_rate: 0.0015, after roll-backs -> 0.003"]
    assert typed["id"] != branch()["id"]


@pytest.mark.processes
def test_a_roll_back_keeps_the_checkpoint_that_was_best_where_it_returns(uninterrupted):
    saved = RunState.read(uninterrupted(*ROLLING_BACK) / "checkpoint-30", 32)
    assert set(map(int, saved.bests_at_fallbacks)) == set(saved.fallbacks)
    saved.bests_at_fallbacks["20"] = 11
    assert 11 in saved.steps_to_keep


def test_published_logs_raise_no_alarm(shared_data):
    files = sorted(shared_data.glob("configs/trainer_state/grpo_*/trainer_state.json"))
    assert len(files) == 3
    for file in files:
        assert not has_a_live_alarm(read_history(file).series["reward"].values)
        [found] = launch("compare", "--json", file).json
        assert "hacked" not in json.dumps(found["diagnosis"])


@pytest.mark.parametrize("algo", ["sft", "trl_grpo"])
def test_a_choice_that_could_do_nothing_is_refused(project, algo):
    assert "train.on_collapse" in project.launch("plan", f"algo={algo}", "train.on_collapse=roll_back", code=2).err
