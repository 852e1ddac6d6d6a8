"""A whole GRPO step: the built-in loop against TRL's GRPOTrainer.

Both get the same model, prompts, reward, threads and allocator settings, each in a process of its own. TRL is used
directly, with checkpointing off, and is credited with the fastest of the settings below. The first step pays
for warming up, and is not counted.

    make bench
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workload import LAUNCH, varied_reward
from launcher.execution.environment import QUIET_AND_QUICK

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, GROUP, COMPLETION_TOKENS, STEPS = 512, 16, 64, 2
TRL_SETTINGS: list[dict[str, Any]] = [
    {"per_device_train_batch_size": 1},
    {"per_device_train_batch_size": 4},
    {"per_device_train_batch_size": 2, "use_transformers_continuous_batching": True},
]


def write_prompts(file: Path) -> None:
    """Schemas and a question, padded to exactly PROMPT_TOKENS under the chat template."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), []
    for step in range(STEPS):
        tables = " ".join(f"CREATE TABLE sales_{n} (id INT, city TEXT, total REAL);" for n in range(step, step + 22))
        text = f"{tables} Explain, step by step, which city sold the most in sales_{step + 3}. Answer with care and"
        while True:
            messages = [{"role": "user", "content": text}]
            if len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]) >= PROMPT_TOKENS:
                break
            text = "the " + text
        rows.append({"prompt": messages})
    file.write_text(json.dumps(rows))


def time_ours(prompts: Path) -> dict[str, float]:
    settings = (
        f"hardware=local hardware.processes=1 dataset=custom dataset.path={prompts} runs_dir={prompts.parent} "
        f"dataset.max_prompt_length={PROMPT_TOKENS} model.path={MODEL} model.lora.r=16 algo.beta=0.04 "
        f"algo.num_generations={GROUP} rollout.max_completion_length={COMPLETION_TOKENS} train.prompts_per_step=1 "
        f"train.max_steps={STEPS} train.eval_steps=0 train.learning_rate=1e-6 "
        "reward.function=benchmarks/workload.py:varied_reward"
    )
    subprocess.run([*LAUNCH, *settings.split()], check=True, stdout=subprocess.DEVNULL)
    [state] = prompts.parent.glob("*/trainer_state.json")
    return mean_after_first(json.loads(state.read_text())["log_history"])


def run_trl(prompts: Path, settings: dict[str, Any]) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    args = trl.GRPOConfig(
        str(prompts.parent / "trl"),
        **settings,
        gradient_accumulation_steps=GROUP // settings["per_device_train_batch_size"],
        model_init_kwargs={"dtype": torch.float32},
        num_generations=GROUP,
        max_completion_length=COMPLETION_TOKENS,
        beta=0.04,
        max_steps=STEPS,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    rows = datasets.Dataset.from_list(json.loads(prompts.read_text()))
    trainer = trl.GRPOTrainer(MODEL, varied_reward, args, train_dataset=rows, peft_config=lora, callbacks=[Clock()])
    trainer.train()
    result = mean_after_first(trainer.state.log_history[:STEPS]) | {"step_time": (ends[-1] - ends[0]) / (STEPS - 1)}
    (prompts.parent / "trl.json").write_text(json.dumps(result))


def mean_after_first(entries: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.fmean(entry[key] for entry in entries[1:]) for key in entries[-1]}


def main(scratch: Path) -> None:
    os.environ |= QUIET_AND_QUICK | {"OMP_NUM_THREADS": str(psutil.cpu_count(logical=False))}
    prompts = scratch / "prompts.json"
    write_prompts(prompts)
    ours = time_ours(prompts)
    phases = ", ".join(f"{name} {ours[f'time/{name}']:.1f}" for name in ("generate", "reference", "update"))
    print(f"rl-launch: {ours['step_time']:.1f} s ({phases}); {ours['completions/mean_length']:.0f} tokens", flush=True)
    times = []
    for settings in TRL_SETTINGS:
        command = [sys.executable, "-m", "benchmarks.step_speed", str(prompts), json.dumps(settings)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            print(f"TRL {settings}: does not run here ({done.stderr.strip()[-160:]!r}, {done.returncode})", flush=True)
            continue
        theirs = json.loads((scratch / "trl.json").read_text())
        times.append(theirs["step_time"])
        print(f"TRL {settings}: {times[-1]:.1f} s; {theirs['completions/mean_length']:.0f} tokens", flush=True)
    print(f"A step is {min(times) / ours['step_time']:.1f} times faster than TRL's best.")


if __name__ == "__main__":
    if sys.argv[1:]:
        run_trl(Path(sys.argv[1]), json.loads(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
