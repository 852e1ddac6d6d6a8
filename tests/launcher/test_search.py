"""Searches on this machine. tests/cluster has the controller."""

import shlex
import signal
from pathlib import Path

import pytest
from optuna.samplers import RandomSampler

from launcher.config.composition import Composer
from launcher.config.search import SearchConfig
from launcher.runs.search_record import searches_in
from launcher.runs.store import Store
from launcher.search.conductor import Conductor
from launcher.search.space import Space
from launcher.trials.study import Study
from tests.support import column, history, launch, outcome_of

pytestmark = pytest.mark.processes

RATES = "train.learning_rate=tag(log, interval(1e-4, 1e-2))"


@pytest.fixture(scope="module")
def inputs(inputs):
    """One trial at a time, so that it is known which reaches a rung first."""
    return [*inputs, "hardware.runs_per_job=1"]


@pytest.fixture
def by_level(project, tmp_path):
    """Search over a number that becomes the reward, so that the best trial is known."""
    (tmp_path / "level.py").write_text("def level(completions, level, **_):\n    return [level] * len(completions)\n")
    part = "+reward.components.level"
    fixed = ["reward.function=null", f"{part}._target_={tmp_path}/level.py:level", "hardware=local", "-m", "name=s"]

    def search(values, *words, code=0):
        return project.launch(*fixed, f"{part}.args.level={values}", "search.min_steps=2", *words, code=code)

    return search


def trials(project):
    return [
        (float(*status["swept"].values()), status["state"], status["step"])
        for status in sorted(project.statuses(), key=lambda s: int(s["name"][2:]))
    ]


def test_weak_trials_stop_at_a_checkpoint_and_the_best_command_finds_its_run(project, by_level):
    said = by_level("1,2,3,4", "search.trials=9", "train.logging_steps=5").out
    found = trials(project)
    assert sorted(level for level, *_ in found) == [1, 2, 3, 4]
    for place, (level, state, step) in enumerate(found):  # of fewer than six, only the best goes on
        assert (state, step) == (("completed", 6) if level == max(found[: place + 1])[0] else ("cancelled", 2))
    stopped = next(Path(status["dir"]) for status in project.statuses() if status["state"] == "cancelled")
    assert (stopped / "checkpoint-2").is_dir()
    assert {"reward", "eval_reward"} <= history(stopped)[-1].keys()

    command = shlex.split(said.splitlines()[-1])
    assert "+reward.components.level.args.level=4" in command
    assert "already completed" in launch(*command[1:]).out
    assert said.splitlines()[-1] in launch("status", "s").out
    assert "Trial" not in by_level("1,2,3,4", "search.trials=9", "train.logging_steps=5").out
    assert "is a search" in launch("resume", "s").err


def test_a_stopped_trial_resumes_to_what_it_would_have_been(project):
    objective = "search.objective=-reward"  # so that the trials that learn are stopped
    project.launch(
        "-m", "hardware=local", "train.learning_rate=0,0.01", "search.trials=2", "search.min_steps=3", objective
    )
    [stopped] = [status for status in project.statuses() if status["state"] == "cancelled"]
    assert "other trials of its search did better" in stopped["detail"]
    assert launch("resume", stopped["id"]).code == 0
    project.launch("hardware=local", "train.learning_rate=0.01", "runs_dir=alone")
    assert outcome_of(Path(stopped["dir"])) == outcome_of(project.folder / "alone" / stopped["id"])


def test_ctrl_c_ends_the_search_and_the_same_command_goes_on_with_more_trials(project):
    words = ["-m", "hardware=local", RATES, "search.reduction_factor=1"]
    project.script("pause until signalled", step=2)
    process = project.start(*words, "search.trials=2")
    project.wait_until_paused()
    assert ": running." in project.launch(*words, "search.trials=2").out
    process.send_signal(signal.SIGINT)
    assert process.wait() == 1
    assert ": interrupted." in process.stdout.read()
    first = project.run
    assert "3 of 3 trials: 3 completed" in project.launch(*words, "search.trials=3").out
    assert len(project.statuses()) == 3
    assert column(first, "step") == list(range(7))


@pytest.mark.parametrize("where", ["_plan", "_publish"])
def test_a_death_between_two_steps_of_a_round_loses_and_repeats_nothing(project, by_level, monkeypatch, where):
    real = getattr(Conductor, where)

    def die(*arguments, **keywords):
        real(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Conductor, where, die)
        by_level("interval(0, 1)", "search.trials=2", code=130)
    assert "2 of 2 trials" in by_level("interval(0, 1)", "search.trials=2").out
    assert [status["starts"] for status in project.statuses()] == [1, 1]


def test_a_search_whose_first_trials_all_fail_spends_no_more(project, reward_file):
    crash = reward_file("return [1 / (trainer_state.global_step < 1) * len(c) for c in completions]")
    said = project.launch("-m", "hardware=local", RATES, "search.trials=9", crash, code=1).out
    assert "failed. 3 of 9 trials: 3 unfinished" in said


def test_a_draw_that_the_plan_refuses_costs_no_run_and_ends_nothing(project):
    values = "train.eval_steps=1,1.5,2"  # its extremes are valid
    said = project.launch("-m", "hardware=local", values, "search.trials=3", "train.max_steps=1").out
    assert "is refused: train.eval_steps=1.5 is not an interval" in said
    assert "completed. 2 of 3 trials" in said
    assert len(project.statuses()) == 2


@pytest.mark.parametrize("sampler", ["tpe", "random", "qmc", "gp"])
def test_each_sampler_draws_new_values_within_bounds_after_every_restart(project, by_level, monkeypatch, sampler):
    monkeypatch.setattr(Conductor, "advance", lambda _: False)
    by_level("tag(log, interval(0.001, 10))", "search.trials=6", f"search.sampler={sampler}", code=1)
    [search] = searches_in(Store("runs"))
    [dimension], drawn = Space(Composer(), search.record.words).dimensions, []
    for number in range(6):
        study = Study(search)
        study.optuna.sampler = study.sampler(number, at_random=False)
        drawn.append(dimension.draw(study.optuna.ask()))
        study.optuna.tell(number, -abs(drawn[-1] - 0.1))
    assert len(set(drawn)) == 6
    assert drawn and all(0.001 <= value <= 10 for value in drawn)


def test_values_are_rounded_to_what_a_person_would_type():
    words = ["train.adam_beta2=interval(0.99, 0.999)", RATES, "model.lora.r=int(interval(4, 64))", "algo=grpo,rloo"]
    space = Space(Composer(), words)
    params = dict(
        zip((dimension.key for dimension in space.dimensions), [0.99512345, 1.2345e-3, 7, "rloo"], strict=True)
    )
    assert space.lines(params) == [
        "train.adam_beta2=0.99512",
        "train.learning_rate=0.00123",
        "model.lora.r=7",
        "algo=rloo",
    ]


def test_rungs_grow_by_the_factor_and_spare_the_last_third():
    assert SearchConfig().rungs(1000) == [100, 300]
    assert SearchConfig(min_steps=5, reduction_factor=2).rungs(60) == [5, 10, 20, 40]
    assert SearchConfig(reduction_factor=1).rungs(1000) == []


def test_an_experiment_may_hold_the_search_settings(project, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/tuned.yaml").write_text("# @package _global_\nsearch:\n  trials: 5\n")
    said = project.launch("plan", "-m", "--config-dir", "mine", "experiment=tuned", "hardware=local", RATES).out
    assert "5 trials, drawn by tpe, for the highest eval_reward" in said
    assert "train.learning_rate from 0.0001 to 0.01 on a log scale" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", RATES], "Add search.trials"),
        (["search.trials=3"], "needs launch -m"),
        (["-m", "search.trials=3"], "needs something to search"),
        (["-m", "search.trials=3", "seed=1,2,3,4"], "luckiest"),
        (["-m", "search.trials=3", "train.learning_rate=tag(log, interval(0, 1))"], "must start above 0"),
        (["-m", "search.trials=3", "train.learning_rate=interval(-1, 1)"], "must be at least 0"),
        (["-m", "search.trials=3", "model.lora.r=interval(4, 8)"], "int(interval"),
        (["-m", "search.trials=3", RATES, "search.objective=eval_rewrd"], "Did you mean eval_reward?"),
        (["-m", "search.trials=3", RATES, "search.min_steps=5m"], "search.min_steps=5m must be steps"),
        (["-m", "search.trials=3", "train.max_steps=range(1, 99999)"], "over 10,000 values"),
        (["-m", "search.trials=3", RATES, "search.objective=eval_reward/kind=a"], "which is not logged"),
        (["-m", "search.trials=3", RATES, "--fresh"], "another runs_dir"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(project, words, message):
    assert message in project.launch("hardware=local", *words, code=2).err
    assert not project.statuses()


def test_a_sampler_that_repeats_itself_still_gives_every_trial_new_values(project, by_level, monkeypatch):
    monkeypatch.setattr(Study, "sampler", lambda _, number, at_random: RandomSampler(number if at_random else 0))
    assert "completed. 3 of 3 trials" in by_level("range(20)", "search.trials=3", "train.max_steps=1").out


def test_a_second_search_neither_trains_nor_revives_what_the_first_has_judged(project, by_level):
    first = by_level("1,2,3", "search.trials=3").out
    before = project.statuses()
    [search] = searches_in(Store("runs"))
    search.journal.write_bytes(search.journal.read_bytes() + b'{"op_code":')  # as a full disk leaves it
    assert by_level("1,2,3", "search.trials=3", "search.sampler=random").out.endswith(first.splitlines()[-1] + "\n")
    assert project.statuses() == before
    Study(search).optuna.ask()
    assert len(Study(search).trials) == 4


@pytest.mark.parametrize("way", ["hardware.processes=2", "algo=trl_grpo"])
def test_every_rank_and_stock_trl_stop_at_the_rung(project, by_level, way):
    by_level("1,2", "search.trials=2", "search.objective=-reward", "train.max_steps=3", way)
    assert trials(project) == [(1, "completed", 3), (2, "cancelled", 2)]
