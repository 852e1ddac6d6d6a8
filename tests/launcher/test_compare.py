import csv
import dataclasses
import io
import json
import math
import statistics
import subprocess
import sys

import pytest
import scipy.stats

from launcher.config.objective import Objective
from launcher.results import loading
from launcher.runs.store import Store
from tests.made_up_runs import learning, make_runs, write_state
from tests.support import launch


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_real_trainer_states_are_read_as_the_standard_library_reads_them(shared_data):
    folder = shared_data / "configs" / "trainer_state"
    found = {record["name"]: record for record in launch("compare", folder, "--json").json}
    assert found.keys() == {path.name for path in folder.iterdir() if path.is_dir()}
    for name, record in found.items():
        state = json.loads((folder / name / "trainer_state.json").read_text())
        last = {k: v for e in state["log_history"] for k, v in e.items() if k != "step" and math.isfinite(v)}
        assert record["step"] == state["global_step"]
        assert record["metrics"].items() >= last.items()
    old = found["grpo_open_rs"]["metrics"]
    assert old["completions/mean_length"] == old["completion_length"]
    assert "at step 2100" in found["sft_nan_grad_norm"]["diagnosis"][-1]["evidence"]


def test_the_pasted_original_is_flat_while_kl_grows_and_is_cut_off(shared_data):
    said = launch("compare", shared_data.parent / "originals" / "expert_cache.trainer_state.txt").out
    assert "Reward is flat while KL grows" in said
    assert "About 37% of completions are cut off" in said
    assert "rollout.max_completion_length" in said


def test_seeds_share_a_row_with_students_interval():
    runs = make_runs("runs", "train.learning_rate=1e-6,1e-4", "seed=1,2,3", log=learning)
    scores = [learning(run.config())[-1]["eval_reward"] for run in runs[3:]]
    low, high = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    best = launch("compare", "sweep", "--json").json[0]
    assert (best["mean"], best["ci_low"], best["ci_high"]) == pytest.approx((statistics.fmean(scores), low, high))
    header, first, second, gap, *_ = launch("compare").out.splitlines()
    assert header.split() == ["#", "RUN", "ID", "STATE", "STEP", "eval_reward", "train.learning_rate", "DIAGNOSIS"]
    assert ("(3 seeds)" in first, "0.0001" in first, "1e-06" in second, gap) == (True, True, True, "")


def test_seeds_at_different_steps_or_run_twice_are_not_averaged():
    make_runs("runs", "seed=1,2", log=lambda config: learning(config, 40 * config.seed))
    make_runs("runs", "seed=1", log=lambda config: learning(config, 40))
    assert [record["seeds"] for record in launch("compare", "--json").json] == [1, 1, 1]


def test_what_only_follows_from_a_group_is_not_shown():
    make_runs("runs", "algo=grpo,ppo", "train.weight_decay=0,0.1", "train.save_steps=7", log=learning)
    make_runs("runs", "algo=grpo", "train.save_steps=9", log=learning)
    assert {tuple(record["settings"]) for record in launch("compare", "--json").json} == {
        ("algo", "train.weight_decay")
    }


def test_a_weighted_sum_averages_the_last_tenth_of_training(tmp_path):
    write_state(tmp_path / "a/trainer_state.json", reward=[0] * 18 + [1, 3], kl=[10] * 20)
    write_state(tmp_path / "b/trainer_state.json", reward=[1.5] * 20, kl=[0] * 20)
    write_state(tmp_path / "c/trainer_state.json", loss=[1] * 20)

    def scores(*words):
        return [(record["name"], record["score"]) for record in launch("compare", ".", "--json", *words).json]

    assert scores() == [("a", 2), ("b", 1.5), ("c", None)]
    assert scores("--by", "reward - 0.1*kl") == [("b", 1.5), ("a", 1), ("c", None)]


def test_a_run_that_has_diverged_has_no_score(tmp_path):
    write_state(tmp_path / "a/trainer_state.json", eval_loss=[0.9, 0.1, math.nan])
    write_state(tmp_path / "b/trainer_state.json", eval_loss=[0.9, 0.6, 0.5])
    assert [(record["name"], record["score"]) for record in launch("compare", ".", "--json").json] == [
        ("b", 0.5),
        ("a", None),
    ]


def test_a_loss_alone_ranks_lowest_first(tmp_path):
    for name, loss in (("high", 2), ("low", 1)):
        write_state(tmp_path / name / "checkpoint-5/trainer_state.json", loss=[loss] * 5)
    assert [record["name"] for record in launch("compare", "high", "low", "--json").json] == [
        "low/checkpoint-5",
        "high/checkpoint-5",
    ]


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("reward-0.1*kl", [(1, "reward"), (-0.1, "kl")]),
        ("-kl + 1e-3 * eval_pass@4", [(-1, "kl"), (0.001, "eval_pass@4")]),
        ("rewards/a/mean*2 -kl", [(2, "rewards/a/mean"), (-1, "kl")]),
        ("eval_accuracy/level=very-hard", [(1, "eval_accuracy/level=very-hard")]),
    ],
)
def test_objectives_are_read_as_people_write_them(text, terms):
    assert list(Objective.parse(text).terms) == terms


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "--by", "rewrd"], "Did you mean reward?"),
        (["a", "--by", "reward *"], "Cannot read the objective"),
        (["a", "-o", "a/trainer_state.json"], "would replace"),
        (["a", "-o", "notes.txt"], "ends in .csv or .json"),
        (["a", "--csv", "--json"], "Choose one"),
        (["cut.json"], "cut.json is not JSON"),
        (["other.json"], "has no log_history"),
        (["gone/trainer_state.json"], "does not exist"),
        (["~nobody-at-all/runs"], "no known user"),
        ([], "There are no runs"),
    ],
)
def test_mistakes_are_refused_with_their_cause(tmp_path, words, message):
    whole = write_state(tmp_path / "a/trainer_state.json", reward=[1, 2]).read_text()
    (tmp_path / "cut.json").write_text(whole[:-9])
    (tmp_path / "other.json").write_text("{}")
    result = launch("compare", *words)
    assert (result.code, message in result.err) == (2, True), result.err


def test_a_damaged_member_of_a_folder_does_not_hide_the_rest():
    first, _ = make_runs("runs", "seed=1,2", log=learning)
    (first.folder / "trainer_state.json").write_text("{")
    result = launch("compare", "runs", "--json")
    assert len(result.json) == 1
    assert first.id in result.err


def test_odd_entries_are_passed_over_and_a_repeated_step_counts_once(tmp_path):
    entries = [
        {"step": 1, "reward": 9, "note": "x"},
        {"step": 2, "reward": math.inf, "kl": None},
        {"step": 1, "reward": 4},
    ]
    (tmp_path / "state.json").write_text(json.dumps({"log_history": entries}), encoding="utf-16")
    [record] = launch("compare", "state.json", "--json").json
    assert (record["step"], record["metrics"]) == (2, {"reward": 4})


def test_csv_keeps_numbers_as_numbers_and_formulas_as_text(tmp_path):
    make_runs("runs", "name='=SUM(A1,2)'", log=lambda _: [{"step": 1, "reward": -0.5}])
    [row] = csv.DictReader(io.StringIO(launch("compare", "--csv").out))
    assert (row["name"], row["reward"]) == ("'=SUM(A1,2)", "-0.5")
    launch("compare", "-o", "ranking.csv")
    assert (tmp_path / "ranking.csv").read_text() == launch("compare", "--csv").out


def test_gpu_hours_count_every_step_of_a_sparse_log_on_every_gpu():
    log = [{"step": 50, "step_time": 36.0}, {"step": 100, "step_time": 72.0, "eval_runtime": 1800.0}]
    make_runs("runs", log=lambda _: log, gpus=4)
    [record] = launch("compare", "--json").json
    assert (record["hours"], record["gpu_hours"]) == (2, 8)


def test_several_processes_read_what_one_does(monkeypatch):
    make_runs("runs", "seed=1,2,3", log=learning)
    alone = launch("compare", "--json").json
    monkeypatch.setattr(loading, "BYTES_PER_PROCESS", 1)
    assert launch("compare", "--json").json == alone


def test_reading_results_imports_no_torch():
    make_runs("runs", log=learning)
    code = (
        "import sys, launcher.cli as c; [c.run_command([word]) for word in sys.argv[1:]]; exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, "status", "compare", "report"]).returncode == 0


def test_a_table_shows_eight_settings_and_counts_the_rest():
    keys = ["learning_rate", "weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon"]
    keys = [f"train.{key}" for key in keys] + ["algo.beta", "rollout.temperature", "rollout.top_p"]
    for value in (0.25, 0.5):
        make_runs("runs", *(f"{key}={value}" for key in keys), log=learning)
    said = launch("compare").out
    assert sum(key in said.splitlines()[0] for key in keys) == 8 and "not shown: 1." in " ".join(said.split())


def test_a_name_means_the_last_fresh_repeat():
    [run] = make_runs("runs", "name=mine", log=learning)
    store = Store("runs")
    for generation in (9, 10):
        store.create(dataclasses.replace(run.record, id=f"{run.id}-{generation}"), run.config())
    assert [found.id for found in store.find("mine")] == [f"{run.id}-10"]
