"""Each family that sees, tiny and random, against transformers' plain pass over pixels, one sequence at a time."""

import functools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from algorithms.config.job import ModelFiles, Recipe
from algorithms.config.model import LoraConfig, ModelConfig
from algorithms.config.rollout import RolloutConfig
from algorithms.data.chat_format import ChatFormat
from algorithms.data.conversation import Conversation
from algorithms.data.encoding import Encoder
from algorithms.engines.engine import Sampling, Stop, complete
from algorithms.engines.vllm.images import VllmImages
from algorithms.images.marks import as_blocks, marks_in
from algorithms.images.store import temporary_store
from algorithms.images.tokens import with_placeholders
from algorithms.model_input import ModelInput
from algorithms.models.actor import Actor
from algorithms.models.loading import recompute_layers_in_backward
from algorithms.models.packing import PackedRow
from algorithms.models.pairs import Pair
from algorithms.models.vision.encoder import pixels_of
from tests.tiny import builtin_engine
from tests.tiny_families import SEEING, noise, processor_of

FIRST, SECOND, TALL = (temporary_store().add(image) for image in (noise(0), noise(1), noise(2, 16, 40)))
TEXTS = [f"{FIRST}What?", f"{SECOND}What?", f"Compare {TALL}{FIRST} with\n{SECOND}.", "No image here."]
COMPLETIONS = [[40, 41, 42], [50, 51, 52, 53, 54]]
MAX_LENGTH = 300


def load_actor(folder, vision="frozen", lora=0, **changes):
    model = ModelConfig(str(folder), dtype="float32", vision=vision, lora=LoraConfig(lora), **changes)
    files = ModelFiles(str(folder), str(folder), None)
    return Actor.load(Recipe(model=model), files, torch.device("cpu"), [5, 6, 7, 8], MAX_LENGTH)


@pytest.fixture(scope="module")
def load(seeing_model):
    return lambda family, *settings, **changes: load_actor(seeing_model(family), *settings, **changes)


@pytest.fixture(scope="module")
def actor_of(load):
    return functools.cache(load)


def prompt_of(actor, text):
    rendered = ChatFormat(actor.tokenizer, {}).prompt([{"role": "user", "content": text}], Conversation())
    return ModelInput.of(Encoder(actor.tokenizer, frozenset()).encode(rendered))


def plain_inputs(actor, text, completion=()):
    """What transformers' own processor makes of the message, followed by the completion."""
    processor = processor_of(actor.files.tokenizer)
    messages = [{"role": "user", "content": as_blocks(text)}]
    rendered = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = [temporary_store().open(mark.digest) for mark in marks_in(text)]
    inputs = dict(
        processor(text=[rendered], images=[images] if images else None, return_tensors="pt", add_special_tokens=False)
    )
    del inputs["attention_mask"]
    for name, more in (
        ("input_ids", completion),
        *((types, [0] * len(completion)) for types in ("token_type_ids", "mm_token_type_ids")),
    ):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.tensor([more], dtype=torch.long)], dim=1)
    return inputs


def plain_logprobs(model, actor, text, completion):
    logits = model(**plain_inputs(actor, text, completion), use_cache=False).logits[0, -len(completion) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def plain_model(actor):
    return transformers.AutoModelForImageTextToText.from_pretrained(actor.files.weights).eval()


def gradients(model, logprobs):
    weights = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(1))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(trained, torch.autograd.grad((logprobs * weights).sum(), [*trained.values()]), strict=True))


@pytest.mark.parametrize("family", SEEING)
def test_a_prompt_has_the_token_ids_of_transformers_processor(actor_of, family):
    actor = actor_of(family)
    for text in TEXTS:
        ours = with_placeholders(prompt_of(actor, text).tokens, actor.policy.inputs.placeholder)
        assert ours == plain_inputs(actor, text)["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("family", "shared"), [*((family, True) for family in SEEING), ("qwen3_vl", False), ("idefics3", False)]
)
def test_log_probabilities_and_gradients_equal_the_plain_passes(load, family, shared):
    actor = load(family, "trained", shared_prefix=shared)
    assert actor.policy.shares_prefix == (shared and family != "gemma3")
    recompute_layers_in_backward(actor.policy.model)
    cases = [(text, completion) for text in TEXTS for completion in COMPLETIONS]
    padded = actor.policy([Pair(prompt_of(actor, text), completion) for text, completion in cases]).logprobs
    found = torch.cat([row[: len(completion)] for row, (_, completion) in zip(padded, cases, strict=True)])
    model = plain_model(actor)
    expected = torch.cat([plain_logprobs(model, actor, *case) for case in cases])
    assert (expected[:8] - expected[8:16]).abs().max() > 0.01  # the two images of one size
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(actor.policy.model, found), gradients(model, expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_packed_positions_are_exactly_those_that_transformers_computes(actor_of, family):
    actor = actor_of(family)
    cases = [(text, completion) for text in TEXTS[:3] for completion in COMPLETIONS]
    row = PackedRow.of([Pair(prompt_of(actor, text), completion) for text, completion in cases])
    packed = actor.policy.inputs.packed_positions(row)
    model = plain_model(actor)
    seen = []
    model.get_decoder().register_forward_pre_hook(
        lambda _, __, kwargs: seen.append(kwargs["position_ids"]), with_kwargs=True
    )
    for (text, completion), path in zip(cases, row.pair_paths, strict=True):
        model(**plain_inputs(actor, text, completion[:-1]), use_cache=False)
        assert torch.equal(packed[..., [at for segment in path for at in row.segments[segment]]], seen[-1])


@pytest.mark.parametrize(
    ("family", "shared"), [*((family, True) for family in SEEING), ("qwen3_vl", False), ("idefics3", False)]
)
def test_greedy_decoding_follows_the_plain_pass(actor_of, family, shared):
    actor = actor_of(family) if shared else actor_of(family, shared_prefix=False)
    sampling = Sampling(RolloutConfig(6), Stop(frozenset()), None, 6)
    texts = [*TEXTS, TEXTS[0], TEXTS[3]]
    found = complete(builtin_engine(actor.policy, 5), [(prompt_of(actor, text), sampling) for text in texts])
    model = plain_model(actor)
    for text, generation in zip(texts, found, strict=True):
        logits = model(**plain_inputs(actor, text, generation.tokens), use_cache=False).logits[0, -7:-1]
        logits[:, sorted(actor.policy.inputs.unsampled_ids)] = -torch.inf
        assert generation.tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
def test_a_frozen_tower_runs_once_for_generation_reference_and_update(load, family):
    actor = load(family, lora=2)
    calls = []
    actor.policy.inputs.modules[0].register_forward_hook(lambda *_: calls.append(None))
    prompts = [prompt_of(actor, text) for text in TEXTS[:2] for _ in range(4)]
    requests = [(prompt, Sampling(RolloutConfig(3), Stop(frozenset()), (at,), 3)) for at, prompt in enumerate(prompts)]
    written = complete(builtin_engine(actor.policy, merges_lora=True), requests)
    pairs = [Pair(prompt, generation.tokens) for prompt, generation in zip(prompts, written, strict=True)]
    with torch.no_grad(), actor.policy.model.disable_adapter():
        actor.policy(pairs)
    actor.policy(pairs).logprobs.sum().backward()
    assert len(calls) == 2
    assert not any(weight.requires_grad for module in actor.policy.inputs.modules for weight in module.parameters())


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_trained_tower_gets_a_gradient_of_zero_from_a_pass_without_images(load, family):
    actor = load(family, "trained")
    pair = Pair(prompt_of(actor, TEXTS[3]), COMPLETIONS[0])
    found = gradients(actor.policy.inputs.modules[0], actor.policy([pair]).logprobs)
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_an_image_token_is_never_sampled(load, family):
    actor = load(family)
    placeholder = actor.policy.inputs.placeholder
    head = actor.policy.language_model.get_output_embeddings()
    head.bias = torch.nn.Parameter(torch.zeros(len(head.weight)).index_fill(0, torch.tensor(placeholder), 30.0))
    sampling = Sampling(RolloutConfig(8), Stop(frozenset()), (1,), 8)
    [generation] = complete(builtin_engine(actor.policy), [(prompt_of(actor, TEXTS[0]), sampling)])
    assert placeholder not in generation.tokens


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_vllm_gets_the_prompt_as_the_template_wrote_it(actor_of, family):
    actor = actor_of(family)
    messages = [{"role": "user", "content": as_blocks(TEXTS[2])}]
    rendered = actor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids, digests = VllmImages(actor).split(list(prompt_of(actor, TEXTS[2]).tokens))
    assert ids == actor.tokenizer.encode(rendered, add_special_tokens=False)
    assert digests == [TALL.digest, FIRST.digest, SECOND.digest]


@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "qwen2_5_vl"])
@settings(max_examples=30)
@given(width=st.integers(1, 150), height=st.integers(1, 150))
def test_the_tokens_counted_from_an_images_size_are_those_that_the_tower_gives(actor_of, family, width, height):
    actor = actor_of(family)
    form = actor.tokenizer.image_format
    with torch.no_grad():
        features = actor.policy.inputs.run_tower(pixels_of(form, [Image.new("RGB", (width, height))]))
    _, rows, columns = form.expansion(width, height)
    assert features.size(1) == rows * columns
