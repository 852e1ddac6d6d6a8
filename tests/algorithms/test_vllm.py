"""A colocated vLLM and the importance weights, over a stand-in. The tests in tests/vllm take the real one."""

import math
import pickle
import sys
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from algorithms.algorithm import declares
from algorithms.config.job import Recipe
from algorithms.config.rollout import RolloutConfig, VllmConfig
from algorithms.engines.engine import Sampling, Stop, complete
from algorithms.engines.vllm import colocated, process
from algorithms.engines.vllm.backend import Sampled
from algorithms.engines.vllm.engine import VllmEngine
from algorithms.engines.vllm.memory_files import MemoryFiles
from algorithms.grpo import GRPO
from algorithms.model_input import ModelInput
from algorithms.system.control import Stopped
from algorithms.system.peak_memory import PeakMemory
from algorithms.training.importance_sampling import ImportanceSampling
from rewards.errors import RunError
from tests.algorithms.vllm_stand_in import LLM
from tests.support import StopAfter, column, outcome_of, rows
from tests.tiny import TOKENS, tiny_network

pytestmark = pytest.mark.slow

VLLM = ["rollout.engine=vllm", "train.max_steps=3", "train.learning_rate=0.02"]
GAP = "sampling/sampling_logp_difference/max"


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=LLM, __spec__=True))
    parameters = SimpleNamespace(SamplingParams=dict, RequestOutputKind=SimpleNamespace(FINAL_ONLY=2))
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", parameters)
    with mock.patch.dict("os.environ"):
        yield


@pytest.mark.parametrize(
    "settings", ["model.lora.r=4 rollout.top_k=3", "rollout.temperature=0.7", "algo=ppo rollout.top_k=3"]
)
def test_it_samples_from_each_steps_weights_and_top_k_is_no_mismatch(train, stand_in, tiny_model, settings):
    run = train(*VLLM, *settings.split())
    assert len(column(run, GAP)) == 3 and max(column(run, GAP)) < 1e-4
    assert len({row["completion"] for row in rows(run / "completions.jsonl")[:4]}) > 1
    assert (LLM.latest.options["dtype"], LLM.latest.options["tokenizer"]) == ("float32", str(tiny_model))
    assert LLM.latest.options["kv_cache_memory_bytes"] > 0


def test_ranks_exchange_a_summary_of_the_mismatch_and_none_of_its_tensors():
    completion, sent = SimpleNamespace(sampler_logprobs=[-1.0] * 500, policy_lag=0), []
    ranks = [ImportanceSampling([completion] * 4, cap=1.2) for _ in range(2)]
    ranks[0].record([0], torch.full((1, 500), 0.4))
    ranks[1].record([1, 2, 3], torch.full((3, 500), -0.2))
    for rank in ranks:
        found = rank.metrics(SimpleNamespace(gather=lambda mine: sent.append(mine) or sent), torch.ones(4, 500))
    assert found["sampling/sampling_logp_difference/mean"] == pytest.approx((0.4 + 3 * 0.2) / 4)
    assert found["sampling/importance_sampling_ratio/max"] == 1.2 and len(pickle.dumps(sent)) < 500


def test_a_mismatch_weights_each_token_up_to_the_cap(train, stand_in, monkeypatch, reward_file):
    first = [
        "train.max_steps=1",
        "rollout.max_completion_length=1",
        reward_file("return list(range(len(completions)))"),
    ]
    monkeypatch.setattr(LLM, "skew", 2.0)
    capped, whole = (train(*VLLM, *first, f"algo.vllm_importance_sampling_clip_max={cap}") for cap in (1, 99))
    assert (
        column(capped, "sampling/importance_sampling_ratio/max")
        == [1]
        < column(whole, "sampling/importance_sampling_ratio/max")
    )
    prompts = {row["source"]: row["prompt_ids"] for row in rows(whole / "examples")}
    network, loss = tiny_network(), 0.0
    for row in rows(whole / "completions.jsonl"):
        logits = network(torch.tensor([prompts[row["source"]]])).logits[0, -1].detach()
        token = TOKENS.index(row["completion"] or ("<unk>" if row["truncated"] else "<end>"))
        loss -= row["advantage"] * float(logits.softmax(0)[token] / (2 * logits).softmax(0)[token]) / 12
    assert column(whole, "loss") == pytest.approx([loss], abs=1e-4)


def test_a_loss_sees_the_importance_weights_or_gets_them_in_its_advantages(train, stand_in, monkeypatch):
    monkeypatch.setattr(LLM, "skew", 2.0)
    seen = {}

    class Unaware(GRPO):
        def loss(self, tokens, totals):
            seen[type(self)] = tokens
            return super().loss(tokens, totals)

    class Aware(Unaware):
        @declares(applies_importance_weights=True)
        def loss(self, tokens, totals):
            return super().loss(tokens, totals)

    losses = [column(train(VLLM[0], "train.max_steps=1", algorithm=kind), "loss") for kind in (Unaware, Aware)]
    aware, unaware = seen[Aware], seen[Unaware]
    assert aware.advantages.size(1) == 1 and aware.importance_weights.std() > 0.1 and unaware.importance_weights == 1
    torch.testing.assert_close(unaware.advantages, aware.advantages * aware.importance_weights)
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_a_sampler_whose_log_probabilities_are_not_numbers_fails_the_run(train, stand_in, monkeypatch):
    answer = colocated.sampled_in

    def broken(output):
        found = answer(output)
        return found._replace(logprobs=[math.nan] * len(found.tokens))

    monkeypatch.setattr(colocated, "sampled_in", broken)
    with pytest.raises(RunError, match="are not numbers"):
        train(VLLM[0], "train.max_steps=1")


def test_a_sampler_that_runs_another_model_fails_the_run(train, stand_in, monkeypatch):
    monkeypatch.setattr(LLM, "skew", -20.0)
    with pytest.raises(RunError, match="does not run the same model"):
        train(*VLLM)


def test_a_stopped_run_resumes_to_the_same_result_and_sleeping_changes_nothing(train, stand_in, monkeypatch):
    whole = train(*VLLM, "rollout.stop=[b]")
    assert all("b" not in row["completion"][:-1] for row in rows(whole / "completions.jsonl"))
    monkeypatch.setattr(colocated, "_can_sleep", lambda _: True)
    with pytest.raises(Stopped):
        train(*VLLM, "rollout.stop=[b]", name="cut", control=StopAfter(40))
    assert outcome_of(train(*VLLM, "rollout.stop=[b]", name="cut")) == outcome_of(whole) and not LLM.latest.awake


@pytest.mark.parametrize(("bound", "first"), [(True, [0, 1, 2]), (False, list(range(6)))])
def test_each_rank_leaves_the_server_its_share_of_the_cores(monkeypatch, bound, first):
    """Two ranks and a server's one GPU, on six cores."""
    kept, others = [], [5] if bound else [4, 5]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(first))
    monkeypatch.setattr("os.sched_setaffinity", lambda _, cores: kept.append(cores))
    node = SimpleNamespace(rank=0, local_rank=0, gather=lambda mine: [mine, others, [99], [99]])
    assert process.give_up_cores(node, 1) == ([2, 5] if bound else [4, 5])
    assert kept[0] == ([0, 1] if bound else [0, 1, 2, 3])


def test_a_server_takes_the_gpus_after_the_ranks(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    recipe = Recipe(rollout=RolloutConfig(vllm=VllmConfig(server_gpus=2)))
    actor = SimpleNamespace(recipe=recipe, policy=SimpleNamespace(device=torch.device("cuda")))
    found = process.environment(actor, tmp_path, range(8), process.Replica())
    assert (found["CUDA_VISIBLE_DEVICES"], found["OMP_NUM_THREADS"]) == ("6,7", "4")
    assert process.environment(actor, tmp_path, [], process.Replica(1, of=2))["CUDA_VISIBLE_DEVICES"] == "7"


def test_the_peak_leaves_out_what_a_sleeping_vllm_has_given_back(monkeypatch):
    gpu, peak, torchs = torch.device("cuda"), PeakMemory(), SimpleNamespace(peak=60 * 2**30)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: torchs.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    peak.leave_out(gpu, 40 * 2**30)
    torchs.peak = 90 * 2**30
    assert peak.metrics(gpu) == {"peak_memory_gb": 60}
    torchs.peak = 105 * 2**30
    assert peak.metrics(gpu) == {"peak_memory_gb": 65}


def test_weights_in_memory_are_a_safetensors_file(tmp_path):
    weights = {"a": torch.randn(3, 5), "b.c": torch.randn(7, 2).bfloat16().T, "d": torch.randn(9).bfloat16()}
    files = MemoryFiles()
    files.add_weights("model.safetensors", iter(weights.items()), lambda: None)
    files.show_in(tmp_path / "weights")
    torch.testing.assert_close(load_file(tmp_path / "weights" / "model.safetensors"), weights, atol=0, rtol=0)
    files.close()


def test_a_turn_goes_on_after_a_false_stop_and_vllm_is_soon_told_not_to_stop_there():
    asked = []

    def submit(request):
        asked.append(request)
        tokens = [5] if request.options["stop"] else [5, 6, 7]
        reply = Future()
        reply.set_result(Sampled(tokens, [-1.0] * len(tokens)))
        return reply

    engine = VllmEngine(SimpleNamespace(submit=submit, loaded_version=3))
    stop = Stop(frozenset(), lambda tokens: tokens[-1] == 6, ("]",))
    [turn] = complete(engine, [(ModelInput.of([2]), Sampling(RolloutConfig(), stop, (1,), 99))])
    assert (turn.tokens, turn.is_finished, turn.policy_version) == ([5] * 5 + [6], True, 3)
    assert [request.prompt for request in asked] == [[2] + [5] * count for count in range(5)]
    assert len({request.options["seed"] for request in asked}) == 5
    assert [request.options["detokenize"] for request in asked] == [True] * 4 + [False]  # only for stop strings


def test_a_share_of_memory_is_taken_from_the_real_device(train, stand_in, monkeypatch):
    monkeypatch.setattr(colocated, "free_and_total_memory", lambda _: (80 * 2**30, 80 * 2**30))
    train(VLLM[0], "train.max_steps=1", "rollout.vllm.memory_share=0.25")
    assert LLM.latest.options["kv_cache_memory_bytes"] / 2**30 == pytest.approx(20 - 3, abs=0.01)
