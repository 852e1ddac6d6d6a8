"""Stock TRL's side of step_speed.py. It prints a list with the times of each step, under our names."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import torch
import transformers
import trl

from algorithms.engines.vllm.backend import ON_CPUS
from algorithms.system.stopwatch import Stopwatch
from benchmarks.varied import varied_reward


class Timed(trl.GRPOTrainer):
    watch: Stopwatch

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.watch.phase("generate"):
            return super()._generate(*args, **kwargs)

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        with self.watch.phase("forward" if torch.is_grad_enabled() else "reference"):
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)


@contextlib.contextmanager
def _ready_for_vllm(device: torch.device) -> Iterator[None]:
    """A block in which TRL can start vLLM's CPU build as rl-launch does: eager, with replaceable weights."""
    import vllm

    if device.type != "cpu":
        yield
        return
    os.environ |= ON_CPUS | {"VLLM_CPU_KVCACHE_SPACE": "1"}
    eager = functools.partial(vllm.LLM, enforce_eager=True, dtype="float32")
    unpacked = mock.patch(  # TRL writes into the weights, which it cannot once vLLM has packed them
        "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm",
        lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear),
    )
    with unpacked, mock.patch("trl.generation.vllm_generation.LLM", eager):
        yield


def main(prompts: Path, model: dict[str, str], options: dict[str, Any]) -> None:
    steps: list[dict[str, float]] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
            trainer.watch = Stopwatch(args.device)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            trainer.watch.phases.pop("time/forward")
            step = trainer.watch.metrics()
            steps.append(step | {"time/update": step["step_time"] - sum(trainer.watch.phases.values())})

    args = trl.GRPOConfig(
        str(prompts.parent / "trl"),
        **options,
        gradient_accumulation_steps=options["num_generations"] // options["per_device_train_batch_size"],
        shuffle_dataset=False,
        model_init_kwargs={"dtype": getattr(torch, model["dtype"])},
        beta=0.04,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=model["dtype"] == "bfloat16",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    rows = datasets.Dataset.from_list(json.loads(prompts.read_text()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model["tokenizer"], padding_side="left")
    if "image" in rows.column_names:
        rows = rows.cast_column("image", datasets.Image())
        lora.exclude_modules = r".*\.(vision_model|connector)\..*"  # a frozen tower, as in rl-launch
        tokenizer = transformers.AutoProcessor.from_pretrained(
            model["tokenizer"], padding_side="left", do_image_splitting=False
        )
    with _ready_for_vllm(args.device) if args.use_vllm else contextlib.nullcontext():
        trainer = Timed(
            model["model"], varied_reward, args, rows, processing_class=tokenizer, peft_config=lora, callbacks=[Clock()]
        )
    trainer.train()
    print("\n" + json.dumps([logged | step for logged, step in zip(trainer.state.log_history, steps, strict=False)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
