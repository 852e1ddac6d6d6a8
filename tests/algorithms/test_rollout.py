from collections import namedtuple

import pytest
import torch
from transformers import GenerationConfig

from algorithms.config.rollout import RolloutConfig
from algorithms.engines.sampler import Sampler
from algorithms.models.loading import stop_token_ids
from algorithms.models.pairs import Pair
from algorithms.models.policy import Policy
from tests.tiny import ARCHITECTURES, builtin_engine, generated, tiny_longrope, tiny_network, tiny_tokenizer

Request = namedtuple("Request", "prompt seed")
CONFIG = RolloutConfig(max_completion_length=12)
PROMPTS = [[3, 4, 5, 6, 7], [9], [8, 2, 2]]
REQUESTS = [Request(prompt, (7, group, member)) for group, prompt in enumerate(PROMPTS) for member in range(4)]


def generate(model, requests=REQUESTS, *, shared=True, batch_size=64, stop_ids=(0,), config=CONFIG):
    policy = Policy(model, config.temperature)
    policy.share_prefix(shared)
    return [one.tokens for one in generated(builtin_engine(policy, batch_size), config, requests, stop_ids)]


@torch.no_grad()
def without_any_cache(model, request):
    sampler, tokens = Sampler(CONFIG, [request.seed], torch.device("cpu")), []
    while len(tokens) < CONFIG.max_completion_length and 0 not in tokens:
        logits = model(torch.tensor([[*request.prompt, *tokens]])).logits[:, -1]
        tokens += sampler.choose(logits, [0], len(tokens)).tolist()
    return tokens


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_completions_are_those_of_a_plain_loop(architecture, shared):
    model = tiny_network(architecture)
    expected = [without_any_cache(model, request) for request in REQUESTS]
    assert len({len(tokens) for tokens in expected}) > 2
    assert generate(model, shared=shared) == expected


@pytest.mark.parametrize("shared", [True, False])
def test_under_longrope_each_token_is_as_if_its_sequence_were_alone(shared):
    model, prompts = tiny_longrope(switch=14), [[2 + at % 9 for at in range(size)] for size in (2, 7, 9, 14, 15, 20)]
    requests = [Request(prompt, (7, group, member)) for group, prompt in enumerate(prompts) for member in range(3)]
    expected = [without_any_cache(model, request) for request in requests]
    assert generate(model, requests, shared=shared) == expected
    pairs, policy = (
        [Pair.of(r.prompt, tokens) for r, tokens in zip(requests, expected, strict=True)],
        Policy(model := tiny_longrope(switch=14), 1.0),
    )
    assert any(len(prompt) < 14 < len(prompt) + len(completion) - 1 for prompt, completion, *_ in pairs)
    policy.share_prefix(shared)
    found = policy(pairs).logprobs
    policy.share_prefix(False)
    for row, (prompt, completion, *_) in zip(found, pairs, strict=True):
        logits = [
            model(torch.tensor([[*prompt.tokens, *completion[:at]]])).logits[0, -1] for at in range(len(completion))
        ]
        alone = torch.stack(logits).log_softmax(-1)[range(len(completion)), completion]
        torch.testing.assert_close(row[: len(completion)], alone, atol=1e-4, rtol=0)


def test_greedy_completions_are_those_of_transformers():
    model = tiny_network()
    outputs = [model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :] for prompt in PROMPTS]
    assert generate(model, [Request(prompt, None) for prompt in PROMPTS]) == [o.tolist() for o in outputs]


@pytest.mark.parametrize("batch_size", [1, 5])
def test_a_completion_does_not_depend_on_its_batch_or_place(batch_size):
    expected = generate(tiny_network())
    assert generate(tiny_network(), REQUESTS[::-1], batch_size=batch_size) == expected[::-1]


def test_prompts_run_once_and_finished_rows_leave():
    model, seen = tiny_network(), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    completions = generate(model)
    assert seen[0] == 5 + 3 + 1 and seen[1:4] == [len(REQUESTS)] * 3  # the first step is checked, and runs thrice
    assert sum(seen[3:]) == sum(map(len, completions)) < 12 * len(REQUESTS)


@pytest.mark.parametrize("shared", [True, False])
def test_the_checkpoints_own_sampling_settings_are_ignored(shared):
    expected = generate(tiny_network(), shared=shared)
    model = tiny_network()
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.01, top_k=1, repetition_penalty=9.0)
    assert generate(model, shared=shared) == expected


@pytest.mark.parametrize("shared", [True, False])
def test_every_declared_stop_token_ends_a_completion(shared):
    model = tiny_network()
    model.generation_config.eos_token_id = [5, 6]
    stop_ids = stop_token_ids(model, tiny_tokenizer())
    completions = generate(model, shared=shared, stop_ids=stop_ids)
    assert {tokens[-1] for tokens in completions} >= stop_ids == {0, 5, 6}
    assert not any(stop_ids.intersection(tokens[:-1]) for tokens in completions)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [5, 3, 1.5, 0.5]),
        ({"temperature": 0.5}, [25, 9, 2.25, 0.25]),
        ({"top_k": 3}, [5, 3, 1.5, 0]),
        ({"top_p": 0.7}, [5, 3, 0, 0]),
        ({"min_p": 0.2}, [5, 3, 1.5, 0]),
    ],
)
def test_samples_follow_the_requested_distribution(settings, weights):
    rows = list(range(10_000))
    config = RolloutConfig(max_completion_length=1, **settings)
    sampler = Sampler(config, [(row,) for row in rows], torch.device("cpu"))
    tokens = sampler.choose(torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(len(rows), 4), rows, 0)
    shares = (tokens.bincount(minlength=4) / len(rows)).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.015)
    assert [share == 0 for share in shares] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("shared", [True, False])
def test_a_stop_string_ends_a_completion_and_stays_in_it(shared):
    stops, decode = ["ab", "c ", "."], tiny_tokenizer().decode
    whole = generate(tiny_network(), stop_ids=())
    expected = [next((t[:n] for n in range(1, 13) if decode(t[:n]).endswith(tuple(stops))), t) for t in whole]
    config = RolloutConfig(max_completion_length=12, stop=stops)
    assert generate(tiny_network(), shared=shared, stop_ids=(), config=config) == expected != whole


@pytest.mark.parametrize("shared", [True, False])
def test_the_total_length_counts_the_prompt_and_may_fill_the_context(shared):
    config = RolloutConfig(max_completion_length=7, max_total_length=9)
    completions = generate(tiny_network("gpt2", max_position_embeddings=9), shared=shared, stop_ids=(), config=config)
    assert [len(tokens) for tokens in completions[::4]] == [4, 7, 6]


def test_no_stop_token_comes_before_the_least_length():
    stop_ids, config = range(10), RolloutConfig(max_completion_length=12, min_completion_length=3)
    assert min(map(len, generate(tiny_network(), stop_ids=stop_ids))) == 1
    assert min(map(len, generate(tiny_network(), stop_ids=stop_ids, config=config))) == 4
