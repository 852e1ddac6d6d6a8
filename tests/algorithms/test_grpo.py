"""Advantages and losses against values worked out by hand."""

import math

import pytest
import torch

from algorithms.config.algo import GRPOConfig
from algorithms.grpo import GRPO
from algorithms.losses import Tokens, Totals
from algorithms.rloo import RLOO

NAN = math.nan


def advantages(algorithm, rewards, **settings):
    return algorithm(GRPOConfig(**settings)).advantages(torch.tensor(rewards, dtype=torch.float64)).flatten().tolist()


@pytest.mark.parametrize(("scale", "spreads"), [("group", (1, 12**0.5)), ("batch", (5.5**0.5,) * 2), ("none", None)])
def test_an_advantage_is_the_distance_from_the_groups_mean(scale, spreads):
    first, second = [spread + 1e-4 for spread in spreads] if spreads else (1, 1)
    expected = [-1 / first, 0, 1 / first, -2 / second, -2 / second, 4 / second]
    assert advantages(GRPO, [[0, 1, 2], [0, 0, 6]], scale_rewards=scale) == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", [GRPO, RLOO])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_a_missing_reward_is_not_a_zero(algorithm, scale):
    rewards = [[1, 1, NAN, 1], [NAN, NAN, NAN, NAN], [NAN, 0.3, NAN, NAN]]
    assert advantages(algorithm, rewards, scale_rewards=scale) == [0] * 12


def test_rloo_compares_with_the_mean_of_the_others():
    assert advantages(RLOO, [[0, 1, 5, NAN]], scale_rewards="none") == [-3, -1.5, 4.5, 0]


def loss_of(ratios, credit, mask, totals, ref=None, **settings):
    logprobs = torch.tensor(ratios).log().requires_grad_()
    tokens = Tokens(logprobs, torch.zeros_like(logprobs), ref, torch.tensor(credit)[:, None], torch.tensor(mask), None)
    loss = GRPO(GRPOConfig(**settings)).loss(tokens, totals)
    return loss.value.item(), torch.autograd.grad(loss.value, logprobs)[0].tolist()


@pytest.mark.parametrize(
    ("loss_type", "expected"), [("dapo", (-2 * 2 + 1) / 3), ("grpo", (-2 + 1) / 2), ("dr_grpo", (-2 * 2 + 1) / 20)]
)
def test_a_masked_row_leaves_numerator_and_denominator(loss_type, expected):
    ratios, mask = [[1.0, 1.0], [1.0, 9.0], [9.0, 9.0]], [[1.0, 1.0], [1.0, 0.0], [0.0, 0.0]]
    value, gradient = loss_of(ratios, [2.0, -1.0, -50.0], mask, Totals(2, 3, 10), loss_type=loss_type)
    assert value == pytest.approx(expected)
    assert gradient[1][1] == 0 and gradient[2] == [0, 0]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_batch_with_every_row_masked_is_finite(loss_type, level):
    settings = {"loss_type": loss_type, "importance_sampling_level": level}
    assert loss_of([[2.0]], [1.0], [[0.0]], Totals(0, 0, 10), **settings) == (0, [[0]])


def test_clipping_has_two_bounds_and_only_stops_gains():
    ratios, totals = [[1.25, 1.5, 0.5], [1.5, 0.85, 0.5]], Totals(2, 1, 10)
    value, gradient = loss_of(ratios, [1.0, -1.0], [[1.0] * 3] * 2, totals, epsilon=0.2, epsilon_high=0.28)
    assert value == pytest.approx(-(1.25 + 1.28 + 0.5) + (1.5 + 0.85 + 0.8), abs=1e-6)
    assert gradient == [pytest.approx([-1.25, 0, -0.5]), pytest.approx([1.5, 0.85, 0])]


@pytest.mark.parametrize(("corrected", "weight"), [(False, 1), (True, 2)])
def test_the_kl_term(corrected, weight):
    ref = torch.tensor([[math.log(2) - 1]])
    value, _ = loss_of([[2.0]], [0.0], [[1.0]], Totals(1, 1, 10), ref, beta=0.5, use_bias_correction_kl=corrected)
    assert value == pytest.approx(0.5 * weight * (math.exp(-1) + 1 - 1))
