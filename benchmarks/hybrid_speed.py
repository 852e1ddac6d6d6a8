"""A GRPO step of a tiny Qwen3.5, with its prompt shared and with `model.shared_prefix=false`, which runs it 16 times.

    python -m benchmarks.hybrid_speed

The prompt has 512 tokens, and there are 16 completions of 64. The two runs take turns, step by step.
"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.step_speed import SHAPES, median_of, show
from benchmarks.workload import grpo, run, save_word_tokenizer, write_prompts

SHAPE = SHAPES["sql"]
STEPS = 6


def save_hybrid(folder: Path) -> None:
    """Qwen3.5's pattern of three recurrent layers and one of attention, 256 wide, with random weights."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 9, "eos_token_id": 0}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    sizes |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **sizes)).save_pretrained(folder)
    save_word_tokenizer(folder)


def main(scratch: Path) -> None:
    save_hybrid(scratch / "model")
    model = str(scratch / "model")
    prompts = write_prompts(scratch / "prompts.json", model, SHAPE.prompt, STEPS)
    words = grpo(model, prompts, SHAPE.group, SHAPE.completion, STEPS)
    words += " hardware.processes=1 train.gradient_checkpointing=false dataset.eval_size=0"
    os.environ["BENCHMARK_TURNS"] = str(scratch / "turns")
    variants = [f"{words} model.shared_prefix={on} runs_dir={scratch / on}" for on in ("true", "false")]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        shared, alone = (median_of(log[1:]) for _, log in processes.map(run, variants))
    show("shared", shared, SHAPE)
    show("not shared", alone, SHAPE)
    print(f"  {alone['step_time'] / shared['step_time']:.2f} times as fast.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
