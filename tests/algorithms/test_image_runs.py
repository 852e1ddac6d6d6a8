"""Runs with images: each algorithm, environments, TRL as the oracle, ranks, and what comes after training."""

import io
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

from algorithms.algorithm import Rollout
from algorithms.config.algo import GRPOConfig
from algorithms.config.rollout import RolloutConfig
from algorithms.grpo import GRPO
from algorithms.images.marks import marks_in
from algorithms.losses import Tokens, Totals
from algorithms.models.pairs import Pair
from launcher.terminal import printable
from tests.algorithms.test_image_models import FIRST, SECOND, load_actor, prompt_of
from tests.algorithms.test_trl_parity import shake
from tests.envs.scripts import build, call, play, played, starts_of
from tests.image_tasks import write_image_task
from tests.support import REPOSITORY, Project, assert_close, column, launch, merged, outcome_of, rows, weights
from tests.tiny import builtin_engine
from tests.tiny_families import noise, processor_of

OWN = REPOSITORY / "tests" / "envs" / "own_image_envs.py"
SHORT = ["train.max_steps=2", "train.eval_steps=2"]


@pytest.fixture
def pictures(tmp_path, inputs, seeing_model, monkeypatch):
    """A function that gives a project whose task has images, for a family's tiny model."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    shutil.copy(REPOSITORY / "tests" / "scripted_reward.py", folder)
    return lambda family: Project(folder, write_image_task(Path(), inputs, seeing_model(family)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", "algo=ppo algo.beta=0.1"),
        ("gemma3", "algo=rloo model.lora.r=2 algo.beta=0.1"),
        ("idefics3", "algo=sft algo.num_generations=1 eval.metrics=[perplexity]"),
    ],
)
def test_an_algorithm_trains_the_language_model_and_leaves_the_tower(train, pictures, seeing_model, family, settings):
    run = train(*merged(pictures(family).inputs, [*SHORT, *settings.split()]), alone=True)
    assert min(column(run, "grad_norm")) > 0
    before = load_file(seeing_model(family) / "model.safetensors")
    changed = [name for name, weight in weights(run).items() if not torch.equal(weight, before.get(name, weight + 1))]
    assert changed
    assert not [name for name in changed if "vis" in name or "connector" in name or "projector" in name]


@pytest.mark.slow
def test_the_supervised_loss_is_that_of_the_plain_pass_and_reaches_a_trained_tower(train, pictures, seeing_model):
    words = ["algo=sft", "algo.num_generations=1", "model.vision=trained", "train.prompts_per_step=9"]
    words += ["train.max_steps=1", "train.eval_steps=0"]
    project = pictures("qwen2_5_vl")
    run = train(*merged(project.inputs, words), alone=True)
    actor = load_actor(seeing_model("qwen2_5_vl"))
    for file in project.folder.glob("*.png"):
        actor.tokenizer.image_format.add(file.read_bytes())
    logprobs = actor.policy([Pair.of(*row["demonstration"]) for row in rows(run / "examples")]).logprobs
    assert column(run, "loss") == pytest.approx([-logprobs.sum().item() / logprobs.count_nonzero().item()], abs=1e-5)
    before = load_file(seeing_model("qwen2_5_vl") / "model.safetensors")
    assert any("visual" in name and not torch.equal(weight, before[name]) for name, weight in weights(run).items())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_loss_and_gradients_equal_trls_on_its_own_rollout(seeing_model, tmp_path, family):
    folder = seeing_model(family)
    settings = {"num_generations": 4, "num_iterations": 2, "beta": 0.04, "epsilon": 0.05, "loss_type": "dapo"}
    actor = load_actor(folder, "trained")
    options = {"per_device_train_batch_size": 8, "max_completion_length": 6, "gradient_checkpointing": False}
    options |= {"generation_kwargs": {"suppress_tokens": sorted(actor.policy.inputs.unsampled_ids)}}
    args = trl.GRPOConfig(str(tmp_path), **settings, **options, use_cpu=True, bf16=False, report_to="none")
    asked = [{"prompt": [{"role": "user", "content": "What?"}], "image": noise(row // 4)} for row in range(8)]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    rewards = [0.0, 1.0, 0.5, 0.2, 1.0, 0.0, 0.3, 0.9]
    table = datasets.Dataset.from_list(asked)
    trainer = trl.GRPOTrainer(model, lambda **_: rewards, args, table, processing_class=processor_of(folder))
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(asked)
    written = zip(batch["completion_ids"], batch["completion_mask"].bool(), strict=True)
    prompts = [prompt_of(actor, f"{mark}What?") for mark in (FIRST, SECOND) for _ in range(4)]
    pairs = [Pair(prompt, ids[mask].tolist()) for prompt, (ids, mask) in zip(prompts, written, strict=True)]
    with torch.no_grad():
        old = actor.policy(pairs).logprobs
    for each in (model, actor.policy.model):
        shake(each, 1)
    expected = trainer._compute_loss(model, batch)
    expected.backward()

    grpo = GRPO(GRPOConfig(**settings))
    advantages = grpo.credit(Rollout(torch.tensor(rewards).view(2, 4), None, None)).advantages
    now = actor.policy(pairs)
    mask = batch["completion_mask"].float()
    loss = grpo.loss(Tokens(now.logprobs, old, old, advantages, mask, now.entropy), Totals(8, int(mask.sum()), 6))
    loss.value.backward()
    close = {"atol": 1e-5, "rtol": 1e-4}
    torch.testing.assert_close(loss.value, expected, **close)
    torch.testing.assert_close(
        [w.grad for w in actor.policy.parameters()], [w.grad for w in model.parameters()], **close
    )


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_turns_after_an_environments_images_are_sampled_as_they_are_scored(seeing_model, family):
    actor = load_actor(seeing_model(family))
    env = build(actor.tokenizer, RolloutConfig(200), _target_=f"{OWN}:Slides", max_turn_tokens=4, history="append")
    episodes, _ = played(builtin_engine(actor.policy), env, starts_of(env, [{"seed": 1}, {"seed": 2}]))
    for episode in episodes:
        assert len(marks_in(str([episode.example.prompt, episode.messages]))) == 3
        states = actor.policy.hidden_states([episode.pair])[0, episode.sampled]
        logits = actor.policy.language_model.lm_head(states)
        logits[:, sorted(actor.policy.inputs.unsampled_ids)] = -torch.inf
        assert logits.argmax(-1).tolist() == episode.own_tokens


def test_a_tools_image_is_read_as_an_observation(seeing_model):
    env = build(load_actor(seeing_model("qwen3_vl")).tokenizer, tools=[f"{OWN}:draw"])
    [episode], _ = play(env, [[call("draw", '{"seed": 1}'), "Done."]])
    assert "<tool_response>\n[6 image tokens]drawn" in episode.text
    assert not any(is_own for token, is_own in zip(episode.tokens, episode.sampled, strict=True) if token < 0)


def test_an_image_for_a_model_that_reads_only_text_loses_the_episode_with_a_reason(seeing_model):
    env = build(load_actor(seeing_model("qwen3_5"), "off").tokenizer, tools=[f"{OWN}:draw"], tool_calls="brackets")
    [episode], _ = play(env, [["draw[1]", "Done."]])
    assert "returned an image, which this model cannot see" in episode.error


def test_a_model_cannot_write_the_mark_of_an_image(seeing_model):
    env = build(load_actor(seeing_model("qwen3_vl")).tokenizer, _target_=f"{OWN}:Slides", max_turns=2)
    [episode], _ = play(env, [[str(FIRST), "Done."]], [{"seed": 1}])
    assert not marks_in(episode.messages[0]["content"])


@pytest.mark.processes
def test_two_ranks_with_a_trained_tower_are_killed_moved_and_resumed_to_the_same_bits(pictures, tmp_path, monkeypatch):
    project = pictures("qwen3_vl")
    words = ["hardware.processes=2", "model.vision=trained", "train.save_steps=2", "train.prompts_per_step=2"]
    words += ["algo.beta=0.01", "train.max_steps=4", "train.eval_steps=4"]
    project.launch(*words, f"runs_dir={tmp_path / 'whole'}")
    [whole] = (tmp_path / "whole").glob("[!.]*")
    prompts = [bool(marks_in(str(row["prompt"]))) for row in rows(whole / "completions.jsonl")[::4]]
    assert [False, True] in (sorted(prompts[at : at + 2]) for at in range(0, 8, 2))  # a rank has no image
    project.script("die", step=3, rank=1)
    project.launch(*words, code=1)
    for file in project.folder.glob("*.png"):
        file.unlink()
    project.folder.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    monkeypatch.setenv("RL_LAUNCH_CACHE", str(tmp_path / "another cache"))
    assert "resuming from step 2" in launch("resume", whole.name).out
    assert outcome_of(project.run) == outcome_of(whole)


@pytest.mark.processes
def test_zero_3_trains_as_one_process_does_though_its_ranks_have_unequally_many_images(train, pictures):
    project = pictures("idefics3")
    words = [*SHORT, "algo.beta=0.01", "train.optim=sgd", "train.learning_rate=0.1"]
    project.launch(*words, "hardware.processes=2", "hardware.zero_stage=3")
    assert_close(project.run, train(*merged(project.inputs, words), alone=True))


@pytest.mark.processes
def test_a_run_is_exported_with_its_processor_and_chats_about_an_image(pictures, monkeypatch):
    project = pictures("idefics3")
    project.launch(*SHORT, "model.lora.r=2", "+model.image_processor_kwargs.do_image_splitting=false", "name=eyes")
    answered = next(row for row in rows(project.run / "eval_completions.jsonl")[::-1] if marks_in(str(row["prompt"])))
    number = answered["prompt"][0]["content"][-2]
    child = project.launch("plan", "--json", "model.path=eyes").json[0]
    assert child["config"]["model"]["image_processor_kwargs"] == {"do_image_splitting": False}
    assert not transformers.AutoProcessor.from_pretrained(project.run / "final").image_processor.do_image_splitting
    files = sorted(project.folder.glob(f"picture {number}-*"))
    for folder, flags in (("adapters", []), ("merged", ["--merge"])):
        assert launch("export", "eyes", "-o", folder, *flags).code == 0
        processor = transformers.AutoProcessor.from_pretrained(folder)
        content = [
            *({"type": "image", "path": str(file)} for file in files),
            {"type": "text", "text": f"Row {number}?"},
        ]
        given = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        written = model.generate(**given, max_new_tokens=12, suppress_tokens=[processor.image_token_id])
        assert (
            processor.decode(written[0, given["input_ids"].size(1) :], skip_special_tokens=True)
            == answered["completion"]
        )
    lines = ["/image nothing.png", *(f"/image {file}" for file in files), f"Row {number}?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    chat = launch("chat", "eyes")
    assert "nothing.png cannot be read" in chat.err
    assert chat.out.startswith(printable(answered["completion"]))
