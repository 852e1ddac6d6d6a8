"""The examples that a dataset's rows become. They are all that a job knows of the dataset."""

from dataclasses import dataclass, field
from typing import Any

from algorithms.data.conversation import Conversation
from algorithms.images.marks import MARK, Mark
from algorithms.images.store import ImageStore
from algorithms.model_input import ModelInput
from rewards.columns import normal
from rewards.rubric import Text

IMAGE_COLUMNS = ("images", "image")


class Unusable(Exception):
    """A row must be dropped. The message says why, in the same words for every such row."""


class TooLong(Unusable):
    """A row must be dropped, because a part of it has more tokens than this setting allows."""

    def __init__(self, part: str, key: str, limit: int) -> None:
        super().__init__(f"{part} is over {key}={limit}")
        self.key = key


@dataclass
class Example:
    """One row of a dataset, ready for a job: its prompt, its token ids, and the columns that rewards read."""

    source: str  # the file and row, for messages
    prompt: Text
    columns: dict[str, Any]  # handed to the rewards
    prompt_ids: list[int] = field(default_factory=list)
    gold: str | None = None  # a completion that deserves full reward, if the dataset knows one
    rejected: str | None = None  # and a worse one
    prefix: str = ""  # what a reward wants said before the first user message
    demonstration: list[list[int]] | None = None  # if the run needs them: the ids of a prompt, and of the gold after it
    rejected_ids: list[int] = field(default_factory=list)
    gold_mask: list[int] | None = None  # 0 for each of the gold's ids that a user or tool wrote. None: there is none
    opening: str = ""  # the start of the model's think block, if the chat template or a prefill has written it
    conversation: Conversation = field(default_factory=Conversation, compare=False, repr=False)  # only for preparing
    images: ImageStore | None = field(default=None, compare=False, repr=False)  # has the files that its marks name

    @property
    def image_columns(self) -> list[str]:
        """The names of the columns that hold the row's images, as marks."""
        return [name for name in self.columns if normal(name) in IMAGE_COLUMNS]

    @property
    def user_columns(self) -> dict[str, Any]:
        """The columns as a user's reward or environment gets them: as in TRL, an image column holds PIL images."""
        store = self.images

        def opened(value: Any) -> Any:
            if isinstance(value, list):
                return [*map(opened, value)]
            match = MARK.fullmatch(value) if isinstance(value, str) else None
            return store.open_for_copying(Mark.matched(match).digest) if store and match else value

        return self.columns | {name: opened(self.columns[name]) for name in self.image_columns}

    @property
    def model_input(self) -> ModelInput:
        """The prompt's token ids, wrapped in the `ModelInput` that a generation engine takes."""
        return ModelInput.of(self.prompt_ids)

    def stored(self) -> dict[str, Any]:
        """The example's fields as the prepared file holds them. Rarely used fields are left out where empty."""
        fields = dict(vars(self))
        del fields["conversation"], fields["images"]
        for name in ("gold_mask", "opening"):
            if not fields[name]:
                del fields[name]
        return fields


def as_plain_text(prompt: Text) -> str:
    """A prompt as one text, with an empty line between its messages, for a model without a chat template."""
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] or "" for message in prompt)
