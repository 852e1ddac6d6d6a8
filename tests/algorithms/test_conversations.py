"""Published layouts of data, through the plan, to the text that the model reads and learns."""

import functools
import json

import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

from algorithms.envs.environment import Environment
from launcher.config.composition import Composer
from launcher.config.points import expand
from launcher.planning.explanation import as_json, explain
from launcher.planning.planner import Planner
from rewards.errors import InputError
from tests.support import column, launch, merged
from tests.tiny import byte_tokenizer, tiny_network

R1 = "deepseek_r1_distill"
ENDS = {R1: "<\uff5cend▁of▁sentence\uff5c>", "phi3_5": "<|endoftext|>", "gemma3": "<eos>", None: "<eos>"}
ASSISTANT = "<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {"name": "forecast", "parameters": {"type": "object", "properties": {"town": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = '<tool_call>\n{"name": "forecast", "arguments": {"town": "Oslo"}}\n</tool_call><|im_end|>'


def chat(*texts, **last):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [*turns[:-1], turns[-1] | last]


def calling(arguments):
    return [{"type": "function", "function": {"name": "forecast", "arguments": arguments}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def save(template, stops=()):
        folder = tmp_path_factory.mktemp("chat-model")
        tokenizer = byte_tokenizer(template, ENDS.get(template, "<|im_end|>"), "<bos>" * (template == "gemma3") or None)
        ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(stops)]
        network = tiny_network(vocab_size=len(tokenizer), eos_token_id=ids, max_position_embeddings=2048)
        network.config.attention_dropout = 0.0
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def words(model, tmp_path):
    def write(rows, *overrides, template="qwen2_5", suffix=".jsonl", stops=()):
        rows, file = rows if isinstance(rows, list) else [rows], tmp_path / f"rows{suffix}"
        if suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        else:
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        usual = ["hardware=local", "dataset=custom", "train.eval_steps=0", "train.prompts_per_step=1"]
        return merged([*usual, f"model.path={model(template, stops)}", f"dataset.path={file}"], overrides)

    return write


@pytest.fixture
def plan(words):
    def make(*arguments, **options):
        [point] = expand(Composer(), words(*arguments, **options), multirun=False)
        found = Planner().plan(point)
        found.first, found.said = found.previews[0], "\n".join(found.notes.warnings)
        return found

    return make


@pytest.mark.parametrize(
    ("row", "prompt", "target"),
    [
        ({"instruction": "Capital?", "input": "Norway", "output": "Oslo"}, "user\nCapital?\n\nNorway", "Oslo"),
        ({"instruction": "Capital?", "input": "", "output": "Oslo"}, "user\nCapital?", "Oslo"),
        (
            {"instruction": "And?", "output": "c", "history": [["a", "b"]]},
            "user\na",
            f"b<|im_end|>\n<|im_start|>user\nAnd?{ASSISTANT}c",
        ),
        ({"conversations": [{"from": " Human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, "user\nQ", "A"),
        ({"conversation": json.dumps(chat("Q", "A"), indent=1)}, "user\nQ", "A"),
        ({"messages": chat([{"type": "text", "text": "Q"}], [{"type": "text", "text": "A"}])}, "user\nQ", "A"),
        ({"prompt": "Q", "messages": chat("Q", "A")}, "user\nQ", "A"),
        ({"question": "Q", "chosen": chat("", "A")[1:]}, "user\nQ", "A"),
        ({"System": "Shout.", "question": "Q", "response": "A"}, "system\nShout.<|im_end|>\n<|im_start|>user\nQ", "A"),
        ({"input": chat("Q"), "output": "A", "reasoning": "on"}, "user\nQ", "A"),
        ({"prompt": chat("Q"), "completion": chat("Q", "A")}, "assistant.<|im_end|>\n<|im_start|>user\nQ", "A"),
    ],
)
def test_a_layout_gives_its_prompt_and_target(plan, row, prompt, target):
    found = plan(row, "algo=sft")
    assert found.first.prompt.endswith(prompt + ASSISTANT) and found.first.target == f"{target}<|im_end|>"
    assert not found.said


@pytest.mark.parametrize("given", [{}, {"prompt": "Quiz me."}, {"prompt": chat("Quiz me.", "On what?", "Norway")}])
def test_a_pair_of_conversations_keeps_its_history(plan, given):
    history = ("Quiz me.", "On what?", "Norway")
    first = plan(given | {"chosen": chat(*history, "Oslo"), "rejected": chat(*history, "No")}, "algo=dpo").first
    assert first.prompt.endswith(f"Quiz me.{ASSISTANT}On what?<|im_end|>\n<|im_start|>user\nNorway{ASSISTANT}")
    assert (first.prompt.count("Quiz me."), first.target, first.rejected) == (1, "Oslo<|im_end|>", "No<|im_end|>")


@pytest.mark.parametrize(
    ("row", "setting", "prompt", "target"),
    [
        ({"mine": "Edited", "chosen": chat("Q", "A")}, "+dataset.columns.prompt=mine", "Edited", "A"),
        ({"messages": chat("Q", "old"), "mine": "new"}, "+dataset.columns.completion=mine", "Q", "new"),
        (
            {"prompt": "JSON?", "completion": json.dumps(chat("hi", "yo"))},
            "seed=1",
            "JSON?",
            json.dumps(chat("hi", "yo")),
        ),
        (
            {"prompt": "Q", "completion": '[{"from": "a", "value": "1"}]'},
            "seed=1",
            "Q",
            '[{"from": "a", "value": "1"}]',
        ),
        (
            {"conversation": chat("hi"), "completion": "A"},
            "dataset.prompt_template='S {conversation.0.content}{conversation!r:.0}'",
            "S hi",
            "A",
        ),
        ({"prompt": "", "messages": repr(chat("Q", "A"))}, "seed=1", "Q", "A"),
        ({"messages": chat("Q", "A", "Thanks")}, "+algo.args.assistant_only_loss=true", "Q", "A"),
        (
            {"messages": chat("Q", None, function_call=calling({"town": "Oslo"})[0]["function"])},
            "seed=1",
            "Q",
            CALL[:-10],
        ),
    ],
)
def test_what_the_user_names_outranks_what_a_row_also_has(plan, row, setting, prompt, target):
    first = plan(row, "algo=sft", setting).first
    assert first.prompt.endswith(f"user\n{prompt}{ASSISTANT}") and first.target == f"{target}<|im_end|>"


@pytest.mark.parametrize("setting", ["+dataset.columns.question=", "+dataset.columns.prompt=prompt"])
def test_maths_takes_the_column_that_is_named(plan, setting):
    row = {"question": "bare", "prompt": chat("Whole?"), "answer": 5}
    assert plan(row, "dataset=math", setting).first.prompt.endswith(f"Whole?{ASSISTANT}")


@pytest.mark.parametrize(
    ("row", "algo", "said"),
    [
        ({"Frage": "Q", "chosen": "It is Oslo.", "rejected": "It is Bergen."}, "dpo", "dataset.columns.prompt=NAME"),
        ({"text": f"<|im_start|>user\nQ{ASSISTANT}A<|im_end|>\n", "answer": 1}, "grpo", "holds the answer too"),
    ],
)
def test_a_row_that_only_resembles_a_layout_is_refused(plan, row, algo, said):
    with pytest.raises(InputError, match=said):
        plan(row, f"algo={algo}", "reward=accuracy")


def test_a_pair_with_two_prompts_is_dropped(plan):
    with pytest.raises(InputError, match="different prompts"):
        plan({"chosen": chat("Q", "A"), "rejected": chat("R", "B")}, "algo=dpo")


@pytest.mark.parametrize("worse", [" No idea.", " Old Town."])
def test_the_shared_start_of_two_transcripts_is_the_prompt(plan, worse):
    start = "\n\nHuman: Capital of Norway?\n\nAssistant:"
    first = plan({"chosen": f"{start} Oslo.", "rejected": start + worse}, "algo=dpo").first
    assert first[:3] == (start, " Oslo.<|im_end|>", f"{worse}<|im_end|>")


def test_a_rows_system_message_outranks_the_setting_unless_its_column_is_ignored(plan):
    row, setting = {"system": "Shout.", "prompt": "Q", "completion": "A"}, "dataset.system_prompt=Whisper."
    assert plan(row, "algo=sft", setting).first.prompt.startswith("<|im_start|>system\nShout.<|im_end|>\n<|im_start|>u")
    ignoring = plan(row, "algo=sft", setting, "+dataset.columns.system=")
    assert "Shout" not in ignoring.first.prompt and "Whisper" in ignoring.first.prompt and "column" not in ignoring.said


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"tools": TOOLS, "messages": chat("Rain?", "", tool_calls=calling({"town": "Oslo"}))},
        {"tools": json.dumps(TOOLS), "messages": chat("Rain?", None, tool_calls=calling('{"town": "Oslo"}'))},
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": [
                {"from": "human", "value": "Rain?"},
                {"from": "function_call", "value": '{"name": "forecast", "arguments": {"town": "Oslo"}}'},
            ],
        },
    ],
)
def test_tools_and_calls_reach_the_template(plan, row, suffix):
    other = json.loads(json.dumps(row).replace("town", "city"))  # a table then pads each with the other's key
    first = plan([row, other], "algo=sft", suffix=suffix).first
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in first.prompt and first.target == CALL


def test_what_a_template_has_no_place_for_is_said(plan):
    with pytest.raises(InputError, match="The column tools"):
        plan({"messages": chat("Q", "A"), "tools": TOOLS}, "algo=sft", template="phi3_5")
    with pytest.raises(InputError, match="leaves out a tool call"):
        plan({"messages": chat("Q", "A", tool_calls=calling({}))}, "algo=sft", template="phi3_5")
    with pytest.raises(InputError, match=r"line 1: a message has an image block, and the row has no image"):
        plan({"messages": chat([{"type": "image"}], "A")}, "algo=sft")
    with pytest.raises(InputError, match=r"line 1: A message has a part of type audio"):
        plan({"messages": chat([{"type": "audio"}], "A")}, "algo=sft")


@pytest.mark.parametrize(
    "answer", [{"content": "<think>\nCount.\n</think>\n\n5"}, {"content": "5", "reasoning_content": "Count."}]
)
@pytest.mark.parametrize("template", ["qwen3", R1, "qwen3_8"])
def test_reasoning_is_learnt_and_its_tag_once(plan, template, answer):
    first = plan({"messages": chat("Q", "", **answer)}, "algo=sft", template=template).first
    assert (first.prompt + first.target).endswith("<think>\nCount.\n</think>\n\n5" + ENDS.get(template, "<|im_end|>"))
    assert (first.prompt + first.target).count("<think>") == 1
    assert first.target.startswith("<think>" if template == "qwen3" else "Count.")


def test_a_target_ends_at_the_models_own_stop_token(plan):
    row = {"messages": chat("Q", "A")}
    assert plan(row, "algo=sft", template="gemma3", stops=("<end_of_turn>",)).first.target == "A<end_of_turn>"
    assert plan(row, "algo=sft", template="gemma3").first.target == "A<end_of_turn>\n<eos>"


def test_template_variables_reach_the_template_or_are_refused(plan):
    row, off = {"prompt": "Q", "answer": 5}, "<think>\n\n</think>\n\n"
    ask = functools.partial(plan, row, "reward=accuracy", template="qwen3")
    assert ask("+model.chat_template_kwargs.enable_thinking=false").first.prompt.endswith(off)
    assert (
        "+model.chat_template_kwargs.enable_thinking=false" in ask("+model.tokenizer_kwargs.enable_thinking=false").said
    )
    with pytest.raises(InputError, match="Did you mean enable_thinking"):
        ask("+model.chat_template_kwargs.enable_thinkng=false")
    assert ask("model.chat_template=''").first.prompt == "Q"
    row["chat_template_kwargs"] = {"enable_thinking": False}
    assert ask().first.prompt.endswith(off)


def test_a_last_turn_of_the_assistants_is_continued(plan):
    row = {"prompt": chat("Q", "Working.\n<think>"), "answer": 5, "completion": "so 5"}
    assert plan(row, "reward=accuracy").first.prompt.endswith(f"Q{ASSISTANT}Working.\n<think>")
    assert plan(row, "algo=sft").first.target == "so 5<|im_end|>"


@pytest.mark.parametrize("dataset", ["custom", "math"])
def test_a_rendered_prompt_is_not_wrapped_again(plan, dataset):
    text = f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nQ{ASSISTANT}<think>"
    found = plan({"prompt": text, "answer": 5}, f"dataset={dataset}", "reward=accuracy")
    assert found.first.prompt == text and "in the chat format already" in found.said
    assert "markup that is not this model's" in plan({"prompt": text, "answer": 5}, "reward=accuracy", template=R1).said


@pytest.mark.parametrize(
    "overrides",
    [["dataset=math"], ["reward=accuracy"], ["reward=accuracy", "+dataset.columns.answer=reward_model.ground_truth"]],
)
def test_verls_parquet_is_read_and_scored(plan, words, overrides):
    rows = [{"prompt": chat("2+3?"), "reward_model": {"ground_truth": "5"}, "completion": f"#### {n}"} for n in (5, 6)]
    assert plan(rows, *overrides, suffix=".parquet").first.prompt.endswith(f"user\n2+3?{ASSISTANT}")
    scored = launch("score", "--json", *words(rows, *overrides, suffix=".parquet")).out
    assert [json.loads(line)["metrics"]["accuracy"] for line in scored.splitlines()] == [1, 0]


@pytest.mark.parametrize("gold", [{"reward_model": {"ground_truth": r'["\\frac{1}{2}"]'}}, {"expected_answer": "1/2"}])
def test_other_publishers_golds_are_read(words, gold):
    row = {"prompt": chat("Half?"), "completion": r"\boxed{0.5}"} | gold
    assert launch("score", "--json", *words(row, "dataset=math")).json["reward"] == 1


def test_a_template_takes_dotted_names(plan):
    row = {"a.b": "flat", "extra": {"Texts": ["first"]}, "completion": "A"}
    assert (
        "user\nflat, first." in plan(row, "algo=sft", "dataset.prompt_template='{a.b}, {extra.texts.0}.'").first.prompt
    )


def test_score_reads_a_conversations_answer_and_the_think_that_the_template_opened(words):
    row = {"messages": chat("Q", "Add.\n</think>\n<answer>\n5\n</answer>")}
    for template, reward in ((R1, 1), ("qwen2_5", 0)):
        assert launch("score", "--json", *words(row, "reward=format", template=template)).json["reward"] == reward


def test_format_rewards_judge_the_whole_turn_in_training(train, words, monkeypatch):

    monkeypatch.setattr(Environment, "graded_text", lambda *_: "Add.\n</think>\n<answer>\n5\n</answer>")
    tags = ["reward=format", "+reward.components.tag_count.weight=1", "rollout.max_completion_length=2"]
    run = train(*words({"prompt": "Q"}, *tags, "train.max_steps=1", template=R1), alone=True)
    assert column(run, "reward") == [2]


def test_a_column_that_nothing_reads_is_refused_until_it_is_used(plan, reward_file):
    row = {"prompt": "When?", "input": "It was in May.", "response": "May", "category": "qa"}
    with pytest.raises(InputError, match="The column input"):
        plan(row, "algo=sft")
    assert "It was in May." in plan(row, "algo=sft", "dataset.prompt_template='{input} {prompt}'").first.prompt
    assert not plan(row, reward_file("return [len(text) for text in _['input']]")).said


def test_a_reward_that_would_never_find_its_think_tag_is_refused(plan, reward_file):
    with pytest.raises(InputError, match="think_openings"):
        plan({"prompt": "Q"}, reward_file("return [float('<think>' in text) for text in completions]"), template=R1)
    whole = "return [float('<think>' in start + text) for start, text in zip(_['think_openings'], completions)]"
    assert not plan({"prompt": "Q"}, reward_file(whole), template=R1).said


@pytest.mark.parametrize("template", ["qwen2_5", "phi3_5"])
def test_every_turn_is_learnt_in_one_row_and_shown(plan, template):
    row = {"messages": chat("Capital?", "Oslo", "Louder", "OSLO")}
    found = plan(row, "algo=sft", template=template)
    [example] = as_json(found)["examples"]
    assert [text[:4] for text in example["trained"]] == ["Oslo", "OSLO"] and "Louder" not in "".join(example["trained"])
    assert "| Oslo" in explain([found]) and ": Louder" in explain([found])


def test_a_template_that_rewrites_earlier_turns_gives_each_its_own_row(plan):
    turns = chat("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "skipped", "Q3", "<think>\nR3\n</think>\n\nA3")
    turns[3]["weight"] = 0
    shown = plan({"messages": turns}, "algo=sft", "+algo.args.assistant_only_loss=true", template="qwen3").previews
    assert [row.target for row in shown] == [turns[at]["content"] + "<|im_end|>" for at in (1, 5)]
    assert "R1" not in shown[1].prompt


def test_sft_and_its_evaluation_count_the_assistants_tokens_alone(train, words, model, tmp_path):
    turns = chat("Capital?", "Oslo", "Louder", "OSLO")
    every = ["algo=sft", "+algo.args.assistant_only_loss=true", "train.max_steps=1", "train.eval_steps=1"]
    every.append("dataset.allow_overlap=true")
    run = train(*words({"messages": turns}, *every, f"dataset.eval_path={tmp_path / 'rows.jsonl'}"), alone=True)
    theirs = byte_tokenizer("qwen2_5_training").apply_chat_template(turns, return_assistant_tokens_mask=True)
    ids, mask = torch.tensor([theirs["input_ids"]]), torch.tensor([theirs["assistant_masks"]]).bool()
    mask &= ids != byte_tokenizer(None).encode("\n")[0]  # TRL also learns the newline after the stop token
    loss = AutoModelForCausalLM.from_pretrained(model("qwen2_5"))(ids, labels=ids.where(mask, -100)).loss.item()
    assert [column(run, "loss")[0], column(run, "eval_loss")[0]] == pytest.approx([loss, loss], rel=1e-4)


@pytest.mark.parametrize("algo", ["dpo", "trl_grpo"])
def test_stock_trainers_read_the_ids_that_the_plan_shows(train, words, plan, algo, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaModel

    row = {"prompt": chat("Q", "Well,"), "tools": TOOLS, "chosen": " yes", "rejected": " no"}
    overrides = [f"algo={algo}", "reward=repetition_penalty", "train.max_steps=1", "rollout.max_completion_length=6"]
    prompt, seen, forward = plan(row, *overrides).data.splits.train[0].prompt_ids, [], LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda *a, **k: seen.append(k["input_ids"]) or forward(*a, **k))
    train(*words(row, *overrides), alone=True)
    assert seen[0][0, : len(prompt)].tolist() == prompt
