"""Hybrids, whose recurrent layers fork their state where completions share a prompt."""

import pytest
import torch

from algorithms.config.model import LoraConfig
from algorithms.config.rollout import RolloutConfig
from algorithms.engines.builtin import continuous
from algorithms.models.loading import add_adapters, recompute_layers_in_backward
from algorithms.models.pairs import Pair
from algorithms.models.policy import Policy
from algorithms.models.probe import choose_attention
from algorithms.models.recurrent.kernels import delta_kernel_problem
from tests.algorithms.test_shared_prefix import gradients
from tests.tiny import builtin_engine, generated
from tests.tiny_families import HYBRIDS, tiny_hybrid

SYSTEM = [2 + at % 11 for at in range(70)]  # longer than a chunk of the delta rule
PROMPTS = [[*SYSTEM, 3, 4], [*SYSTEM, 5], [9, 2], [5]]
COMPLETIONS = [[7], [2, 3], [4 + at % 7 for at in range(100)], [4 + at % 7 for at in range(20)] + [2, 2]]
PAIRS = [Pair.of(prompt, completion) for prompt in PROMPTS for completion in COMPLETIONS]


def sharing(model):
    policy = Policy(model, 1.0)
    choose_attention(policy, SYSTEM, 200, try_sharing=True)
    assert policy.shares_prefix
    return policy


@pytest.mark.parametrize(("family", "lora"), [*((family, 0) for family in HYBRIDS), ("qwen3_5_text", 2)])
def test_log_probabilities_and_gradients_equal_the_plain_passes(family, lora):
    model = add_adapters(tiny_hybrid(family), LoraConfig(lora)) if lora else tiny_hybrid(family)
    expected = []
    for prompt, completion, *_ in PAIRS:
        logits = model(torch.tensor([[*prompt.tokens, *completion]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected.append(logits.log_softmax(-1)[range(len(completion)), completion])
    expected = torch.cat(expected) / 10  # so that gradients are of the order of 1
    expected_gradients = gradients(model, expected)
    policy = sharing(model)
    recompute_layers_in_backward(model)
    padded = policy(PAIRS).logprobs
    found = torch.cat([row[: len(pair.completion)] for row, pair in zip(padded, PAIRS, strict=True)]) / 10
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model, found), expected_gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_refilled_batch_samples_what_transformers_generate_does(family):
    requests = [(prompt, (number, member)) for number, prompt in enumerate(PROMPTS) for member in range(3)]
    config = RolloutConfig(12)
    expected = generated(builtin_engine(Policy(tiny_hybrid(family), 1.0), 1), config, requests)
    found = generated(builtin_engine(sharing(tiny_hybrid(family)), 5), config, requests)
    assert len({len(one.tokens) for one in expected}) > 2
    assert [one.tokens for one in found] == [one.tokens for one in expected]


def test_so_does_one_that_decodes_ahead_as_on_a_gpu(monkeypatch):
    requests = [(prompt, (number, member)) for number, prompt in enumerate(PROMPTS) for member in range(3)]
    engine = builtin_engine(sharing(tiny_hybrid()), 5)
    expected = generated(engine, RolloutConfig(20), requests)
    monkeypatch.setattr(continuous, "runs_ahead", lambda _: True)
    monkeypatch.setattr(continuous, "trusts_decoding_kernels", lambda *_: False)
    assert [one.tokens for one in generated(engine, RolloutConfig(20), requests)] == [one.tokens for one in expected]


def test_a_prompt_is_read_once_for_all_its_completions():
    policy = sharing(tiny_hybrid())
    read = []
    policy.model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    written = generated(builtin_engine(policy), RolloutConfig(1), [(SYSTEM, (member,)) for member in range(8)])
    policy([Pair.of(SYSTEM, [2 + member, *one.tokens]) for member, one in enumerate(written)])
    assert read == [70, 8, 69 + 2 * 8]


def test_the_check_of_the_kernels_passes_the_reference_code_and_names_a_missing_package():
    assert delta_kernel_problem(torch.device("cpu"), packages=()) is None
    assert "no_such_kernels" in delta_kernel_problem(torch.device("cpu"), packages=("no_such_kernels",))
