"""The shared-prefix path against the model's own forward pass, one completion at a time."""

import pytest
import torch

from algorithms.config.model import LoraConfig
from algorithms.models.cpu_matmul import _onednn_linear, use_fastest_matmul
from algorithms.models.loading import add_adapters, recompute_layers_in_backward
from algorithms.models.packing_obstacles import obstacle_to_sharing
from algorithms.models.pairs import Pair
from algorithms.models.policy import Policy
from algorithms.models.probe import choose_attention
from tests.tiny import ARCHITECTURES, tiny_network

TEMPERATURE = 0.7
LONG, SHORT, SINGLE = [3, 4, 5, 6, 7, 8, 9], [9, 2], [5]
PAIRS = [
    *(Pair.of(LONG, completion) for completion in ([2, 3, 4, 0], [7], [2, 3, 4, 0], [9, 9, 8, 7, 6, 5])),
    *(Pair.of(SHORT, completion) for completion in ([4, 4], [5, 6, 7])),
    Pair.of(SINGLE, [6, 2, 0]),
]


def plain(model):
    logprobs, entropies = torch.zeros(len(PAIRS), 6), torch.zeros(len(PAIRS), 6)
    for row, (prompt, completion, *_) in enumerate(PAIRS):
        logits = model(torch.tensor([[*prompt.tokens, *completion]])).logits[0, len(prompt) - 1 : -1]
        distribution = torch.distributions.Categorical(logits=logits / TEMPERATURE)
        logprobs[row, : len(completion)] = distribution.log_prob(torch.tensor(completion))
        entropies[row, : len(completion)] = distribution.entropy().detach()
    return logprobs, entropies


def gradients(model, logprobs):
    weights = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(1))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(trained, torch.autograd.grad((logprobs * weights).sum(), list(trained.values())), strict=True))


def assert_matches_plain_forward(model, *, shared, checkpointing=False):
    expected, expected_entropy = plain(model)
    expected_gradients = gradients(model, expected)
    use_fastest_matmul(model)
    policy = Policy(model, TEMPERATURE)
    choose_attention(policy, LONG, max_length=13, try_sharing=True)
    if checkpointing:
        recompute_layers_in_backward(model)
    outputs = policy(PAIRS)
    logprobs, entropy = outputs.logprobs, outputs.entropy
    assert policy.shares_prefix == shared
    torch.testing.assert_close((logprobs, entropy), (expected, expected_entropy), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(model, logprobs), expected_gradients, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_and_gradients_equal_the_plain_forwards(architecture, checkpointing):
    assert_matches_plain_forward(tiny_network(architecture), shared=True, checkpointing=checkpointing)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "granitemoe"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}], ids=str)
def test_so_do_those_of_adapters(architecture, options):
    if architecture == "granitemoe" and "use_dora" in options:  # which experts cannot have
        options = options | {"target_modules": ["q_proj", "o_proj"]}
    model = add_adapters(tiny_network(architecture), LoraConfig(r=2, alpha=4, **options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    assert_matches_plain_forward(model, shared=True, checkpointing=True)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [0, 2])
def test_so_do_those_of_layers_wide_enough_for_another_matrix_library(lora, checkpointing):
    model = tiny_network("qwen2", hidden_size=128, intermediate_size=128, initializer_range=0.03)
    model = add_adapters(model, LoraConfig(r=lora)) if lora else model
    assert_matches_plain_forward(model, shared=True, checkpointing=checkpointing)


UNSHAREABLE = {
    "mistral": ({"sliding_window": 4}, "window of 4"),
    "gemma2": ({"head_dim": 8, "attn_implementation": "eager"}, "soft-caps"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "recurrent"),
    "bloom": ({}, "ALiBi"),
}


@pytest.mark.parametrize("architecture", UNSHAREABLE)
def test_an_architecture_that_cannot_share_gets_ordinary_batches(architecture):
    changes, reason = UNSHAREABLE[architecture]
    model = tiny_network(architecture, **changes)
    assert reason in obstacle_to_sharing(model.config, max_length=13)
    assert_matches_plain_forward(model, shared=False)


def test_a_window_longer_than_any_sequence_is_no_obstacle():
    assert_matches_plain_forward(tiny_network("mistral", sliding_window=13), shared=True)


def test_the_probe_catches_an_obstacle_that_the_config_does_not_show():
    model = tiny_network()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    assert obstacle_to_sharing(model.config, max_length=13) is None
    assert_matches_plain_forward(model, shared=False)


def test_each_prompt_and_each_distinct_completion_runs_once():
    model, seen = tiny_network(), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    policy = Policy(model, TEMPERATURE)
    policy.share_prefix(True)
    policy(PAIRS)
    assert seen == [(6 + 4 + 1 + 6) + (1 + 2 + 3) + (0 + 3)]


def kept_for_backward(policy):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.shape) or tensor, lambda x: x):
        policy(PAIRS)
    return sizes


def test_no_logits_are_kept_and_checkpointing_keeps_less():
    policy = Policy(tiny_network(vocab_size=997), TEMPERATURE)
    policy.share_prefix(True)
    without = kept_for_backward(policy)
    recompute_layers_in_backward(policy.model)
    assert [shape for shape in without if 997 in shape] == [(997, 32)]  # the head's own weight
    assert len(kept_for_backward(policy)) < len(without) / 4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("trained", [True, False])
def test_onednn_gives_torchs_gradients_and_keeps_no_input_of_a_frozen_layer(trained):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(24, 40).requires_grad_(trained), torch.randn(2, 5, 24, requires_grad=True)
    wanted, kept = [inputs, *layer.parameters()][: 1 + 2 * trained], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        found = _onednn_linear(layer, inputs)
    assert sum(kept) == layer.weight.numel() + trained * inputs.numel()
    for loss in (torch.sum, torch.norm):
        ours = torch.autograd.grad(loss(found), wanted, retain_graph=True)
        torch.testing.assert_close(ours, torch.autograd.grad(loss(layer(inputs)), wanted))
