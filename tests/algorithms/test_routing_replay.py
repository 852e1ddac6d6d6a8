"""The update sends each token to the experts that the sampler chose, and computes their weights anew."""

import numpy as np
import pytest
import torch

from algorithms.config.model import LoraConfig
from algorithms.engines.signals.routing import RoutingHook
from algorithms.episode import Turn, to_rows
from algorithms.model_input import ModelInput
from algorithms.models.experts import experts_by_layer, run_experts_directly
from algorithms.models.loading import add_adapters, recompute_layers_in_backward
from algorithms.models.pairs import Pair
from algorithms.models.policy import Policy
from algorithms.models.routing_replay import allow_replay
from tests.algorithms.test_shared_prefix import gradients
from tests.tiny import tiny_network
from tests.tiny_families import tiny_hybrid

FAMILIES = ["mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "granitemoe", "qwen3_next", "qwen3_5_moe_text"]
PROMPT = [3, 4, 5, 6]
COMPLETIONS = [[7, 8, 9], [2, 3, 4, 5, 6]]


def replaying(family, shared=True, lora=0):
    model = tiny_hybrid(family) if family in FAMILIES[-2:] else tiny_network(family)
    model = add_adapters(model, LoraConfig(lora)) if lora else model
    run_experts_directly(model)
    allow_replay(model)
    policy = Policy(model, 1.0)
    policy.share_prefix(shared)
    return policy


def routes_taken(policy, pair):
    hook = RoutingHook(policy.model)
    with hook.registered(), torch.no_grad():
        policy([pair])
        return hook.take().numpy()


def random_pairs(policy):
    """Both completions after the prompt, with random routes that agree on it."""
    draw = np.random.default_rng(0)
    routes = draw.random((2, 8, len(experts_by_layer(policy.model)), 4)).argsort(-1)[..., :2].astype(np.uint8)
    routes[1, :4] = routes[0, :4]
    return [Pair(ModelInput.of(PROMPT), own, None, routes[at, : 3 + len(own)]) for at, own in enumerate(COMPLETIONS)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_goes_to_the_samplers_experts(family):
    policy = replaying(family, lora=2)
    pair = random_pairs(policy)[1]
    assert (np.sort(routes_taken(policy, pair)) == np.sort(pair.routes)).all()
    assert (np.sort(routes_taken(policy, pair._replace(routes=None))) != np.sort(pair.routes)).any()


@pytest.mark.parametrize("family", FAMILIES)
def test_replaying_the_policys_own_routes_changes_no_value_and_no_gradient(family):
    policy = replaying(family)
    pair = Pair.of(PROMPT, COMPLETIONS[1])
    expected = policy([pair]).logprobs
    found = policy([pair._replace(routes=routes_taken(policy, pair))]).logprobs
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(policy, found), gradients(policy, expected))


def test_routes_hold_in_a_packed_row_under_checkpointing_beside_a_pair_without_any():
    ordinary = replaying("qwen3_moe", shared=False)
    shared = replaying("qwen3_moe")
    recompute_layers_in_backward(shared.model)
    pairs = [*random_pairs(shared), Pair.of([9, 9], [2, 3])]
    found, expected = shared(pairs).logprobs, ordinary(pairs).logprobs
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(found[2, :2], ordinary(pairs[2:]).logprobs[0])
    torch.testing.assert_close(gradients(shared, found), gradients(ordinary, expected), atol=1e-4, rtol=1e-4)


def test_a_later_turn_does_not_replace_the_routes_by_which_an_earlier_one_was_sampled():
    first = Turn(ModelInput.of([1, 2]), [3, 4], routes=np.full((3, 1, 1), 1))
    second = Turn(ModelInput.of([1, 2, 3, 4, 5]), [6], routes=np.full((5, 1, 1), 2))
    [row] = to_rows([first, second])
    assert np.concatenate(row.routes).ravel().tolist() == [1, 1, 1, 2, 2]
