"""Runs that cannot learn save and fail, and a run that collapses keeps its best checkpoint."""

import json

import pytest

from algorithms.runtime.futility import Futile
from algorithms.system.run_folder import checkpoints_in, saved_step
from tests.support import column, history

PATIENT = "train.max_steps=8", "train.eval_steps=0", "train.max_steps_without_signal=3"


@pytest.mark.parametrize("algo", ["grpo", "ppo", "trl_grpo"])
def test_a_run_whose_rewards_never_differ_saves_and_fails(train, reward_file, tmp_path, algo):
    with pytest.raises(Futile, match="Stopped at step 3: there has been no learning signal"):
        train(*PATIENT, f"algo={algo}", reward_file("return [1.0] * len(completions)"), name="run")
    assert saved_step(tmp_path / "run") == 3


def test_one_step_with_a_signal_lets_a_run_go_on(train, reward_file):
    once = reward_file("return [random.random() * (trainer_state.global_step == 1) for _ in range(len(completions))]")
    assert history(train(*PATIENT, once))[-1]["step"] == 8


def test_a_run_without_a_signal_goes_on_if_it_is_told_to(train, reward_file):
    flat = reward_file("return [0.0] * len(completions)")
    assert history(train(*PATIENT[:2], flat, "train.max_steps_without_signal=null"))[-1]["step"] == 8


def test_a_run_whose_completions_are_all_masked_saves_and_fails(train, tmp_path):
    with pytest.raises(Futile, match=r"every completion so far was cut off.*mask_truncated_completions=false"):
        train("algo=dapo", "rollout.min_completion_length=8", "train.max_steps=9", name="run")
    assert saved_step(tmp_path / "run") == 5


def test_first_rollouts_that_a_derived_limit_cuts_off_stop_the_run(train, inputs, tmp_path):
    open_limit = [word for word in inputs if not word.startswith(("rollout.", "train.max_steps", "algo."))]
    words = *open_limit, "rollout.max_total_length=40", "rollout.min_completion_length=40", "train.max_steps=3"
    with pytest.raises(Futile, match=r"Stopped at step 2: 100% of the first completions were cut off"):
        train(*words, name="run", alone=True)
    assert saved_step(tmp_path / "run") == 2
    with pytest.raises(Futile):  # also when it is started again
        train(*words, name="run", alone=True)
    assert history(train(*words, "rollout.max_completion_length=1024", name="run", alone=True))[-1]["step"] == 3


def test_the_best_checkpoint_is_kept_without_being_asked_for(train, reward_file):
    peaks = reward_file(
        "return [random.random() - 9 * abs(trainer_state.global_step - 2) for _ in range(len(completions))]"
    )
    run = train(peaks, "train.eval_steps=1", "train.save_steps=1", "train.save_total_limit=2")
    assert [checkpoint.name for checkpoint in checkpoints_in(run)] == ["checkpoint-2", "checkpoint-5", "checkpoint-6"]
    assert json.loads((run / "trainer_state.json").read_text())["best_metric"] == max(column(run, "eval_reward"))
