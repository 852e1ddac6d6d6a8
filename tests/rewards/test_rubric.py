import pytest

from rewards.config import Component, RewardConfig
from rewards.rubric import Answer, Rubric
from rewards.summary import summarize
from rewards.support.errors import InputError

FUNCTIONS = """
def length(completions, scale=1, **_):
    return [scale * len(text) for text in completions]

def from_column(value, **_):
    return value

async def logs(prompts, completions, completion_ids, log_extra, log_metric, **_):
    log_extra("form", [type(completion).__name__ for completion in completions])
    log_metric("calls", 1)
    return [len(ids) for ids in completion_ids]

def crashes(**_):
    raise KeyError("judge")

def too_few(**_):
    return [1.0]
"""


@pytest.fixture
def rubric(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)

    def build(**weights):
        return Rubric(RewardConfig({n: Component(f"{tmp_path}/rewards.py:{n}", w) for n, w in weights.items()}))

    return build


def answers(*values):
    return [Answer("prompt", "abcd", [1, 2], {"value": value}) for value in values]


def test_the_reward_is_the_weighted_sum_of_the_components_that_apply(rubric):
    scores = rubric(length=0.5, from_column=-2).score(answers(3, None))
    assert [score.reward for score in scores] == [-4.0, 2.0]
    assert scores[0].parts == {"length": 4.0, "from_column": 3.0}


def test_no_verdict_and_nan_stay_out_of_the_mean_and_are_counted_apart(rubric):
    summary = summarize(rubric(from_column=1).score(answers(1, 3, None, float("nan"))))
    assert summary["reward"] == summary["rewards/from_column/mean"] == 2
    assert summary["reward_std"] == pytest.approx(2**0.5)
    assert summary["frac_unscorable"] == summary["frac_grader_errors"] == 0.25


@pytest.mark.parametrize(("name", "cause"), [("crashes", "KeyError: 'judge'"), ("too_few", "a list of 2 rewards")])
def test_a_broken_component_leaves_no_partial_reward(rubric, name, cause):
    scores = rubric(length=1, **{name: 1}).score(answers(1, 2))
    assert all(score.reward is None and cause in score.error for score in scores)


def test_functions_get_what_trl_gives_them(rubric):
    chat = Answer([{"role": "user", "content": "hi"}], "ho", [5], {})
    scores = rubric(logs=1).score([*answers(0), chat])
    assert [score.reward for score in scores] == [2, 1]
    assert [score.metrics for score in scores] == [{"form": "str", "calls": 1}, {"form": "list", "calls": 1}]


def test_a_component_takes_arguments(rubric, tmp_path):
    config = RewardConfig({"long": Component(f"{tmp_path}/rewards.py:length", args={"scale": 10})})
    assert Rubric(config).score(answers(0))[0].reward == 40


def test_a_misspelt_function_gets_the_nearest(rubric):
    with pytest.raises(InputError, match="Did you mean length"):
        rubric(lenght=1)
