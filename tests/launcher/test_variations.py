"""launch --from, and sweeps from a file of points."""

import pytest

from launcher.config.composition import Composer
from launcher.config.from_run import Origin
from launcher.config.named_points import read_points
from launcher.config.points import PointOrigin
from rewards.errors import InputError
from tests.made_up_runs import learning, make_runs
from tests.support import launch

pytestmark = pytest.mark.usefixtures("no_hub")

PPO = ["algo=ppo", "model=qwen500m", "model.lora.r=0", "algo.gamma=0.9", "algo.num_generations=3", "name=first"]
PPO += ["dataset=gsm8k", "+reward.components.format.weight=0.5", "+reward.components.math.weight=2"]


@pytest.fixture(scope="module")
def vary(tmp_path_factory):
    [run] = make_runs(tmp_path_factory.mktemp("runs"), *PPO, log=learning)
    origin = Origin(PointOrigin(run.folder), run.id, run.config(), run.record.overrides)
    return lambda *words: [point.config for point in origin.expand(Composer(), words, multirun=True)]


def test_a_variation_changes_only_what_is_typed(vary):
    [same], [first, second] = vary(), vary("algo.lam=0.5,0.6", "+reward.components.math.weight=3")
    assert (first.algo.lam, second.algo.lam, first.algo.gamma, first.name) == (0.5, 0.6, 0.9, None)
    assert first.reward.components["math"]._target_ == same.reward.components["math"]._target_ != ""
    first.algo.lam, first.reward.components["math"].weight = same.algo.lam, 2
    assert first == same


def test_another_option_keeps_what_the_run_had_chosen(vary):
    [other] = vary("model=qwen7b", "algo=rloo", "algo.epsilon=0.1")
    assert (other.model.path, other.model.lora.r) == ("Qwen/Qwen2.5-7B-Instruct", 0)
    algo = other.algo
    assert (algo._target_, algo.num_generations, algo.num_iterations, algo.epsilon) == (
        "algorithms.rloo.RLOO",
        3,
        1,
        0.1,
    )


def test_a_variation_deletes_an_entry_and_keeps_only_what_suits_its_options(vary):
    [fewer], [sft], [own] = (
        vary("~reward.components.format"),
        vary("algo=sft"),
        vary("dataset=custom", "dataset.path=a"),
    )
    assert list(fewer.reward.components) == ["math"] and sft.algo.num_generations == 1
    assert own.reward.components == vary()[0].reward.components
    with pytest.raises(InputError, match="Did you mean format"):
        vary("~reward.components.formt")


def test_points_are_read_in_each_form(tmp_path):
    (file := tmp_path / "points.yaml").write_bytes(
        b"\xef\xbb\xbfno:\r\n0.10: {algo: {beta: 1e-2}, dataset.system_prompt: 'a, b', eval.metrics: [rouge]}\r\n"
        b"list: [algo=rloo]\r\nline: seed=1 +eval.best.reward=1\r\n"
        b"entry: {eval.best.reward: 2, algo.ref_model: null}\r\n"
    )
    assert read_points(file) == {
        "no": [],
        "0.10": ["algo.beta=1e-2", "dataset.system_prompt='a, b'", "eval.metrics=[rouge]"],
        "list": ["algo=rloo"],
        "line": ["seed=1", "+eval.best.reward=1"],
        "entry": ["++eval.best.reward=2", "algo.ref_model=null"],
    }


def test_points_are_crossed_with_seeds_and_beat_the_command_line(project):
    (project.folder / "points.yaml").write_text("plain:\nKL: {algo.beta: 0.1, train.max_steps: 2, eval.best.reward: 1}")
    plans = project.launch("plan", "--points", "points.yaml", "seed=1,2", "--json").json
    found = [(plan["point"], plan["config"]["seed"], plan["max_steps"]) for plan in plans]
    assert found == [("plain", 1, 6), ("plain", 2, 6), ("KL", 1, 2), ("KL", 2, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no names"),
        ("- a", "no names"),
        ("a: 3", "other than settings"),
        ("a:\na:", "two points named a"),
        ("a: {algo.beta: 0, algo.beta: 1}", "sets algo.beta twice"),
        ("a: {algo.bta: 1}", "At the point a"),
        ("a:\nb: {algo.beta: 0}", "a and b are the same run"),
    ],
)
def test_a_bad_file_of_points_is_refused(project, text, message):
    (project.folder / "points.yaml").write_text(text)
    assert message in project.launch("plan", "--points", "points.yaml", code=2).err


def test_from_names_a_run_that_exists(tmp_path):
    assert "There is no run" in launch("--from", "absent", f"runs_dir={tmp_path}").err
