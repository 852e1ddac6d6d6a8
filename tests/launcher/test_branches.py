"""`launch branch`: a new run that goes on from another's checkpoint."""

import json
import shutil

import pytest
import torch

from algorithms.system.thinning import steps_to_discard
from launcher.results.figure import curve_of
from launcher.results.loading import load_results
from launcher.results.ranking import rank
from launcher.runs.store import Store
from tests.support import column, history, launch, merged, outcome_of, rows, weights

pytestmark = pytest.mark.processes

SAVING = ["train.save_steps=2", "algo.beta=0.04", "name=trunk"]
ZERO_2 = ["hardware.processes=2"]


@pytest.fixture
def trunk(project, uninterrupted):
    """A function that copies a finished run with these overrides into the project, and returns its folder."""

    def copy(*overrides):
        original = uninterrupted(*merged(SAVING, overrides))
        return shutil.copytree(original.parent, project.folder / "runs") / original.name

    return copy


def branch(*words, code=0):
    result = launch("branch", "trunk", "--checkpoint", 2, *words)
    assert result.code == code, result.out + result.err
    return result


def folder_of(name):
    return Store("runs").find(name)[0].folder


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("ranks", [[], ZERO_2], ids=["one rank", "zero-2"])
def test_an_unchanged_branch_is_bit_identical_although_its_parent_is_cleaned_and_then_deleted(project, trunk, ranks):
    parent = trunk(*ranks)
    expected, before = outcome_of(parent), contents(parent)
    project.script("die", step=2)
    branch("name=twig", code=1)
    assert contents(parent) == before
    assert "needs it" in launch("clean", "trunk", "--yes").out
    assert (parent / "checkpoint-2").exists() and not (parent / "checkpoint-4").exists()
    shutil.rmtree(parent)
    assert launch("resume", "twig").code == 0
    assert outcome_of(folder_of("twig")) == expected


def test_a_branch_and_an_ordinary_run_are_never_taken_for_each_other(project, trunk):
    trunk()
    branch("train.learning_rate=0.001", "name=slower")
    assert column(folder_of("slower"), "learning_rate") == [0.003] * 2 + [0.001] * 4
    assert "already completed" in branch("train.learning_rate=0.001").out
    [ordinary] = project.launch("plan", "--json", *SAVING[:2], "train.learning_rate=0.001").json
    assert ordinary["id"] != folder_of("slower").name
    assert ordinary["earlier_run"] is None
    [later] = launch("branch", "trunk", "--checkpoint", 4, "train.learning_rate=0.001", "--plan", "--json").json
    assert later["id"] != folder_of("slower").name
    assert later["branch"]["changes"] == ["train.learning_rate: 0.003 -> 0.001"]


def test_a_sweep_of_branches_is_drawn_from_its_parents_line_and_ranked_apart(trunk):
    trunk()
    branch("-m", "algo.beta=0.04,0.5", "name=betas")
    results = load_results(Store("runs"), [])
    ranking = rank(results, None)
    assert sorted(row.settings["branched_at"] for row in ranking.rows) == [0, 2, 2]
    curves = {row.members[0].name: curve_of(row, "reward", "steps", results) for row in ranking.rows}
    assert (curves["betas-1"].x[0], curves["betas-1"].mean[0]) == (2, curves["trunk"].mean[1])
    assert curve_of(ranking.rows[0], "reward", "steps").x[0] == 1


@pytest.mark.parametrize("change", ["train.adam_beta1=0.5 train.max_grad_norm=0.01", "train.weight_decay=0.5"])
def test_under_zero_a_branchs_optimiser_has_its_own_settings(trunk, change):
    """DeepSpeed would restore the parent's. The plain optimiser, on one rank, is the independent value."""
    trunk(*ZERO_2)
    branch(*change.split(), "train.max_steps=3", "name=sharded")
    branch(*change.split(), "train.max_steps=3", "name=plain", "hardware.processes=1", "--fresh")
    torch.testing.assert_close(weights(folder_of("sharded")), weights(folder_of("plain")), atol=2e-5, rtol=0)


def test_a_branch_of_ppo_starts_from_its_own_kl_penalty(trunk):
    trunk("algo=ppo", "train.max_steps=3")
    branch("algo.beta=0.5", "name=stiff")
    assert column(folder_of("stiff"), "kl_coef") == [0.04, 0.04, 0.5]


def test_a_branch_of_stock_trl_takes_its_own_rate(trunk):
    trunk("algo=trl_grpo", "train.max_steps=4")
    assert "keeps train.adam_beta1" in branch("train.adam_beta1=0.5", code=2).err
    branch("train.learning_rate=0.001", "name=slower")
    assert column(folder_of("slower"), "learning_rate") == pytest.approx([0.003, 0.003, 0.001, 0.001])


def test_with_other_data_and_reward_it_forgets_the_best_and_holds_out_nothing_that_its_parent_trained_on(
    project, trunk, reward_file
):
    parent = trunk()
    trained = {row["prompt"][0]["content"] for row in rows(parent / "completions.jsonl")}
    prompts = [*trained, *(f"k {letter}" for letter in "abcdef")]
    (project.folder / "more.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    lower = reward_file("return [random.random() - 5 for _ in completions]")
    assert launch("branch", "trunk", "--checkpoint", 4, "dataset.path=more.json", lower, "name=twig").code == 0
    twig = folder_of("twig")
    assert history(twig)[:5] == history(parent)[:5]
    assert json.loads((twig / "trainer_state.json").read_text())["best_global_step"] == 6
    held_out = {row["prompt"][0]["content"] for row in rows(twig / "eval_completions.jsonl") if row["step"] == 6}
    assert held_out and not held_out & trained
    assert launch("branch", "twig", "--checkpoint", 6, "train.max_steps=7", "name=leaf").code == 0
    assert Store("runs").find("leaf")[0].record.branch.task_step == 4


@pytest.mark.parametrize("change", ["eval.limit=1", "train.eval_steps=0"])
def test_with_another_evaluation_it_goes_on_with_its_parents_prompts(trunk, change):
    parent = trunk()
    branch(change, "name=twig")
    assert column(folder_of("twig"), "reward") == column(parent, "reward")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--checkpoint 2 model.lora.r=4", "model.path="),
        ("--checkpoint 2 algo=ppo", "kind of algorithm"),
        ("--checkpoint 2 train.optim=sgd", "train.optim"),
        ("--checkpoint 6", "train.max_steps above 6"),
        ("--checkpoint 100", "Choose from: 2, "),
        ("", "--checkpoint N"),
    ],
)
def test_what_cannot_branch_is_refused_and_leaves_no_run(trunk, words, said):
    trunk()
    result = launch("branch", "trunk", *words.split())
    assert result.code == 2
    assert said in result.err
    assert len(Store("runs").runs()) == 1


def test_the_history_is_denser_towards_the_present():
    kept = []
    for step in range(1, 1001):
        kept.append(step)
        kept = [one for one in kept if one not in steps_to_discard(kept, {*kept[-2:], 333}, 10)]
    assert len(kept) == 13 and 333 in kept
    assert sum(step > 900 for step in kept) > sum(step <= 500 for step in kept) >= 1


def test_the_plan_keeps_the_history_within_its_share_of_the_disk(project, monkeypatch):
    def history_of(*words):
        return [one["history_checkpoints"] for one in project.launch("plan", "--json", *words).json]

    size = 2**30
    monkeypatch.setattr("launcher.planning.sizing.host_and_disk.HostAndDisk.checkpoint_bytes", size)
    monkeypatch.setattr("launcher.planning.planner._free_disk", lambda _: 65 * size)
    assert history_of() == [6]
    assert history_of("-m", "seed=1,2") == [3, 3]
    assert history_of("train.save_total_limit=2") == history_of("train.history_disk_share=0") == [0]
    assert "a history of up to 6 within 10% of the free disk" in project.launch("plan").out
