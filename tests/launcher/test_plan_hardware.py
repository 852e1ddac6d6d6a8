"""What the plan asks of the hardware: memory, disk, precision, the generation engine and SLURM's flags."""

import dataclasses
import re
from unittest.mock import Mock

import pytest

from algorithms.config.model import ModelConfig
from launcher import scheduler
from launcher.config.composition import Composer
from launcher.config.points import expand
from launcher.planning.defaults import engine
from launcher.planning.inputs.architecture import inspect_model, known_models
from launcher.planning.planner import Planner
from launcher.planning.slurm import placement
from launcher.planning.slurm.gpus import gpu_named, memory_gb_named
from tests.support import launch, merged, plan

pytestmark = pytest.mark.usefixtures("no_hub")


@pytest.mark.parametrize("name", known_models())
def test_a_shipped_shape_has_the_published_number_of_parameters(name):
    assert inspect_model(ModelConfig(name), None).parameters == known_models()[name]["parameters"]


@pytest.mark.parametrize("preset", Composer().options("model"))
def test_every_model_preset_plans_without_the_hub(preset):
    found = plan(f"model={preset}", "hardware=h100x8", f"hardware.zero_stage={2 + (preset == 'llama70b')}")
    assert found["memory"]["total_gb"] == pytest.approx(sum(found["memory"]["items"].values()), abs=1e-3)
    assert any("need the tokenizer" in note for note in found["deferred"])


def test_think2sql_plans_for_eight_gpus_and_names_the_files_it_lacks(project):
    words = ["experiment=think2sql", "hardware=h100x8"]
    found, parameters = plan(*words), 7_615_616_512 / 2**30
    by_hand = {"weights": 2, "reference model": 2, "float32 master weights": 4 / 8, "optimiser state": 2 / 8}
    assert {name: found["memory"]["items"][name] / parameters for name in by_hand} == pytest.approx(by_hand, abs=1e-4)
    assert found["memory"]["total_gb"] < 79 and {"--ntasks-per-node=8", "--gpus-per-node=h100:8"} <= set(found["slurm"])
    text = launch("plan", *words).out
    assert "16 prompts x 16 completions = 256" in text and "train_databases" in text and "dataset.db_root" in text
    refused = launch(*words)
    assert refused.code == 2 and "train_databases" in refused.err and not project.statuses()


@pytest.mark.parametrize(
    "words",
    [
        "model=qwen7b model.lora.r=0 hardware=h100x1",
        "model=qwen3_600m rollout.max_completion_length=16000 train.gradient_checkpointing=false "
        "hardware=slurm hardware.gpu_memory_gb=20",
        "model=qwen14b hardware=slurm hardware.gpu_memory_gb=16",
    ],
)
def test_a_run_that_does_not_fit_is_refused_with_settings_that_do(words):
    refused = launch("plan", *words.split())
    options = re.findall(r"^  (\S+=.*)$", refused.err, re.MULTILINE)
    assert refused.code == 2 and "The largest term is" in refused.err and options
    for option in options:
        assert launch("plan", *words.split(), *option.split()).code == 0
    assert any(
        "check_memory is off" in note for note in plan(*words.split(), "hardware.check_memory=false")["warnings"]
    )


def test_a_slice_too_large_for_bitsandbytes_is_refused():
    refused = launch("plan", "experiment=think2sql", "hardware=h200x8", "hardware.gpus_per_node=2")
    assert refused.code == 2 and "needs at least 4 ranks" in refused.err


def test_logged_completions_count_towards_the_disk():
    words = ["experiment=think2sql", "hardware=h200x8", "train.max_steps=2000"]
    assert plan(*words)["disk_gb"] - plan(*words, "train.log_prompts=0")["disk_gb"] > 8


def test_merging_a_parents_adapters_counts_towards_host_memory_and_disk():
    [point] = expand(Composer(), ["model=qwen7b", "hardware=h100x1"], multirun=False)
    alone = Planner().plan(point).workload
    child, weights = dataclasses.replace(alone, merges=("",)), 2 * 7_615_616_512
    assert child.host_bytes > alone.host_bytes + weights
    assert child.host_and_disk.disk_bytes == alone.host_and_disk.disk_bytes + weights


@pytest.mark.parametrize("gpus", [1, 8])
def test_the_zero_terms_are_deepspeeds_own(gpus):
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs as estimate

    def states(*more):
        words = ["model=qwen1_5b", "model.lora.r=0", "hardware=h100x8", f"hardware.gpus_per_node={gpus}", *more]
        work = Planner().plan(*expand(Composer(), words, multirun=False)).workload
        names = ("weights", "float32 master weights", "optimiser state", "gradients")
        return sum((work.resident | work.gradients)[name] for name in names)

    parameters = 1_543_714_304
    half_gradients = 2 * parameters / gpus  # which it counts too; we add them up in float32 as they arrive
    assert states() + half_gradients == pytest.approx(estimate(parameters, gpus, cpu_offload=False)[1])
    on_gpu = 4 * parameters / gpus  # its estimator leaves out the float32 buffer in which gradients add up
    assert states("hardware.offload_optimizer=true") == estimate(parameters, gpus, cpu_offload=True)[1] + on_gpu


def test_evaluations_on_gpus_take_as_many_rows_as_fit():
    words = ["model=qwen7b", "dataset=gsm8k", "hardware=h100x1", "train.prompts_per_step=1"]
    assert plan(*words)["generation_batch"] == 256 and plan(*words, "eval.limit=40")["generation_batch"] == 40
    tight = plan(*words, "hardware.gpu_memory_gb=24")
    assert 16 < tight["generation_batch"] < 256 and tight["memory"]["total_gb"] < 24


@pytest.mark.parametrize("named", ["hardware.gpu_type=v100", "hardware.gpu_model=T4", "hardware.constraint=p100"])
def test_gpus_without_bfloat16_train_in_float32(named):
    words = ["model=qwen500m", "hardware=slurm", "hardware.gpu_memory_gb=15"]
    new, old = plan(*words), plan(*words, named)
    assert (new["precision"], old["precision"]) == ("bfloat16", "float32")
    assert old["memory"]["items"]["weights"] == pytest.approx(2 * new["memory"]["items"]["weights"], abs=1e-3)
    assert "have no bfloat16" in launch("plan", *words, named, "model.dtype=bfloat16").err


def test_gpu_settings_that_contradict_each_other_are_named():
    def warnings(*words):
        return " ".join(plan("hardware=h100x8", *words)["warnings"])

    assert "is planned for hardware.gpu_model=v100" in warnings("hardware.gpu_model=v100")
    assert "Set it to 22" in warnings("hardware.gpu_type=a10g") and "gpu_" not in warnings("hardware.gpu_type=a100")
    assert "the nearest of b200" in launch("plan", "hardware=slurm", "hardware.gpu_model=v10").err
    assert plan("hardware=slurm", "hardware.gpu_model=h100")["precision"] == "bfloat16"  # also with a CPU's torch


def test_checkpointing_is_chosen_when_memory_asks_for_it():
    words = ["model=qwen7b", "hardware=slurm", "rollout.max_completion_length=1024"]
    assert [plan(*words, f"hardware.gpu_memory_gb={gb}")["gradient_checkpointing"] for gb in (24, 80)] == [True, False]
    assert plan(*words, "hardware.gpu_memory_gb=80", "train.gradient_checkpointing=true")["gradient_checkpointing"]


def test_auto_asks_for_the_fewest_gpus_that_fit(monkeypatch):
    answers = {"sinfo": "debug|(null)\ngpu*|gpu:a100_80gb:8(S:0-1)\nold|gpu:mi250:4\n"}
    monkeypatch.setattr(scheduler, "call", lambda command, *_, **__: answers.get(command, " UP"))
    monkeypatch.setattr(scheduler, "gpus", scheduler.gpus.__wrapped__)
    monkeypatch.setattr(placement, "torch_has_cuda", lambda: True)
    assert [plan("model=qwen7b", f"model.lora.r={r}")["ranks"] for r in (16, 0)] == [1, 4]
    assert "--gpus-per-node=4" in plan("model=qwen7b", "model.lora.r=0")["slurm"]
    assert any("Set hardware.gpu_memory_gb" in note for note in plan("hardware.partition=old")["warnings"])


def test_gpu_presets_use_vllm_where_it_is_installed_fits_and_can(monkeypatch):
    words = ["model=qwen7b", "hardware=h100x8", "rollout.max_completion_length=2048"]
    assert plan(*words)["engine"] == "builtin"
    assert any("vLLM is not installed" in note for note in plan(*words, "rollout.engine=vllm")["blockers"])
    monkeypatch.setattr(engine, "has_vllm", lambda: True)
    asleep, awake = plan(*words), plan(*words, "rollout.vllm.sleep=false")
    assert asleep["engine"] == "vllm" and awake["memory"]["items"].keys() >= {"vLLM", "activations"}
    assert "because vLLM would not fit" in launch("plan", *words, "hardware.gpu_memory_gb=24").out
    assert plan(*words, "rollout.tools.use=[COMPUTE]")["engine"] == "vllm"
    assert "8 bits" in launch("plan", *words, "rollout.engine=vllm", "model.quantization=8bit").err
    server = plan(*words, "rollout.vllm.server_gpus=2")
    assert {"--ntasks-per-node=6", "--gpus-per-node=h100:8"} <= set(server["slurm"])
    assert "vLLM" not in server["memory"]["items"]
    assert "--cpus-per-task=10" in server["slurm"]  # 60 of the 64 that the node's 8 GPUs come with
    assert "needs at least" in launch("plan", *words, "rollout.vllm.memory_share=0.1").err


@pytest.mark.parametrize(
    ("model", "gpus", "replicas"), [("qwen7b", 1, 1), ("qwen7b", 3, 3), ("qwen32b", 4, 2), ("llama70b", 4, 1)]
)
def test_servers_are_replicas_where_the_model_leaves_them_room(model, gpus, replicas):
    words = [f"model={model}", "hardware=h100x8", "hardware.nodes=4", "hardware.zero_stage=3"]
    [point] = expand(Composer(), [*words, f"rollout.vllm.server_gpus={gpus}"], multirun=False)
    assert Planner().plan(point).workload.vllm_replicas == replicas


def test_a_model_that_cannot_be_split_over_the_servers_gpus_is_refused():
    words = ["model=llama70b", "hardware=h100x8", "hardware.nodes=4", "hardware.zero_stage=3"]
    assert "split over 1 or 2 or 4 GPUs" in launch("plan", *words, "rollout.vllm.server_gpus=3").err


@pytest.mark.parametrize(
    ("name", "memory_gb", "bandwidth", "tflops"),
    [
        ("a100", 39, 1555, 312),
        ("a100_80gb", 79, 2039, 312),
        ("nvidia_a100_80gb_pcie", 79, 1935, 312),
        ("NVIDIA A100-SXM4-40GB", 39, 1555, 312),
        ("a100_80gb_3g.40gb", 39, 2039, 312),
        ("nvidia_h100_pcie", 79, 2000, 756),
        ("NVIDIA H100 80GB HBM3", 79, 3350, 989),
        ("h100_nvlink", 79, 3350, 989),
        ("nvidia_gh200_480gb", 94, 4000, 989),
        ("l40s", 44, 864, 362),
    ],
)
def test_a_gpus_variant_has_the_figures_of_its_data_sheet(name, memory_gb, bandwidth, tflops):
    gpu = gpu_named(name)
    assert (memory_gb_named(name), gpu.memory_gb_per_second, gpu.bfloat16_tflops) == (memory_gb, bandwidth, tflops)


@pytest.mark.parametrize(("gpu", "build"), [("v100", "cu126"), ("t4", None), ("l40", None), ("b200", "cu130")])
def test_a_gpu_that_the_installed_torch_has_no_kernels_for_is_refused(monkeypatch, gpu, build):
    built = [("sm", 75), ("sm", 80), ("sm", 86), ("sm", 90)]
    monkeypatch.setattr("launcher.planning.checks.hardware.torch_architectures", lambda: built)
    blockers = plan("model=qwen500m", "hardware=slurm", f"hardware.gpu_model={gpu}")["blockers"]
    assert [note.rpartition("/")[2] for note in blockers if "has no kernels" in note] == ([build] if build else [])


def test_a_narrower_model_gets_more_tokens_in_a_micro_batch():
    narrow, wide = (
        plan(f"model={name}", "hardware=h200x8", "train.prompts_per_step=512") for name in ("qwen500m", "qwen7b")
    )
    assert (narrow["micro_batch_tokens"], wide["micro_batch_tokens"]) == (65_536, 16_384)


@pytest.mark.parametrize("version", [(0, 12), (0, 32)])
def test_a_vllm_that_cannot_work_is_refused_or_passed_over(monkeypatch, version):
    monkeypatch.setattr(engine, "has_vllm", lambda: True)
    monkeypatch.setattr(engine, "vllm_version", lambda: version)
    words, named = ["plan", "model=qwen7b", "hardware=h100x8"], f"because version 0.{version[1]} is installed"
    assert named in launch(*words, "rollout.engine=vllm").err and f"built in, {named}" in launch(*words).out


def test_the_server_gets_more_gpus_where_generating_is_the_longer_phase():
    words = ["model=qwen7b", "hardware=h100x8", "rollout.max_staleness=1", "train.prompts_per_step=64"]
    long, repeated = "rollout.max_completion_length=8192", "algo.num_iterations=16"
    assert "rollout.vllm.server_gpus=5 should be quickest" in launch("plan", *words, long).err
    chosen = plan(*words, repeated, "rollout.vllm.server_gpus=2")
    assert chosen["server_split"].startswith("rollout.vllm.server_gpus=1")
    assert any("not bit-reproducible" in warning for warning in chosen["warnings"])


@pytest.mark.parametrize("words", ["model=qwen32b model.lora.r=0 hardware.nodes=4", "model=llama70b hardware.nodes=2"])
def test_stage_3_is_offered_for_a_model_that_does_not_fit(words):
    words = [*words.split(), "hardware=h100x8"]
    assert "\n  hardware.zero_stage=3\n" in launch("plan", *words).err
    sharded = plan(*words, "hardware.zero_stage=3")
    assert sharded["zero_stage"] == 3 and any("very slow" in warning for warning in sharded["warnings"])


@pytest.mark.parametrize("word", ["model.quantization=4bit", "algo=trl_grpo", "model=olmoe reward=expert_cache"])
def test_what_cannot_be_sharded_is_refused(word):
    words = merged(["model=qwen7b", "hardware=h100x8", "hardware.zero_stage=3"], word.split())
    assert "ZeRO-3 cannot be used here" in launch("plan", *words).err


def test_batches_shrink_to_the_card():
    words = ["model=qwen7b", "hardware=slurm", "rollout.max_completion_length=4096", "train.prompts_per_step=16"]
    small, large = (plan(*words, f"hardware.gpu_memory_gb={size}") for size in (24, 80))
    assert small["micro_batch_tokens"] < large["micro_batch_tokens"] and small["memory"]["total_gb"] < 24
    assert small["generation_batch"] < large["generation_batch"]


@pytest.mark.parametrize(
    ("gres", "ours_too"), [("tmpdisk:100G", True), ("tmpdisk:1,gpu:a100", False), ("gpu:1", False)]
)
def test_gpus_are_asked_for_once(gres, ours_too):
    model = "model=qwen500m" if ours_too else "model=smol135m"  # the demo asks for a GPU only if one is named
    request = plan(model, "hardware=slurm", f"+hardware.sbatch.gres='{gres}'")["slurm"]
    assert ("--gpus-per-node=1" in request) == ours_too


def test_the_warning_signal_comes_earlier_for_a_larger_checkpoint():
    def lead(*words):
        [flag] = [flag for flag in plan("model=qwen7b", "hardware=h100x8", *words)["slurm"] if "--signal" in flag]
        return int(flag.partition("@")[2])

    assert 60 < lead() < 300 < lead("model.lora.r=0") and lead("model.lora.r=0", "hardware.time=4m") == 120


@pytest.mark.parametrize("named", ["hardware.partition=old", "+hardware.sbatch.partition=old", "SBATCH_PARTITION"])
def test_the_gpus_are_those_of_the_partition_that_is_asked_for(named, monkeypatch):
    monkeypatch.setattr(scheduler, "ping", Mock(return_value="up"))
    monkeypatch.setattr(scheduler, "is_all_on_this_machine", Mock(return_value=True))
    monkeypatch.setattr(scheduler, "gpus", Mock(side_effect=lambda name: [("v100" if name == "old" else "h100", 4)]))
    monkeypatch.setattr("launcher.planning.planner.check_request", lambda _: None)
    if "=" not in named:
        monkeypatch.setenv(named, "old")
    found = plan("model=qwen500m", "hardware=slurm", "hardware.gpu_memory_gb=30", *[named] * ("=" in named))
    assert "--partition=old" in found["slurm"]
    assert found["precision"] == "float32"


def test_a_hybrid_on_gpus_is_refused_with_the_command_that_installs_its_kernels(project):
    found = plan("model=qwen3_5_4b", "dataset=arithmetic", "hardware=h100x8", "rollout.max_completion_length=4096")
    assert any('pip install --no-build-isolation ".[hybrid]"' in blocker for blocker in found["blockers"])


@pytest.mark.parametrize(("rank", "rehearsed_gb"), [(16, 69.7), (0, 89.9)])
def test_the_estimate_counts_the_norms_of_a_hybrid(project, rank, rehearsed_gb):
    sizes = ["train.micro_batch_tokens=9300", "train.gradient_checkpointing=false", "rollout.batch_size=8"]
    found = plan("model=qwen3_5_4b", "hardware=h100x8", "hardware.gpu_memory_gb=200", f"model.lora.r={rank}", *sizes)
    assert rehearsed_gb < found["memory"]["total_gb"] < 1.06 * rehearsed_gb
