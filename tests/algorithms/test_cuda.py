"""What only a GPU can show. The rest of the suite covers the same code on CPUs."""

import pytest
import torch

from algorithms.config.rollout import RolloutConfig
from algorithms.models.policy import Pair, Policy
from algorithms.rollout.engine import Engine
from algorithms.rollout.referee import Referee
from algorithms.rollout.sampling import Request
from tests.support import assert_close, history, launch, merged, outcome_of
from tests.tiny import ARCHITECTURES, tiny_network

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("cold_ranks"),
]

GPU = ["hardware.processes=null", "hardware.gpus_per_node=1"]


def logprobs_and_gradient(architecture, dtype, device, shared):
    policy = Policy(tiny_network(architecture).to(device, dtype), 0.7)
    policy.share_prefix(shared)
    prompt = [2 + index % 13 for index in range(70)]
    logprobs, *_ = policy([Pair(prompt, prompt[:40]), Pair(prompt, [5]), Pair(prompt, prompt[3:20]), Pair([4], [6, 7])])
    logprobs.sum().backward()
    return logprobs.cpu(), torch.cat([weight.grad.flatten() for weight in policy.parameters()]).float().cpu()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_fused_kernels_match_ordinary_batches_on_a_cpu(architecture, dtype, tolerance):
    expected = logprobs_and_gradient(architecture, torch.float32, "cpu", shared=False)
    for ours, plain in zip(logprobs_and_gradient(architecture, dtype, "cuda", shared=True), expected, strict=True):
        assert (ours - plain).norm() / plain.norm() < tolerance


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_completions_are_those_of_a_cpu(architecture):
    def generate(device):
        policy = Policy(tiny_network(architecture).to(device), 1.0)
        policy.share_prefix(True)
        requests = [Request(prompt, (member,)) for prompt in ([3, 4, 5], [6]) for member in range(4)]
        return Engine(policy, Referee(RolloutConfig(max_completion_length=12), frozenset({0})), 8).generate(requests)

    assert generate("cuda") == generate("cpu")


def test_a_long_group_takes_memory_in_proportion_to_its_tokens():
    policy = Policy(tiny_network(max_position_embeddings=8192).to("cuda", torch.bfloat16), 1.0)
    policy.share_prefix(True)
    torch.cuda.reset_peak_memory_stats()
    policy([Pair([2] * 2048, [member] + [3] * 4095) for member in range(16)])[0].sum().backward()
    assert torch.cuda.max_memory_allocated() < 2**30  # the math kernel's scores alone would take 12 GB


def test_a_float32_run_equals_the_same_run_on_a_cpu(project):
    same = ["train.optim=sgd", "train.learning_rate=0.1", "algo.beta=0.1", "train.micro_batch_tokens=40"]
    project.launch(*same, "runs_dir=cpu")
    project.launch(*same, *GPU, "model.dtype=float32")
    assert_close(project.run, next(project.folder.glob("cpu/[!.]*")))


@pytest.mark.parametrize(
    "settings",
    [
        "algo.beta=0.01 train.gradient_checkpointing=true",
        "model.lora.r=8 model.lora.use_dora=true algo.beta=0.01",
        "hardware.offload_optimizer=true train.micro_batch_tokens=100",
        "algo=trl_grpo",
        "algo=ppo algo.beta=0.01 algo.num_iterations=2 model.lora.r=8",
        "train.optim=adamw_8bit",
        "model.lora.r=8 model.quantization=4bit",
        "model.lora.r=8 model.quantization=8bit",
    ],
)
def test_a_bfloat16_run_learns_across_a_resume(project, settings):
    project.script("die", step=11)
    project.launch(
        *GPU, *settings.split(), "algo.num_generations=8", "train.max_steps=30", "train.save_steps=10", code=1
    )
    assert "resuming from step 10" in launch("resume", project.run).out
    rewards = [entry["reward"] for entry in history(project.run)[1:]]
    assert len(rewards) == 30 and sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3
    assert "not shared" not in (project.run / "logs" / "rank-0.log").read_text()


def test_the_game_trains_both_roles_and_its_result_is_evaluated(project, game):
    project.launch(*merged(game, [*GPU, "algo.freeze_role2=false", "algo.lm_w=0.1", "eval.metrics=[perplexity]"]))
    last, run = history(project.run)[-1], project.run
    assert last["reconstructor/grad_norm"] > 0 and last["eval_perplexity"] < history(run)[0]["eval_perplexity"]
    again = launch("eval", run, "--json").json["metrics"]
    assert again["perplexity"] == pytest.approx(last["eval_perplexity"], rel=0.02)


def test_steps_too_small_for_bfloat16_add_up_in_the_master_weights(project):
    project.launch(*GPU, "train.learning_rate=1e-6", "train.save_steps=3")
    early, late = (
        torch.load(next(project.run.glob(f"checkpoint-{step}/zero/*optim_states.pt")), weights_only=False)
        for step in (3, 6)
    )
    [early, _], [late, _] = (x["optimizer_state_dict"]["single_partition_of_fp32_groups"] for x in (early, late))
    assert (early != late).float().mean() > 0.9 > (early.bfloat16() != late.bfloat16()).float().mean()
    assert outcome_of(project.run)["metrics"][-1]["step"] == 6
