"""TRL's SFTTrainer for a model that sees, on the token ids that the plan has prepared."""

from typing import Any

import datasets
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from algorithms.data.examples import Example
from algorithms.models.policy import Policy

IGNORED = -100  # the label of a token that is not learnt


class SFTTrainerWithImages(trl.SFTTrainer):
    """An SFTTrainer whose rows are the numbers of examples. A batch gets its ids and images only when it is run.

    TRL's own way would render the messages again, and run a frozen vision tower anew in each epoch.
    """

    def __init__(self, policy: Policy, examples: list[Example], options: dict[str, Any], tokenizer: Any) -> None:
        self.policy = policy
        self.examples = examples
        as_they_are = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
        super().__init__(
            policy.model,
            args=trl.SFTConfig(**options | as_they_are),
            data_collator=self._labelled,
            train_dataset=datasets.Dataset.from_dict({"example": range(len(examples))}),
            processing_class=tokenizer,
        )

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        examples = [self.examples[number] for number in inputs.pop("examples").tolist()]
        rows = [[token for part in example.demonstration or () for token in part] for example in examples]
        policy = self.policy
        policy.before_a_pass()
        anchor = policy.inputs.gradient_anchor(rows)
        return super().compute_loss(model, inputs | policy.inputs.of(rows, policy.device), *args, **kwargs) + anchor

    def _labelled(self, rows: list[dict[str, int]]) -> dict[str, Any]:
        """The labels and the attention mask of a batch, with the numbers of its examples."""
        numbers = [row["example"] for row in rows]
        labels = [torch.tensor(self._labels_of(self.examples[number])) for number in numbers]
        return {
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in labels], batch_first=True),
            "examples": torch.tensor(numbers),
        }

    @staticmethod
    def _labels_of(example: Example) -> list[int]:
        prompt, target = example.demonstration or ([], [])
        learnt = zip(target, example.gold_mask or [1] * len(target), strict=True)
        return [IGNORED] * len(prompt) + [token if is_learnt else IGNORED for token, is_learnt in learnt]
