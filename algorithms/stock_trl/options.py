"""Build TRL's supervised trainers with the options that `algo.args` passes through, and check those beforehand."""

import dataclasses
import tempfile
from typing import Any

from algorithms.config.algo import AlgoConfig, PreferenceConfig
from algorithms.data.examples import Example
from algorithms.images.tokens import with_placeholders
from rewards.errors import InputError, describe, suggest

SAME_NAME = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "weight_decay", "max_grad_norm")
"""The options that have the same name in TRL and in our `train` settings."""

_OURS = {  # prefixes of the TRL options that rl-launch sets, and what the user should set instead
    (*SAME_NAME, "max_steps", "num_train_epochs", "warmup", "optim", "adam_", "report_to"): "the train settings",
    ("gradient_checkpointing", "activation_checkpointing"): "train.gradient_checkpointing",
    ("logging_", "save_"): "train.logging_steps and train.save_steps",
    ("per_device_", "gradient_accumulation", "auto_find_batch"): "train.prompts_per_step and train.micro_batch_tokens",
    ("eval_", "do_", "load_best", "metric_for_best", "greater_is"): "train.eval_steps and the eval settings",
    ("max_length", "truncation_mode"): "dataset.max_prompt_length and rollout.max_completion_length",
    ("dataset_text_field", "dataset_kwargs"): "dataset.columns and dataset.prompt_template",
    ("chat_template_path",): "model.chat_template",
    ("bf16", "fp16", "model_init", "trust_remote_code", "eos_token", "pad_token"): "the model settings",
    ("use_cpu", "deepspeed", "fsdp"): "the hardware settings",
    ("output_dir", "run_name", "resume_", "disable_tqdm"): "runs_dir, name and launch resume",
    ("push_to_hub", "hub_"): "launch export",
    ("seed",): "seed",
    ("beta",): "algo.beta",
    ("router_aux_loss_coef",): "algo.router_aux_loss_coef",
}
_NEED_A_GPU = ("tf32", "use_liger_kernel", "activation_offloading", "torch_compile")


def build_trainer(
    algo: AlgoConfig, options: dict[str, Any], model: Any, reference: Any, tokenizer: Any, examples: list[Example]
) -> Any:
    """Build TRL's DPOTrainer or SFTTrainer over the tokenised examples. `algo.args` overrides `options`."""
    import datasets
    import trl

    datasets.disable_progress_bars()
    # The plan has dropped what is too long, so this length only says how much is packed into a row.
    longest = max(sum(map(len, example.demonstration or ())) for example in examples)
    options = with_arguments(options, algo) | {"max_length": longest if algo.args.get("packing") else None}
    if isinstance(algo, PreferenceConfig):
        from algorithms.stock_trl.patches import DPOTrainer

        rows = datasets.Dataset.from_list(list(map(_preference_row, examples)))
        config = trl.DPOConfig(**options, beta=algo.beta)
        return DPOTrainer(model, reference, args=config, train_dataset=rows, processing_class=tokenizer)
    rows = datasets.Dataset.from_list(list(map(_imitation_row, examples)))
    config = trl.SFTConfig(**{"completion_only_loss": True} | options)
    return trl.SFTTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer)


def with_arguments(options: dict[str, Any], algo: AlgoConfig) -> dict[str, Any]:
    """A trainer's options, overridden by `algo.args`.

    The plan has applied assistant_only_loss, also to templates that TRL has no masks for.
    """
    return options | {name: value for name, value in algo.args.items() if name != "assistant_only_loss"}


def _imitation_row(example: Example) -> dict[str, Any]:
    prompt, target = example.demonstration or ([], [])
    return {
        "input_ids": with_placeholders(prompt + target, 0),  # only the trial of `check_options` brings images here
        "completion_mask": [0] * len(prompt) + (example.gold_mask or [1] * len(target)),
    }


def _preference_row(example: Example) -> dict[str, Any]:
    prompt, chosen = example.demonstration or ([], [])
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": example.rejected_ids}


def check_options(algo: AlgoConfig, tokenizer: Any, examples: list[Example]) -> None:
    """Raise InputError if `algo.args` has an option that TRL lacks or rejects, or that our own settings decide.

    TRL checks many values only when it first uses them, so this trains a tiny model for one step.
    """
    import trl
    from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback

    config_class = trl.DPOConfig if isinstance(algo, PreferenceConfig) else trl.SFTConfig
    known = [field.name for field in dataclasses.fields(config_class) if field.init]
    for name in algo.args:
        if name not in known:
            raise InputError(
                f"algo.args.{name} is no option of TRL's {config_class.__name__}. {suggest(name, known):.99}"
            )
        if ours := next((advice for starts, advice in _OURS.items() if name.startswith(starts)), None):
            raise InputError(f"algo.args.{name} is set by rl-launch. Remove it, and use {ours}.")
    if not (tokenizer and examples):
        return
    trial = dataclasses.replace(algo, args={k: v for k, v in algo.args.items() if not k.startswith(_NEED_A_GPU)})
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **shape)
    model, reference = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no"}
        options |= {"per_device_train_batch_size": 1, "report_to": "none", "disable_tqdm": True}
        try:
            trainer = build_trainer(trial, options, model, reference, tokenizer, examples[:2])
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        except Exception as error:
            raise InputError(f"TRL rejects algo.args={algo.args}: {describe(error):.400}") from error
