import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.support import column, launch, rows
from tests.tiny import SMALL, tiny_tokenizer

TEXTS = [("abc", "d e"), ("b", ""), ("cc dd", "efg hij kl.a"), ("abc", "d e")]


def save_classifier(folder, model_type, labels, chat):
    torch.manual_seed(0)
    names = dict(enumerate(["bad", "good", "odd"][:labels]))
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(model_type, **SMALL, id2label=names))
    tokenizer = tiny_tokenizer(["<end>", "<unk>", *"lkjihgfedcba. "])  # not the policy's
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def score(folder, *words):
    (folder / "rows.json").write_text(json.dumps([{"prompt": prompt, "completion": text} for prompt, text in TEXTS]))
    data = ["dataset=custom", f"dataset.path={folder / 'rows.json'}"]
    return launch("score", "--json", *data, "reward=model", f"reward.model.path={folder}", *words)


@pytest.mark.parametrize(
    ("model_type", "labels", "words", "form", "value"),
    [
        ("llama", 1, [], "{}.{}.", lambda logits: logits[0]),
        ("llama", 1, ["output=probability", "batch_size=1"], "{}.{}.", lambda logits: logits[0].sigmoid()),
        ("bert", 2, [], "{}\n\n{}", lambda logits: logits.softmax(0)[1]),
        ("bert", 3, ["label=ODD", "output=logit"], "{}\n\n{}", lambda logits: logits[2]),
        ("llama", 1, ["include_prompt=false", "max_length=8"], ".{1}.", lambda logits: logits[0]),
    ],
)
def test_a_batch_scores_as_each_text_does_alone(tmp_path, model_type, labels, words, form, value):
    model, tokenizer = save_classifier(tmp_path, model_type, labels, chat=model_type == "llama")
    kept = 8 if "max_length=8" in words else 99
    expected = [value(model(torch.tensor([tokenizer.encode(form.format(*pair))[-kept:]])).logits[0]) for pair in TEXTS]
    lines = score(tmp_path, *(f"reward.model.{word}" for word in words)).out.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == pytest.approx([x.item() for x in expected], abs=1e-5)


def test_a_model_without_a_head_or_with_an_unclear_label_is_refused(tmp_path, tiny_model):
    save_classifier(tmp_path, "bert", 3, chat=False)
    assert "Set reward.model.label. Choose from: bad, good, odd" in score(tmp_path).err
    assert "head would be random" in score(tmp_path, f"reward.model.path={tiny_model}").err


def test_ppo_trains_against_it_and_the_plan_counts_it(train, project, tmp_path):
    save_classifier(tmp_path / "judge", "llama", 1, chat=True)
    words = ["algo=ppo", "reward=model", f"reward.model.path={tmp_path / 'judge'}", "train.max_steps=2"]
    [plan] = project.launch("plan", "--json", *words).json
    assert plan["memory"]["items"]["classifier"] > 0 and "reward model needs weights" in str(plan["deferred"])
    run = train(*words)
    assert len({row["rewards"]["model"] for row in rows(run / "completions.jsonl")}) > 10
    assert len(column(run, "value_loss")) == 2
