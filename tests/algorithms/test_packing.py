"""Prefix trees, attention over them in one call, and our lean layers, against transformers' plain forward pass."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import varlen

from algorithms.models import packed_attention
from algorithms.models.dense.lean_layer import use_lean_layers
from algorithms.models.loading import add_adapters, recompute_layers_in_backward
from algorithms.models.packing import PackedRow
from algorithms.models.pairs import JoinedPairs, Pair
from algorithms.models.policy import Policy
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from algorithms.training.micro_batches import micro_batches, tokens_in
from algorithms.training.passes import Passes
from tests.algorithms.test_decoding import ADAPTERS, DENSE, dense_network
from tests.algorithms.test_shared_prefix import gradients
from tests.tiny import tiny_network

SYSTEM, TURN = [2, 3, 4, 5] * 5, [6, 7, 8] * 6
PAIRS = [
    Pair.of([*SYSTEM, 9, 10], [*TURN, 2, 2]),
    Pair.of([11], [3, 4]),
    Pair.of([*SYSTEM, 12, 13], [5]),
    Pair.of([*SYSTEM, 9, 10], [*TURN, 3, 3, 3]),
    Pair.of([*SYSTEM, 9, 10], [*TURN, 2, 4]),
    Pair.of([*SYSTEM, 9, 10], [4, 0]),
]
TEXTS = st.lists(st.sampled_from([[1], [2], [1] * 16, [3] * 40]), min_size=1, max_size=5).map(
    lambda parts: list(itertools.chain(*parts))
)


@given(st.lists(st.builds(Pair.of, TEXTS, TEXTS), min_size=1, max_size=9))
def test_each_scored_token_sees_exactly_its_own_text_within_the_planned_size(pairs):
    row, seen = PackedRow.of(pairs), {}
    for segment, path in zip(row.segments, row.paths, strict=True):
        before = [row.tokens[at] for ancestor in path[:-1] for at in row.segments[ancestor]]
        seen |= {at: before + row.tokens[segment.start : at + 1] for at in segment}
    expected = [[*prompt.tokens, *completion[:at]] for prompt, completion, *_ in pairs for at in range(len(completion))]
    assert [seen[at] for at in row.scored] == expected
    assert row.positions == [len(seen[at]) - 1 for at in range(len(row.tokens))]
    assert len(row.tokens) <= tokens_in(pairs, shared=True)


def test_a_system_prompt_and_an_earlier_turn_occur_once():
    assert len(PackedRow.of(PAIRS).tokens) == 20 + (1 + (1 + 18) + 1 + 2 + 2) + (1 + 1) + 2


def test_prompts_with_a_common_prefix_meet_in_a_micro_batch():
    pairs = [Pair.of([schema] * 20 + [question], [3]) for question in (5, 6) for schema in (8, 7)]
    policy = Policy(dense_network(), 1.0)
    policy.share_prefix(True)
    passes = Passes(DistributedContext(), Control(), max_tokens=50)
    assert passes.cut(pairs, policy) == [[1, 3], [0, 2]]
    found = passes.forward_and_gather(lambda pairs: [policy(pairs).logprobs], pairs, policy)
    torch.testing.assert_close(torch.cat(found), policy(pairs).logprobs)


def assert_same_pass(ours, plain):
    policy = Policy(ours, 0.7)
    policy.share_prefix(True)
    found, expected = policy(PAIRS).logprobs, Policy(plain, 0.7)(PAIRS).logprobs
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    found, expected = gradients(ours, found), gradients(plain, expected)
    assert found.keys() == expected.keys()
    assert all((found[name] - wanted).norm() < 1e-4 * (wanted.norm() + 0.1) for name, wanted in expected.items())


def lean(model):
    model = copy.deepcopy(model)
    use_lean_layers(Policy(model, 1.0).language_model)
    return model


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("adapters", ADAPTERS)
@pytest.mark.parametrize("family", DENSE)
def test_lean_layers_give_the_plain_log_probabilities_and_gradients(family, adapters, checkpointing):
    ours = lean(plain := dense_network(family, ADAPTERS[adapters]))
    if checkpointing:
        recompute_layers_in_backward(ours)
    assert_same_pass(ours, plain)


def test_lean_layers_let_adapters_be_switched_off():
    ours = lean(plain := dense_network("qwen2", ADAPTERS["all"]))
    policy = Policy(ours, 1.0)
    policy.share_prefix(True)
    with ours.disable_adapter(), plain.disable_adapter():
        torch.testing.assert_close(policy(PAIRS).logprobs, Policy(plain, 1.0)(PAIRS).logprobs)


def test_lean_layers_keep_less_for_the_backward_pass():
    def held_bytes(model):
        policy = Policy(model, 1.0)
        policy.share_prefix(True)
        with torch.profiler.profile(profile_memory=True) as profile:
            outputs = policy(PAIRS)
        assert outputs.logprobs.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.key_averages())

    plain = add_adapters(tiny_network("qwen2", intermediate_size=160), ADAPTERS["all"])  # Qwen2.5-7B's proportions
    assert 0 < held_bytes(lean(plain)) < 0.7 * held_bytes(plain)


@pytest.fixture(params=["torch 2.11", "torch 2.13"])
def flash(monkeypatch, request):
    """varlen_attn as flash attention documents it, for a CPU. Returns its calls, and how it aligns the mask."""
    state = {"calls": [], "bottom_right": True}

    def kernel(
        query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size, enable_gqa=False
    ):
        assert (most_queries, most_keys, window_size) == (query_ends.diff().max(), key_ends.diff().max(), (-1, 0))
        assert query_ends.dtype == key_ends.dtype == torch.int32 and key_ends[-1] == len(key)
        state["calls"].append(len(query))
        lengths = zip(query_ends.diff().tolist(), key_ends.diff().tolist(), strict=True)
        mask = torch.block_diag(*(torch.ones(q, k).tril((k - q) * state["bottom_right"]) for q, k in lengths)).bool()
        heads = (tensor.transpose(0, 1) for tensor in (query, key, value))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)

    def without_the_keyword(*arguments, scale, window_size):
        return kernel(*arguments, scale=scale, window_size=window_size, enable_gqa=True)

    monkeypatch.setattr(varlen, "varlen_attn", without_the_keyword if request.param == "torch 2.11" else kernel)
    monkeypatch.setattr(packed_attention, "has_flash_attention", lambda *_: True)
    packed_attention.trusts_varlen.cache_clear()
    yield state
    packed_attention.trusts_varlen.cache_clear()


@pytest.mark.parametrize("prepare", [lean, copy.deepcopy])
def test_a_whole_micro_batch_takes_one_attention_call_a_layer(prepare, flash):
    assert packed_attention.trusts_varlen(torch.device("cpu"))
    flash["calls"].clear()
    assert_same_pass(prepare(plain := dense_network("qwen3")), plain)
    assert flash["calls"] == [len(PackedRow.of(PAIRS).tokens)] * 2


def test_a_kernel_that_fails_its_check_gives_way_with_a_warning(flash, caplog):
    flash["bottom_right"] = False
    assert_same_pass(lean(plain := dense_network()), plain)
    assert len(flash["calls"]) == caplog.text.count("varlen_attn, because its relative error") == 1


def test_episodes_of_several_rows_share_a_micro_batch_for_the_prefix_that_their_prompts_share():
    system = list(range(400))
    episodes = [JoinedPairs([Pair.of(system, [n]), Pair.of([*system, n, 1], [2])]) for n in range(4)]
    assert micro_batches(episodes, DistributedContext(), 700, shared=True) == [[0, 1, 2, 3]]
    assert len(PackedRow.of([row for episode in episodes for row in episode.rows]).tokens) < 700
