import json
import math

import pytest

from rewards.config import Component, ReconstructionConfig, RewardConfig
from rewards.rubric import Answer, Rubric
from tests.support import launch, rows

DOCUMENT = "the cat sat on the mat"


class Scripted:
    """Writes what a table says, and finds a text likelier the more words its prompt has."""

    def __init__(self, table=None):
        self.table, self.scored = table, []

    def write(self, prompts):
        return [(self.table[prompt], None) for prompt in prompts]

    def log_likelihoods(self, prompts, texts):
        self.scored += prompts
        return [-3 + 0.1 * self.count_tokens(prompt) for prompt in prompts]

    def count_tokens(self, text):
        return len(text.split())


def rewards(summaries, reconstructor, corpus=(), **settings):
    section = ReconstructionConfig(**{"prompt_template": "say {role1_output}"} | settings)
    config = RewardConfig(
        {"game": Component("rewards.summaries.reconstruction.Reconstruction", 1.0)}, reconstruction=section
    )
    rubric = Rubric(config, {"reconstructor": reconstructor, "corpus": lambda: corpus})
    scores = rubric.score([Answer("", summary, [], {"document": DOCUMENT}) for summary in summaries])
    assert not scores[0].error
    return [score.reward for score in scores]


TABLE = {"say cat {mat}": "the cat ran", "say dog": "a dog", "say ": DOCUMENT}
# Two of three words and one of two pairs are right, of the document's six words and five pairs.
SIMILARITY = (2 * 2 / (3 + 6) + 2 * 1 / (2 + 5) + 2 * 2 / (3 + 6)) / 3


@pytest.mark.parametrize(
    ("settings", "accuracy", "len_pen"),
    [
        ({}, math.log(1 + 1000 * SIMILARITY), 1),
        ({"accuracy_w": 2.0, "len_pen": 3.0}, math.log(1 + 2 * SIMILARITY), 3),
        ({"acc_scale": "linear"}, 1000 * SIMILARITY, 1),
        ({"threshold": SIMILARITY + 0.01}, 0, 1),
    ],
)
def test_the_reward_is_scaled_similarity_less_length(settings, accuracy, len_pen):
    expected = [accuracy - len_pen * 2 / 6, -len_pen / 6, 0]  # an empty summary earns nothing, whatever follows it
    assert rewards([" cat {mat}", "dog", ""], Scripted(TABLE), **settings) == pytest.approx(expected)


def test_tfidf_weighs_words_by_the_corpus():
    rare = math.log(3 / 2) + 1  # of a word in one of two documents; "the" is in both, and weighs 1
    cosine = (1 * 2 + rare**2) / math.sqrt((1 + rare**2) * (2**2 + 2 * rare**2))
    settings = {"similarity": "tfidf", "acc_scale": "linear", "accuracy_w": 1.0, "len_pen": 0.0}
    assert rewards(["cat {mat}", "dog"], Scripted(TABLE), ["the cat", "the mat"], **settings) == pytest.approx(
        [cosine, 0]
    )


def test_likelihood_is_the_gain_over_no_summary_which_is_computed_once():
    reconstructor = Scripted()
    expected = [math.log(1 + 1000 * 0.2) - 2 / 6, math.log(1 + 1000 * 0.1) - 1 / 6]
    assert rewards(["cat mat", "dog"], reconstructor, similarity="likelihood") == pytest.approx(expected)
    assert reconstructor.scored == ["say cat mat", "say dog", "say "]


@pytest.mark.parametrize("stemmer", [False, True])
def test_rouge_equals_the_rouge_score_packages_on_xsum(shared_data, tmp_path, stemmer):
    from rouge_score.rouge_scorer import RougeScorer

    table = [
        row | {"completion": row["document"].split("\n")[0]} for row in rows(shared_data / "xsum" / "xsum_test.jsonl")
    ]
    (tmp_path / "lead.json").write_text(json.dumps(table))
    words = [
        "dataset=xsum",
        f"dataset.path={tmp_path / 'lead.json'}",
        f"reward.components.rouge.args.use_stemmer={stemmer}",
    ]
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=stemmer)
    for line, row in zip(launch("score", "--json", *words).out.splitlines(), table, strict=True):
        expected = {kind: score.fmeasure for kind, score in scorer.score(row["summary"], row["completion"]).items()}
        assert json.loads(line)["metrics"] == pytest.approx(expected | {"rouge": sum(expected.values()) / 3})
