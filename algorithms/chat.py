"""A conversation with a trained model, worded and decoded as its evaluations are."""

import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from algorithms.config.job import ModelFiles, Recipe
from algorithms.data.chat_format import ChatFormat, Rejected
from algorithms.data.conversation import Conversation
from algorithms.data.encoding import Encoder
from algorithms.data.examples import as_plain_text
from algorithms.data.messages import Message
from algorithms.engines.builtin.engine import BuiltinEngine
from algorithms.engines.engine import Sampling, complete
from algorithms.envs.turn_text import TurnText
from algorithms.images.marks import without_marks
from algorithms.images.prompt_format import image_format_of
from algorithms.images.store import BadImage, read_image_file
from algorithms.model_input import ModelInput
from algorithms.models.actor import Actor
from rewards.errors import InputError


class Chat:
    """The conversation of `launch chat`: a loaded model, and the messages so far."""

    def __init__(self, recipe: Recipe, files: ModelFiles, device: torch.device, max_length: int) -> None:
        """Load the model. `max_length` is the most tokens that the conversation may come to."""
        self.recipe = recipe
        self.max_length = max_length
        self.turns = 0
        self.actor = actor = Actor.load(recipe, files, device, [1, 2, 3, 4], max_length)
        self.rollout = recipe.eval.decoding(recipe.rollout)
        self.text = TurnText(actor.tokenizer, actor.stop_ids, self.rollout)
        self.engine = BuiltinEngine(actor.policy, batch_size=1)
        self.format = ChatFormat(actor.tokenizer, recipe.model.chat_template_kwargs)
        self.template = recipe.eval.prompt_template or recipe.dataset.prompt_template
        self.fields = {name for _, name, _, _ in string.Formatter().parse(self.template) if name}
        self.history: list[Message] = []
        self.attached = ""  # the marks of the images for the next message

    def attach(self, file: Path) -> None:
        """Add an image file to the user's next message."""
        if not (image_format := image_format_of(self.actor.tokenizer)):
            raise InputError("This run's model reads only text, so it takes no image.")
        try:
            self.attached += str(image_format.add(read_image_file(file)))
        except BadImage as error:
            raise InputError(f"The image {file} {error}") from None

    def answer(self, text: str, on_text: Callable[[str], None]) -> bool:
        """Answer a user's message, passing the answer to `on_text` piece by piece. Returns whether it was cut off.

        A conversation's first message goes into the run's prompt template, if that has one place to fill. A model
        without a chat template remembers nothing.
        """
        content = self.attached + self._worded(without_marks(text))
        self.attached = ""
        history = [*(self.history or self._opening()), {"role": "user", "content": content}]
        ids = self._prompt_ids(history)
        self.turns += 1
        seed = (self.recipe.seed, self.turns) if self.recipe.eval.temperature else None
        room = min(self.rollout.room_after(len(ids)), self.max_length - len(ids))
        if room < 1:
            raise InputError(f"The conversation has {len(ids):,} tokens, which leaves no room to answer. Type /reset.")
        stop = self.text.stop()
        shown = ""

        def show_what_is_new(tokens: Sequence[int], *, is_over: bool) -> None:
            nonlocal shown
            whole = self.text.of_turn(tokens)
            if whole.startswith(shown) and (is_over or not whole.endswith("\ufffd")):  # which is half of a character
                on_text(whole[len(shown) :])
                shown = whole

        def show_and_check(tokens: Sequence[int]) -> bool:
            """The turn's stopping criterion, which sees each token as it comes and so also shows it."""
            show_what_is_new(tokens, is_over=False)
            return stop.is_complete(tokens)

        sampling = Sampling(self.rollout, replace(stop, is_complete=show_and_check), seed, room)
        [generation] = complete(self.engine, [(ModelInput.of(ids), sampling)])
        show_what_is_new(generation.tokens, is_over=True)
        self.history = [*history, {"role": "assistant", "content": without_marks(shown)}] if self.format.exists else []
        return not generation.is_finished

    def _opening(self) -> list[Message]:
        system = self.recipe.dataset.system_prompt
        return [{"role": "system", "content": system}] if system else []

    def _worded(self, text: str) -> str:
        is_templated = len(self.fields) == 1 and not self.history
        return self.template.format_map(dict.fromkeys(self.fields, text)) if is_templated else text

    def _prompt_ids(self, history: list[Message]) -> list[int]:
        try:
            prompt = self.format.prompt(history, Conversation()) if self.format.exists else as_plain_text(history)
        except Rejected as error:
            raise InputError(f"The chat template rejects this conversation ({error}). Type /reset.") from error
        return Encoder.of(self.actor.tokenizer, self.recipe.model).encode(prompt, is_plain=not self.format.exists)
