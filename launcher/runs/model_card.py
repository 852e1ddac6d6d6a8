"""The model card (README) of an exported model. It is meant to be published, so it holds none of the user's paths."""

import html
import re
from pathlib import Path
from typing import TYPE_CHECKING

from algorithms.system.run_folder import TRAINER_STATE
from launcher.runs.parents import parent_of
from launcher.runs.run import RECORD, Run
from rewards.atomic_files import read_json
from rewards.plugins import short_name

if TYPE_CHECKING:
    from huggingface_hub import ModelCard


def model_card(run: Run, step: int, *, is_adapter: bool) -> "ModelCard":
    """Build the card for a run's model at this step: how it was trained, its held-out metrics, and how to load it."""
    from huggingface_hub import ModelCard, ModelCardData

    config = run.config()
    root = run
    while root.record.model.saved and (parent_of(root.record.model).folder / RECORD).exists():
        root = parent_of(root.record.model)
    base = root.config().model.path
    dataset = config.dataset.path
    algorithm = run.record.algo_schema if config.is_supervised else short_name(config.algo._target_)
    data = ModelCardData(
        base_model=base if root.record.model.commit else None,
        datasets=[dataset] if dataset and not Path(dataset).is_absolute() else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="image-text-to-text" if config.model.sees else "text-generation",
        tags=["rl-launch", algorithm.lower()],
    )
    rewards = config.reward.all_components().items()
    reward_sum = " + ".join(f"{part.weight:g} {name}" for name, part in rewards)
    facts = {
        "Base model": _public(base) + (f", through run {parent_of(run.record.model).id}" if root is not run else ""),
        "Algorithm": algorithm,
        "Dataset": _public(dataset or short_name(config.dataset._target_)),
        "Environment": ", ".join(dict.fromkeys(short_name(target) for env in config.envs for target in env.targets)),
        "Reward": "" if config.is_supervised else reward_sum,
        "Step": f"{step}, at {config.train.prompts_per_step} prompts a step",
        "Learning rate": f"{config.train.learning_rate:g}",
        "LoRA rank": f"{config.model.lora.r}{'' if is_adapter else ', merged'}" if config.model.lora.r else "",
        "Chat template variables": ", ".join(f"{k}={v}" for k, v in config.model.chat_template_kwargs.items()),
        "Run": f"{run.id}, seed {config.seed}",
    }
    lines = [f"# {_text(run.record.name)}", "", "Trained with rl-launch.", "", "| | |", "|---|---|"]
    lines += [f"| {name} | {_text(value)} |" for name, value in facts.items() if value]
    history = {entry["step"]: entry for entry in (read_json(run.folder / TRAINER_STATE) or {}).get("log_history", [])}
    before = history.get(0, {})
    after = history.get(step, {})
    names = [name for name in after if f"{name}/ci_low" in after and name in before and not re.search("=|_frac_", name)]
    if names:
        lines += ["", f"| Held out | Step 0 | Step {step} |", "|---|---|---|"]
        lines += [f"| {_text(name.removeprefix('eval_'))} | {before[name]:.4g} | {after[name]:.4g} |" for name in names]
    loader = "from transformers import " + (
        "AutoModelForImageTextToText" if config.model.sees else "AutoModelForCausalLM"
    )
    if is_adapter and not config.model.sees:  # PEFT has no such class for images, and transformers loads adapters too
        loader = "from peft import AutoPeftModelForCausalLM"
    lines += [
        "",
        "```python",
        loader,
        "",
        f'model = {loader.split()[-1]}.from_pretrained("THIS_FOLDER_OR_REPOSITORY")',
        "```",
    ]
    return ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n".join(lines) + "\n")


def _public(path: str) -> str:
    """Reduce an absolute path to its last part. A Hub name is returned as it is."""
    return Path(path).name if Path(path).is_absolute() else path


def _text(value: str) -> str:
    """Escape text for Markdown and HTML."""
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(value, quote=False))
