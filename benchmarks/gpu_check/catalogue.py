"""Every check by name, as its module, its function and the arguments after the setting. This imports no torch."""

from typing import NamedTuple

ARCHITECTURES = {
    "Qwen2.5-7B": "Qwen/Qwen2.5-7B-Instruct",
    "Qwen3-0.6B": "Qwen/Qwen3-0.6B",
    "GPT-2": "openai-community/gpt2",
    "OLMoE": "allenai/OLMoE-1B-7B-0125-Instruct",
    "Granite MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "Qwen3.5-4B": "Qwen/Qwen3.5-4B",
}
TRAININGS = {
    "LoRA": "model.lora.r=8 algo.beta=0.01",
    "full, with checkpointing": "algo.beta=0.01 train.gradient_checkpointing=true",
    "full, offloaded": "hardware.offload_optimizer=true train.micro_batch_tokens=100",
    "full, ZeRO-3": "hardware.zero_stage=3 algo.beta=0.01",
    "PPO with DoRA": "algo=ppo algo.beta=0.01 algo.num_iterations=2 model.lora.r=8 model.lora.use_dora=true",
    "stock TRL": "algo=trl_grpo",
    "8-bit Adam": "train.optim=adamw_8bit",
    "4-bit weights": "model.lora.r=8 model.quantization=4bit",
    "8-bit weights": "model.lora.r=8 model.quantization=8bit",
}


class Check(NamedTuple):
    module: str
    function: str
    arguments: tuple[str, ...] = ()

    @property
    def needs_the_gpu_alone(self) -> bool:
        return self.module == "full_size"


CHECKS = {  # the most informative first, since time may run out
    "kernel: decoding": Check("kernels", "decoding_kernels"),
    "kernel: fused output head": Check("kernels", "fused_head"),
    "kernel: variable-length attention": Check("kernels", "varlen_attention"),
    "decoding: CUDA graphs": Check("kernels", "cuda_graphs"),
    "kernel: grouped experts": Check("kernels", "grouped_experts"),
    "kernel: recurrent layers": Check("kernels", "recurrent_kernels"),
    "kernel: attention over a long group": Check("kernels", "long_group"),
    **{f"pass: {name}": Check("kernels", "training_pass", (path,)) for name, path in ARCHITECTURES.items()},
    **{f"decoding: {name}": Check("kernels", "decoding", (path,)) for name, path in ARCHITECTURES.items()},
    "training: an update's waits": Check("kernels", "waits_in_a_pass"),
    **{f"kill and resume: {name}": Check("training", "kill_and_resume", (words,)) for name, words in TRAININGS.items()},
    "training: float32 equals a CPU": Check("training", "equals_a_cpu"),
    "training: both players of the game": Check("training", "game"),
    "full size: a LoRA step's peak memory": Check("full_size", "peak_memory"),
    "full size: a step's time beside TRL's": Check("full_size", "beside_trl"),
}
