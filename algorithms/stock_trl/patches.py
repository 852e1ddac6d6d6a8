"""Every use of a private part of TRL's trainers.

DPOTrainer and GRPOTrainer would apply the chat template themselves, without prefills or rendered prompts. They must
read the token ids that the plan prepared and showed, and have no public way to take them. SFTTrainer has one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trl

from algorithms.data.examples import Example
from rewards.atomic_files import read_json


class DPOTrainer(trl.DPOTrainer):
    """TRL's DPOTrainer on a dataset with the columns prompt_ids, chosen_ids and rejected_ids."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's GRPOTrainer on prompts that are tokenised already. Each "prompt" is an index into `examples`, as text."""

    def __init__(self, examples: Sequence[Example], **options: Any) -> None:
        self.examples = examples
        super().__init__(**options)

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [self.examples[int(number)].prompt_ids for number in prompts], None, {}


def restore_token_count(trainer: Any, checkpoint: Path) -> None:
    """Restore a TRL trainer's num_tokens metric from a checkpoint. On resuming, TRL would count from 0 again."""
    history = (read_json(checkpoint / "trainer_state.json") or {}).get("log_history", [])
    trainer._total_train_tokens = next((int(log["num_tokens"]) for log in history[::-1] if "num_tokens" in log), 0)


def save_checkpoint_now(trainer: Any) -> None:
    """Make a TRL trainer save a checkpoint at once, for when a reward fails in the middle of a step.

    A callback can only ask for a checkpoint after a step.
    """
    trainer._save_checkpoint(trainer.model_wrapped, None)


def divide_by_the_steps_tokens(trainer: Any) -> None:
    """Have an SFTTrainer take its loss's mean over the tokens of a whole step.

    For a vision-language model it would average the micro-batches' means, so that their size changed the update.
    """
    trainer.model_accepts_loss_kwargs = True
