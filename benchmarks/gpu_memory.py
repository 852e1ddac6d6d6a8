"""The plan's memory estimate against the measured peak, on one GPU.

Each case is a real `launch` of a preset's architecture. Weights are random, so nothing is downloaded and no completion
ends early: the worst case, which is what the plan estimates. The estimate is shown without its allowance for the
CUDA runtime, which the measured figure (torch.cuda.max_memory_allocated) does not include.

    python -m benchmarks.gpu_memory [CASE...]
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workload import LAUNCH, save_word_tokenizer
from launcher.planning.architecture import known_models

SMALL, MEDIUM, LARGE = "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
CHECKPOINTING = "train.gradient_checkpointing=true"
CASES = {  # model, prompt tokens, overrides
    "0.5B-lora": (SMALL, 1024, "model.lora.r=16"),
    "0.5B-full": (SMALL, 1024, "model.lora.r=0"),
    "1.5B-full-checkpointing": (MEDIUM, 2048, f"model.lora.r=0 {CHECKPOINTING}"),
    "1.5B-full-8bit-adam": (MEDIUM, 2048, f"model.lora.r=0 train.optim=adamw_8bit {CHECKPOINTING}"),
    "1.5B-full-offload": (MEDIUM, 2048, f"model.lora.r=0 hardware.offload_optimizer=true {CHECKPOINTING}"),
    "7B-lora-checkpointing": (LARGE, 2048, f"model.lora.r=16 {CHECKPOINTING}"),
    "7B-4bit-checkpointing": (LARGE, 2048, f"model.lora.r=16 model.quantization=4bit {CHECKPOINTING}"),
}
COMMON = (
    "hardware=local hardware.gpus_per_node=1 dataset=custom dataset.max_prompt_length=4096 algo.beta=0.04 "
    "algo.num_generations=16 train.prompts_per_step=4 rollout.max_completion_length=96 train.max_steps=2 "
    "train.eval_steps=0 train.learning_rate=1e-6 reward.function=benchmarks/varied.py:varied_reward"
)


def random_model(name: str, folder: Path) -> Path:
    if not folder.exists():
        config = AutoConfig.for_model(**known_models()[name]["config"])
        with torch.device("cuda"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
        save_word_tokenizer(folder / "words")
    return folder


def measure(case: str, scratch: Path) -> None:
    name, prompt_tokens, overrides = CASES[case]
    prompts = [" ".join(random.choices("abcdefgh", k=prompt_tokens)) for _ in range(8)]
    (scratch / "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    words = [*COMMON.split(), *overrides.split(), f"model.path={random_model(name, scratch / Path(name).name)}"]
    words += [f"model.tokenizer={scratch / Path(name).name / 'words'}"]
    words += [f"dataset.path={scratch / 'prompts.json'}", f"runs_dir={scratch / 'runs'}"]
    [plan] = json.loads(subprocess.check_output([*LAUNCH, "plan", "--json", *words]))
    done = subprocess.run([*LAUNCH, *words], stdout=subprocess.PIPE, text=True, check=True)
    run = scratch / "runs" / plan["id"]
    last = json.loads((run / "trainer_state.json").read_text())["log_history"][-1]
    estimate = plan["memory"]["total_gb"] - plan["memory"]["items"]["runtime"]
    checkpoint = sum(file.stat().st_size for file in (run / "checkpoint-2").rglob("*")) / 2**30
    print(
        f"{case}: estimated {estimate:.1f} GB, measured {last['peak_memory_gb']:.1f} GB, "
        f"ratio {estimate / last['peak_memory_gb']:.2f}; checkpoint {plan['checkpoint_gb']:.1f} GB estimated, "
        f"{checkpoint:.1f} written; step {last['step_time']:.1f} s; prompts shared: {'not shared' not in done.stdout}",
        flush=True,
    )
    shutil.rmtree(run)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for case in sys.argv[1:] or CASES:
            measure(case, Path(folder))
