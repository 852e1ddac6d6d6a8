import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards.config import Component, ExpertCacheConfig, RewardConfig
from rewards.experts.reward import CacheReward, hit_rates
from rewards.experts.routing import Routing
from rewards.means import summarize
from rewards.repetition import RepetitionPenalty
from rewards.rubric import Answer, Rubric


def naive_hits(tokens, counted, size):
    cache, hits = OrderedDict(), 0
    for experts, counts in zip(tokens, counted, strict=True):
        for expert in experts:
            hits += counts and expert in cache
            cache[expert] = None
            cache.move_to_end(expert)
            if len(cache) > size:
                cache.popitem(last=False)
    return hits


def random_routing(seed, prompt, sampled, layers=3, experts=8, k=2):
    chosen = np.random.default_rng(seed).random((prompt + len(sampled), layers, experts)).argsort()[..., :k]
    return Routing(chosen[:prompt], chosen[prompt:], sampled, tuple(range(layers)), experts)


@given(
    st.integers(0, 999),
    st.integers(0, 12),
    st.lists(st.booleans(), max_size=20),
    st.integers(1, 4),
    st.sampled_from([("middle", [1]), (2, [2]), ([0, 2], [0, 2]), ("all", [0, 1, 2])]),
)
def test_the_hit_rate_is_a_naive_lrus_at_every_size(seed, prompt, sampled, k, layers):
    routing, (named, meant) = random_routing(seed, prompt, sampled, k=k), layers
    whole = np.concatenate([routing.prompt, routing.completion])
    for size, rate in enumerate(hit_rates(ExpertCacheConfig(layers=named), routing)):
        hits = sum(naive_hits(whole[:, layer].tolist(), [False] * prompt + sampled, size) for layer in meant)
        assert rate == pytest.approx(hits / (k * sum(sampled) * len(meant)) if any(sampled) else 0)


def test_random_routing_gives_the_known_rates():
    rates = hit_rates(ExpertCacheConfig(), random_routing(0, 100, [True] * 20_000, layers=1, experts=64, k=8))
    assert [rates[size] for size in (8, 16, 32)] == pytest.approx([0.074, 0.206, 0.469], abs=0.002)


def test_the_reward_averages_sequences_and_the_hit_rate_pools_tokens():
    def answer(size, experts):
        chosen = np.array(experts).reshape(-1, 1, 1)
        routing = Routing(chosen[:1], chosen[1:], [True] * (len(experts) - 1), (0,), 4)
        return Answer("", "", [], {"cache_size": size}, signals={"routing": routing})

    rubric = Rubric(RewardConfig({"cache_reward": Component("rewards.experts.reward.CacheReward")}), {})
    scores = rubric.score([answer(1, [0, 0]), answer(1, [0, 1, 0, 1, 1]), answer(99, [0, 1, 0, 1, 2, 0])])
    assert [score.reward for score in scores] == [1, 1 / 4, 3 / 5]
    summary = summarize(pickle.loads(pickle.dumps(scores)))  # as between ranks
    assert summary["rewards/cache_reward/mean"] == pytest.approx((1 + 1 / 4 + 3 / 5) / 3)
    assert summary["cache_hit_rate"] == pytest.approx(5 / 10)
    assert (summary["cache_hit_rate_size1"], summary["cache_hit_rate_size99"]) == (5 / 8, 3 / 5)


def test_a_prompt_is_asked_at_each_size_unless_it_names_one():
    reward = CacheReward(ExpertCacheConfig([2, 5]))
    assert reward.variants("Hi") == [("[CACHE_SIZE=2] ", {"cache_size": 2}), ("[CACHE_SIZE=5] ", {"cache_size": 5})]
    assert reward.variants("[CACHE_SIZE=7] Hi") == [("", {"cache_size": 7})]


def test_repetition_is_the_share_of_ngrams_seen_before():
    given = {"completions": ["A b a B", ""], "completion_ids": [[1] * 6, [1]], "log_extra": lambda *_: None}
    assert RepetitionPenalty()(**given) == [-0.75, 0]
    assert RepetitionPenalty(2, -3, "words")(**given) == pytest.approx([-1, 0])
