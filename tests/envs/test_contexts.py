"""Messages as observations, tools beside `step`, and contexts that an environment or a template rewrites."""

import pytest
import torch

from algorithms.config.rollout import RolloutConfig
from algorithms.models.policy import Policy
from tests.envs.scripts import OWN, build, call, play, played, starts_of
from tests.support import column, launch, rows
from tests.tiny import builtin_engine, byte_tokenizer, tiny_network, tiny_tokenizer

QWEN = byte_tokenizer("qwen2_5")
THINK = "<think>\nhm\n</think>\n\n"
RECEPTIONIST = {"_target_": f"{OWN}:Receptionist"}


def rendered(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def test_messages_are_appended_as_they_are_and_only_turns_without_calls_go_to_step():
    env = build(QWEN, **RECEPTIONIST)
    [one], _ = play(env, [[call("room", '{"guest": "Ada"}'), "3", "bye"]], [{"prompt": ""}])
    conversation = [*one.example.prompt, *one.messages]
    assert " ".join(message["role"][0] for message in conversation) == "u a u a t a s u a"
    expected = rendered(QWEN, conversation[:-1], tools=env.spec.schemas)
    assert QWEN.decode([*one.prompt_ids, *one.tokens]) == f"{expected}bye<|im_end|>"
    assert [mark.reward for mark in one.turn_marks] == [0, 1, 2]
    assert list(env.spec.methods) == ["room"]


def test_an_episode_that_never_reaches_step_earns_0_and_is_learnt_from():
    _, [answer] = play(build(QWEN, **RECEPTIONIST, max_turns=2), [[call("room", '{"guest": "Ada"}')] * 2])
    assert answer.played.reward == 0


def test_a_class_with_step_may_keep_its_methods_from_the_model():
    assert not build(QWEN, **RECEPTIONIST, tool_calls="none").has_tools


def test_a_message_that_is_not_text_loses_the_episode():
    [one], _ = play(build(QWEN, **RECEPTIONIST), [["picture"]])
    assert "neither text nor a PIL image" in one.error


def test_each_turn_follows_the_prompt_that_a_rewriting_template_renders():
    tokenizer = byte_tokenizer("qwen3")
    [one], _ = play(build(tokenizer, _target_=f"{OWN}:Obedient", max_turns=3), [[f"{THINK}one", f"{THINK}two", "end"]])
    conversation = [*one.example.prompt, *one.messages]
    prompts = [tokenizer.decode(row.prompt.tokens) for row in one.pair.rows]
    assert prompts == [rendered(tokenizer, conversation[:count]) for count in (1, 3, 5)]
    assert "assistant\none<|im_end|>" in prompts[1]
    assert all(one.sampled)


def test_a_template_that_keeps_reasoning_between_tool_calls_needs_no_second_row():
    tokenizer = byte_tokenizer("qwen3")
    env = build(tokenizer, tools=[f"{OWN}:double"])
    [one], _ = play(env, [[THINK + call("double", '{"number": 4}'), "8"]])
    expected = rendered(tokenizer, [*one.example.prompt, *one.messages[:-1]], tools=env.spec.schemas)
    assert tokenizer.decode([*one.prompt_ids, *one.tokens]) == f"{expected}8<|im_end|>"


def test_a_context_that_only_grows_extends_its_row():
    [one, lost], _ = play(build(QWEN, _target_=f"{OWN}:LateSummary"), [["one", "two", "three", "end"], ["crash"]])
    assert list(one.later_prompts) == [one.turn_marks[2].start]
    assert "So far: one, two." in QWEN.decode(one.pair.rows[1].prompt.tokens)
    assert "must return a list of messages from context" in lost.error


def test_an_episode_that_forgets_may_outgrow_the_limit_on_one_sequence():
    rollout = RolloutConfig(1000, max_total_length=320)
    env = build(QWEN, rollout, 200, _target_=f"{OWN}:Forgetful")
    [one], _ = play(env, [["x" * 120] * 3])
    assert (one.truncated, len(one.tokens)) == (False, 363)
    assert max(len(row.prompt) + len(row.completion) for row in one.pair.rows) <= 320


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("max_pass_tokens", [10_000, 12])
def test_each_token_is_scored_and_trained_after_the_prompt_that_it_was_sampled_from(shared, max_pass_tokens):
    network = tiny_network(attention_dropout=0.0)
    policy = Policy(network, 1.0)
    policy.share_prefix(shared)
    policy.max_pass_tokens = max_pass_tokens
    engine = builtin_engine(policy)
    submit = engine.submit
    asked = {0: [], 1: []}

    def remembering(model_input, sampling, episode):
        asked[episode].append((model_input.tokens, submit(model_input, sampling, episode)))
        return asked[episode][-1][1]

    engine.submit = remembering
    env = build(tiny_tokenizer(), RolloutConfig(60), _target_=f"{OWN}:Forgetful", max_turn_tokens=5)
    episodes, _ = played(engine, env, starts_of(env, [{"prompt": "ab"}] * 2, [(0, 0), (0, 1)]))
    assert [len(one.pair.rows) for one in episodes] == [3, 3]
    padded = policy([one.pair for one in episodes]).logprobs
    found = torch.cat([row[: len(one.tokens)] for row, one in zip(padded, episodes, strict=True)])
    policy.share_prefix(False)
    expected = []
    for prompt, reply in (*asked[0], *asked[1]):
        tokens = reply.result().tokens
        logits = network(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        expected.append(logits.log_softmax(-1)[range(len(tokens)), tokens])
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-5, rtol=0)
    theirs = torch.autograd.grad(torch.cat(expected).sum(), network.parameters())
    policy.share_prefix(shared)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), network.parameters()), theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.processes
def test_a_run_logs_and_shows_each_turns_reward_and_where_its_context_was_rewritten(project):
    words = [f"env._target_={OWN}:Forgetful", "env.max_turn_tokens=5", "rollout.max_completion_length=60"]
    small = ["train.max_steps=1", "hardware.processes=2", "train.micro_batch_tokens=24", "reward.function=null"]
    project.launch(*words, *small, "dataset.max_prompt_length=12")
    run = project.run
    logged = rows(run / "completions.jsonl")
    for row in logged:
        assert sum(row["turn_rewards"]) == pytest.approx(row["reward"])
        assert row["rewritten_before"] == [1, 2]
    rewards = torch.tensor([row["reward"] for row in logged]).view(-1, 4)  # episodes are compared, and not rows
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    assert [row["advantage"] for row in logged] == pytest.approx(advantages.flatten().tolist(), abs=1e-4)
    assert column(run, "env/mean_rows") == [3]
    assert "[assistant, after a rewritten context, reward 0." in launch("show", run).out
    launch("report", run, "-o", "report.html")
    assert "after a rewritten context, reward 0." in (project.folder / "report.html").read_text()
