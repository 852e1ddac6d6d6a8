"""The verdict of another model as the reward."""

from collections.abc import Callable
from typing import Any

from rewards.rubric import Text, text_of

Classifier = Callable[[list[Text], list[str]], list[float]]
"""From prompts and what was written after each to a number per pair."""


class RewardModel:
    needs = ("classifier",)

    def __call__(self, prompts: list[Text], completions: list[Text], classifier: Classifier, **_: Any) -> list[float]:
        return classifier(prompts, [text_of(completion) for completion in completions])
