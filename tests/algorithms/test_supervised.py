"""TRL's SFT and DPO trainers behind our settings."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from algorithms.system.control import Stopped
from rewards.errors import InputError, RunError
from tests.support import StopAfter, column, history, weights
from tests.tiny import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

EPOCHS = ("train.max_steps=null", "train.prompts_per_step=16", "train.eval_steps=0")
PROMPTS = ["abc", "b", "cdef", "dd", "efg", "fa", "gh", "hh", "ia"]


@pytest.fixture
def supervise(train, tmp_path):
    def run(algo, *words, table=None, **options):
        table = table or [{"prompt": prompt, "chosen": "aa", "rejected": "bb"} for prompt in PROMPTS]
        (tmp_path / "rows.json").write_text(json.dumps(table))
        same = [
            f"algo={algo}",
            f"dataset.path={tmp_path / 'rows.json'}",
            "algo.num_generations=1",
            "reward.function=null",
        ]
        return train(*same, *words, **options)

    return run


def test_sft_learns_the_completions_and_not_the_prompts(supervise, tmp_path):
    folder = save_tiny_model(tmp_path / "plain", attention_dropout=0.0)
    turns = [[{"role": "user", "content": p}, {"role": "assistant", "content": "aa"}] for p in PROMPTS]
    words = [f"model.path={folder}", "train.prompts_per_step=6", "train.micro_batch_tokens=30"]
    run = supervise("sft", *words, table=[{"messages": turn} for turn in turns])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny_tokenizer()
    total = 0
    for prompt in PROMPTS:
        ids = torch.tensor([[*tokenizer.encode(f"{prompt}.aa."), 0]])
        total += model(ids, labels=torch.cat([torch.full_like(ids[:, :-4], -100), ids[:, -4:]], 1)).loss.item()
    assert 6 * column(run, "loss")[0] + 3 * column(run, "eval_loss")[0] == pytest.approx(total, rel=1e-3)
    assert column(run, "eval_perplexity")[-1] < column(run, "eval_perplexity")[0] / 2


@pytest.mark.parametrize(("algo", "lora"), [("sft", 0), ("dpo", 0), ("dpo", 4)])
def test_a_stopped_run_resumes_to_the_same_weights(supervise, algo, lora):
    run = supervise(algo, f"model.lora.r={lora}")
    with pytest.raises(Stopped):
        supervise(algo, f"model.lora.r={lora}", name="stopped", control=StopAfter(7))
    resumed = supervise(algo, f"model.lora.r={lora}", name="stopped")
    assert [entry["step"] for entry in history(resumed)] == list(range(7))
    torch.testing.assert_close(weights(resumed), weights(run))
    if algo == "dpo":
        assert column(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-4) and column(run, "rewards/margins")[-1] > 0
        assert column(run, "eval_preference_accuracy")[-1] == 1


def test_a_run_that_diverges_fails_and_saves_nothing_of_it(supervise, tmp_path):
    with pytest.raises(RunError, match="not finite"):
        supervise("sft", "train.learning_rate=1e30", "train.optim=sgd", "train.eval_steps=0", name="diverged")
    assert not list((tmp_path / "diverged").rglob("*.safetensors"))


def test_trls_options_pass_through(supervise):
    assert column(supervise("dpo", "+algo.args.loss_type=[hinge]", "train.max_steps=1"), "loss") == [pytest.approx(1)]


@pytest.mark.parametrize(
    ("algo", "option", "advice"),
    [
        ("sft", "pakcing=true", "Did you mean packing"),
        ("sft", "learning_rate=0.1", "use the train settings"),
        ("sft", "push_to_hub=true", "use launch export"),
        ("dpo", "loss_type=[sigmod]", "TRL rejects.*sigmod"),
    ],
)
def test_a_wrong_option_is_refused_by_the_plan(supervise, algo, option, advice):
    with pytest.raises(InputError, match=advice):
        supervise(algo, f"+algo.args.{option}")


def test_each_epoch_learns_every_row_and_is_reported_as_it_was(supervise):
    table = [{"prompt": "ab", "completion": "aa"}] * 20
    run = supervise("sft", *EPOCHS, "train.num_train_epochs=4", table=table)
    assert column(run, "epoch") == pytest.approx([0.8, 1, 1.8, 2, 2.8, 3, 3.8, 4])
    assert column(run, "num_tokens")[-1] == 4 * 20 * len("ab.aa.$")


def test_a_run_that_is_extended_counts_on_and_follows_its_new_schedule(supervise):
    words = ["train.lr_scheduler_type=cosine", "train.warmup_steps=0", "train.eval_steps=0"]
    supervise("sft", *words, "train.max_steps=2", name="extended")
    extended, whole = (supervise("sft", *words, "train.max_steps=4", name=name) for name in ("extended", "whole"))
    assert column(extended, "num_tokens") == column(whole, "num_tokens")
    assert column(extended, "learning_rate")[2:] == column(whole, "learning_rate")[2:]
