"""The loop in one process, on the tiny task."""

import json
import logging
import math
import re
import shutil
import statistics

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerState

from algorithms.config.job import ModelFiles
from algorithms.config.model import LoraConfig, ModelConfig
from algorithms.grpo import GRPO
from algorithms.losses import Loss
from algorithms.models import actor
from algorithms.models.loading import load_trainable_model
from algorithms.models.pairs import Pair
from algorithms.models.policy import Policy
from algorithms.system.control import Stopped
from rewards.errors import RunError
from tests.support import StopAfter, assert_close, column, history, is_logged, outcome_of, rows, weights
from tests.tiny import save_tiny_model


@pytest.mark.parametrize("algo", ["grpo", "dapo", "dr_grpo", "gspo", "rloo"])
@pytest.mark.slow
def test_every_preset_learns(train, algo):
    run = train(f"algo={algo}", "train.max_steps=25", "algo.num_generations=8", "algo.mask_truncated_completions=false")
    rewards = column(run, "reward")
    assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.4


def test_the_record_has_every_generic_metric_of_a_real_trl_run(train, shared_data):
    original = (shared_data.parent / "originals" / "expert_cache.trainer_state.txt").read_text()
    keys = {
        key for key in re.findall(r'"([\w/]+)":', original.partition('"stateful_callbacks"')[0]) if "cache" not in key
    }
    run = train("algo.beta=0.04")
    state = TrainerState.load_from_json(run / "trainer_state.json")
    assert keys - vars(state).keys() <= state.log_history[1].keys()
    assert {"time/generate", "time/reward", "time/reference", "time/update"} <= state.log_history[1].keys()


def test_the_record_agrees_with_the_completions(train):
    run = train("train.logging_steps=4", "train.eval_steps=50%")
    completions, entries = rows(run / "completions.jsonl"), history(run)
    assert [(e["step"], "loss" in e, "eval_reward" in e) for e in entries] == [
        (0, False, True),
        (3, False, True),
        (4, True, False),
        (6, True, True),
    ]
    assert [row["step"] for row in completions] == [step for step in range(1, 7) for _ in range(12)]
    for key, field in {
        "reward": "reward",
        "completions/mean_length": "tokens",
        "completions/clipped_ratio": "truncated",
    }.items():
        assert entries[2][key] == pytest.approx(statistics.fmean(row[field] for row in completions[:48]))
    trained, held_out = (
        {row["source"] for row in rows(run / f)} for f in ("completions.jsonl", "eval_completions.jsonl")
    )
    assert (len(trained), len(held_out), trained & held_out) == (7, 3, set())
    assert entries[-1]["epoch"] == pytest.approx(18 / 7)


def test_log_prompts_limits_the_completions_that_are_written(train):
    assert [row["group"] for row in rows(train("train.log_prompts=1") / "completions.jsonl")] == [0] * 24


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
@pytest.mark.slow
def test_how_a_step_is_cut_does_not_change_it(train, loss_type):
    same = [f"algo.loss_type={loss_type}", "algo.beta=0.1", "algo.num_iterations=2", "train.max_steps=3"]
    same += ["train.optim=sgd", "train.learning_rate=0.1"]
    whole = train(*same)
    for cut in ("train.micro_batch_tokens=1", "train.micro_batch_tokens=30", "rollout.batch_size=5"):
        assert_close(train(*same, cut), whole)
    assert_close(train(*same, "train.gradient_checkpointing=true"), whole)
    assert_close(train(*same, "model.shared_prefix=false", "train.micro_batch_tokens=50"), whole)


@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.slow
def test_a_run_that_is_stopped_again_and_again_ends_bit_identical(train, reward_file, lora):
    noisy = reward_file("return [len(c[0]['content']) + random.random() for c in completions]")
    same = [noisy, f"model.lora.r={lora}", "algo.beta=0.1", "algo.num_iterations=2", "train.logging_steps=4"]
    same += ["train.lr_scheduler_type=cosine", "train.warmup_steps=2"]
    expected, stops = outcome_of(train(*same)), 0
    for heartbeats in range(5, 1000, 7):
        try:
            run = train(*same, name="stopped", control=StopAfter(heartbeats))
            break
        except Stopped:
            stops += 1
    assert stops > 3
    assert outcome_of(run) == expected


def test_checkpoints_are_pruned_and_a_damaged_one_is_set_aside(train, caplog):
    run = train("train.save_steps=2", "train.eval_steps=6", "train.save_total_limit=2", name="run")
    expected = outcome_of(run)
    assert sorted(path.name for path in run.glob("*checkpoint*")) == ["checkpoint-4", "checkpoint-6"]
    file = run / "checkpoint-6" / "optimizer.pt"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    shutil.rmtree(run / "final")
    train("train.save_steps=2", "train.eval_steps=6", "train.save_total_limit=2", name="run")
    assert "checkpoint-6 is damaged (optimizer.pt" in caplog.text and "Going back to checkpoint-4" in caplog.text
    assert outcome_of(run) == expected


@pytest.mark.parametrize(
    ("every", "steps"), [("0.5", [3, 6]), ("0.000001s", [1, 2, 3, 4, 5, 6]), ("1h", [6]), ("0", [6])]
)
def test_checkpoints_come_by_share_or_time_and_at_the_end(train, every, steps):
    run = train(f"train.save_steps={every}", "train.save_total_limit=9", "train.eval_steps=0")
    assert sorted(int(path.name[11:]) for path in run.glob("checkpoint-*")) == steps


def test_the_final_model_loads_in_plain_transformers_or_peft(train):
    for lora, loader in ((0, AutoModelForCausalLM), (2, AutoPeftModelForCausalLM)):
        run = train(f"model.lora.r={lora}")
        model, tokenizer = loader.from_pretrained(run / "final"), AutoTokenizer.from_pretrained(run / "final")
        last = rows(run / "eval_completions.jsonl")[-1]
        prompt = tokenizer.apply_chat_template(last["prompt"], return_tensors="pt")["input_ids"]
        output = model.generate(input_ids=prompt, max_new_tokens=8)[0, prompt.size(1) :]
        assert tokenizer.decode(output, skip_special_tokens=True) == last["completion"]


@pytest.mark.parametrize(("lora", "beta", "loads"), [(0, 0, 0), (2, 0.1, 0), (0, 0.1, 1)])
def test_a_second_model_is_loaded_only_for_a_full_fine_tune_with_kl(train, monkeypatch, lora, beta, loads):
    calls, load = [], actor.load_base_model
    monkeypatch.setattr(actor, "load_base_model", lambda *args, **kw: calls.append(args) or load(*args, **kw))
    run = train(f"model.lora.r={lora}", f"algo.beta={beta}")
    assert len(calls) == loads
    assert (column(run, "kl")[0] < 1e-8 < 1e-4 < column(run, "kl")[-1]) if beta else not is_logged(run, "kl")


def test_truncated_completions_leave_the_loss_and_its_denominator(train):
    run = train("algo.mask_truncated_completions=true", "train.max_steps=1")
    kept = [row for row in rows(run / "completions.jsonl") if not row["truncated"]]
    by_hand = -sum(row["advantage"] * row["tokens"] for row in kept) / sum(row["tokens"] for row in kept)
    assert 0 < len(kept) < 12
    assert column(run, "loss") == [pytest.approx(by_hand, abs=1e-6)]


def test_a_step_with_every_completion_masked_changes_nothing(train, tiny_model, monkeypatch):
    monkeypatch.setattr(actor, "stop_token_ids", lambda *_: frozenset())
    run = train("algo=dapo", "train.weight_decay=0.5", "train.max_steps_without_signal=null")
    assert column(run, "completions/clipped_ratio") == [1] * 6 and column(run, "loss") == [0] * 6
    torch.testing.assert_close(weights(run), AutoModelForCausalLM.from_pretrained(tiny_model).state_dict())


def test_flat_groups_raise_a_warning_and_a_zero_loss_does_not(train, reward_file, caplog):
    run = train("algo.loss_type=grpo")
    assert column(run, "loss") == pytest.approx([0] * 6, abs=1e-6) and "No learning signal" not in caplog.text
    run = train(reward_file("return [len(prompt[0]['content']) for prompt in _['prompts']]"))
    assert column(run, "frac_reward_zero_std") == [1] * 6 and min(column(run, "reward_std")) > 0
    assert "No learning signal: in 100% of groups" in caplog.text


def poisoned(calls):
    class Poisoned(GRPO):
        count = 0

        def loss(self, tokens, totals):
            self.count += 1
            loss = super().loss(tokens, totals)
            return Loss(loss.value * (math.nan if self.count in calls else 1), loss.per_token)

    return Poisoned


def test_a_loss_that_is_not_finite_never_reaches_the_weights(train, tmp_path):
    run = train(algorithm=poisoned({2, 3}))
    assert [entry["step"] for entry in history(run) if entry.get("skipped_updates")] == [2, 3]
    assert all(weight.isfinite().all() for weight in weights(run).values())
    json.loads((run / "trainer_state.json").read_text(), parse_constant=pytest.fail)
    with pytest.raises(RunError, match="not finite in 3 updates"):
        train("train.save_steps=1", name="hopeless", algorithm=poisoned({2, 3, 4}))
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "hopeless" / "checkpoint-3")
    assert all(weight.isfinite().all() for weight in saved.parameters())


def test_the_schedule_warms_up_and_decays(train):
    run = train("train.lr_scheduler_type=linear", "train.warmup_steps=0.3", "train.learning_rate=0.004")
    assert column(run, "learning_rate") == pytest.approx([0, 0.002, 0.004, 0.003, 0.002, 0.001])


def test_a_schedule_takes_its_own_options(train):
    squared = ["train.lr_scheduler_type=polynomial", "+train.lr_scheduler_kwargs={power:2,lr_end:0}"]
    run = train(*squared, "train.learning_rate=0.004", "train.max_steps=2", "train.warmup_steps=0")
    assert column(run, "learning_rate") == pytest.approx([0.004, 0.001])


def test_epochs_set_the_number_of_steps(train):
    assert history(train("train.max_steps=null", "train.num_train_epochs=1.5"))[-1]["step"] == math.ceil(1.5 * 7 / 3)


@pytest.mark.parametrize(
    "setting",
    ["model.quantization=4bit", "model.quantization=8bit", "train.optim=adamw_8bit", "train.optim=lion_8bit"],
)
@pytest.mark.slow
def test_bitsandbytes_bases_and_optimisers_train_and_resume(train, tmp_path_factory, caplog, setting):
    caplog.set_level(logging.INFO)
    model = save_tiny_model(
        tmp_path_factory.mktemp("wide"), hidden_size=128, intermediate_size=128, initializer_range=0.03
    )
    same = [f"model.path={model}", "model.lora.r=32", "algo.beta=0.01", "train.learning_rate=0.0003"]
    expected = outcome_of(train(*same, setting))
    with pytest.raises(Stopped):
        train(*same, setting, name="stopped", control=StopAfter(70))
    assert outcome_of(train(*same, setting, name="stopped")) == expected != outcome_of(train(*same))
    assert "Resuming from" in caplog.text and "not shared" not in caplog.text


@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_gradients_flow_through_a_quantised_base(tmp_path, quantization):
    folder = str(save_tiny_model(tmp_path, hidden_size=128, intermediate_size=128, initializer_range=0.03))

    def gradient(quantization):
        config = ModelConfig(folder, dtype="float32", quantization=quantization, lora=LoraConfig(r=4))
        policy = Policy(load_trainable_model(config, ModelFiles(folder, folder, None), torch.device("cpu"), 0), 1.0)
        with torch.no_grad():  # as when generating, which comes first
            policy([Pair.of([2], [3])])
        policy([Pair.of([2, 3, 4], [5, 6, 7, 8])]).logprobs.sum().backward()
        return torch.cat(
            [w.grad.flatten() for name, w in policy.named_parameters() if "layers.0.self_attn.v_proj.lora_B" in name]
        )

    assert torch.cosine_similarity(gradient(quantization), gradient(None), dim=0) > 0.9


def test_tensorboard_gets_each_step(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train("train.report_to=[tensorboard]")
    events = EventAccumulator(str(run / "logs" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(column(run, "reward"))
    assert [event.step for event in events.Scalars("eval/reward")] == [0, 3, 6]


def test_skipping_groups_without_advantage_and_folding_adapters_change_nothing(train, reward_file, monkeypatch):
    from algorithms.models.policy import Policy
    from launcher.planning.sizing.batch_sizes import Workload

    settings = [reward_file("return [c[0]['content'].count('aa') for c in completions]"), "model.lora.r=4"]
    sizes, forward = [], Policy.forward
    monkeypatch.setattr(
        Policy, "forward", lambda self, pairs, **more: sizes.append(len(pairs)) or forward(self, pairs, **more)
    )
    quick, fewer = train(*settings), sum(sizes)
    monkeypatch.setattr(GRPO, "loss_is_zero_without_advantage", False)
    monkeypatch.setattr(Workload, "folds", False)
    plain = train(*settings)
    assert fewer < sum(sizes) - fewer and any(column(plain, "grad_norm"))
    assert rows(quick / "completions.jsonl") == rows(plain / "completions.jsonl")
    torch.testing.assert_close(weights(quick), weights(plain), atol=2e-5, rtol=0)
