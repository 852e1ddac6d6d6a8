"""Turn examples' prompts, and where a run needs them their gold completions, into token ids."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from algorithms.config.job import Recipe
from algorithms.data.chat_format import ChatFormat, Rejected, opening_of
from algorithms.data.demonstrations import Demonstrations, Imitated
from algorithms.data.encoding import Encoder
from algorithms.data.examples import Example, TooLong, Unusable, as_plain_text
from algorithms.data.messages import KNOWN_ROLES
from algorithms.data.omissions import QUESTION, left_out_of_prompt
from algorithms.data.reader import PLAIN_TEMPLATE, Findings, Reader
from algorithms.data.tool_prompt import ToolPrompt, with_instructions
from algorithms.images.marks import marks_in_messages
from algorithms.images.prompt_format import image_format_of
from algorithms.images.store import BadImage
from algorithms.images.tokens import has_images
from rewards.errors import InputError
from rewards.rubric import Text, messages_of

T = TypeVar("T")

_CHAT_MARKUP = re.compile(r"(<s>|<bos>|<[^<>]*begin.of.[^<>]*>|\s)*(<\|\w+\|>|\[INST\]|<start_of_turn>|<.User.>)")


@dataclass
class Tokenizing:
    """Renders and tokenises one dataset's examples, and records in `findings` those that it drops or doubts."""

    recipe: Recipe
    reader: Reader
    encoder: Encoder
    chat: ChatFormat
    tools: ToolPrompt
    findings: Findings
    imitated: Imitated
    keeps_long_prompts: bool = False  # keep prompts over the limit, since a benchmark's score must cover all its rows

    def apply(self, examples: list[Example], with_gold: bool, held_out: bool) -> list[Example]:
        """Tokenise the examples' prompts, and if `with_gold` their gold completions, and return the usable ones.

        A conversation that is learnt turn by turn may become several examples.
        """
        kept: list[Example] = []
        supervised = self.recipe.is_supervised
        gold = Demonstrations(self.recipe, self.reader, self.encoder, self.chat, self.findings, held_out, self.imitated)
        only_prompts = held_out and not supervised and not any(example.gold for example in examples)

        def learnable(example: Example, prompt: Text, start: str) -> None:
            prompt, start = self._fitted(example, prompt, start)
            if with_gold and not only_prompts:
                kept.extend(gold.rows(example, prompt, start))
            else:
                kept.append(self._as_its_own_gold(example) if with_gold else example)

        rendered: list[tuple[Example, Text, str]] = []
        for example in examples:
            if found := self._unless_dropped(self._render, example):
                rendered.append((example, *found))
        texts = [(start, isinstance(example.prompt, str)) for example, _, start in rendered]
        for (example, prompt, start), ids in zip(rendered, self.encoder.encode_all(texts), strict=True):
            example.prompt_ids = ids
            self._unless_dropped(learnable, example, prompt, start)
        return kept

    def _unless_dropped(self, work: Callable[..., T], example: Example, *arguments: Any) -> T | None:
        """Return `work(example, *arguments)`. If that raises `Unusable`, record the row as dropped and return None."""
        try:
            return work(example, *arguments)
        except Unusable as reason:
            self.findings.dropped[str(reason)].append(example.source)
            if isinstance(reason, TooLong):
                self.findings.too_long[reason.key].append(example.source)
            return None
        except Rejected as error:
            raise InputError(
                f"The chat template rejects {example.source} ({error}). For another, set model.chat_template."
            ) from error

    def _render(self, example: Example) -> tuple[Text, str]:
        """Render an example's prompt, update `example.prompt`, and return (the prompt, the text that the model reads).

        The prompt is a list of messages, or a string if it is used as it is.
        """
        if self.recipe.env:
            self._fit_to_the_environment(example)
        self._check_the_images(example)
        prompt = self._rendered_already(example) or with_instructions(
            _with_prefix(example.prompt, example.prefix), self.tools.instructions
        )
        if isinstance(prompt, str):
            start = prompt
            example.prompt = prompt if isinstance(example.prompt, str) else messages_of(prompt)
        elif self.chat.exists:
            example.prompt = prompt = self.chat.with_system_placed(prompt)
            start = self.chat.prompt(prompt, example.conversation)
        else:
            start = example.prompt = as_plain_text(prompt)
        return prompt, start

    def _check_the_images(self, example: Example) -> None:
        """Raise InputError if the example has an image that the model cannot see, or whose shape it does not take."""
        form = image_format_of(self.encoder.tokenizer)
        found = example.conversation
        for mark in marks_in_messages([*messages_of(example.prompt), *found.gold, *found.later]):
            if form is None:
                is_off = self.recipe.model.vision == "off"
                cause = "model.vision is off" if is_off else "the model has no image processor of a known family"
                raise InputError(
                    f"{example.source} has an image, and {cause}. Choose a model that sees (docs/images.md), such as "
                    "model=smolvlm256m. To train on the text alone, add +dataset.columns.image= or .images="
                )
            try:
                form.expansion(mark.width, mark.height)
            except BadImage as error:
                raise InputError(f"{example.source}: the image {error}") from None

    def _fit_to_the_environment(self, example: Example) -> None:
        """Make the example's prompt a list of messages, with the environment's tools and no template variables.

        A job renders the prompt again after a reset, from its messages and the environment's tools alone.
        """
        row = example.conversation
        if not self.recipe.env.is_agent and (row.template_kwargs or row.tools not in (None, self.tools.schemas)):
            self._flag(example, "in an environment, a row's own tools and chat_template_kwargs are not used")
        row.tools = self.tools.schemas
        row.template_kwargs = {}
        example.prompt = messages_of(example.prompt)

    def _fitted(self, example: Example, prompt: Text, start: str) -> tuple[Text, str]:
        """Shorten a tokenised prompt to dataset.max_prompt_length if its reader can, and return (prompt, its text).

        `start` is the rendered text before shortening. Raises `Unusable` if the prompt is empty, still too long, or
        rendered without the user's message.
        """
        limit = self.recipe.dataset.max_prompt_length
        while (excess := len(example.prompt_ids) - limit) > 0:
            if not self.reader.shorten(example, excess, self.encoder.tokenizer):
                if self.keeps_long_prompts:
                    break
                raise TooLong("the prompt", "dataset.max_prompt_length", limit)
            prompt, start = self._render(example)
            example.prompt_ids = self.encoder.encode(start, is_plain=isinstance(example.prompt, str))
        if not (example.prompt_ids or self.reader.needs_prompt):
            # A placeholder, until a reset writes the prompt.
            example.prompt_ids = [min(self.encoder.stop_ids, default=0)]
        if not example.prompt_ids:
            raise Unusable("the prompt is empty")
        last = messages_of(prompt)[-1]
        prefill = (last["content"] or "") if last["role"] == "assistant" else ""
        example.opening = opening_of(start, prefill)
        self._look_for_losses(example, prompt, start)
        return prompt, start

    def _rendered_already(self, example: Example) -> str | None:
        """The prompt's text if it is in the model's chat format already and must not be wrapped again, or else None."""
        if isinstance(example.prompt, str) or not self.chat.exists:
            return None
        own = example.conversation.prompt
        filled = example.prompt[-1]["content"] or ""
        text = own if isinstance(own, str) and own.startswith(("<", "[")) else filled
        if not self.chat.is_rendered(text):
            if _CHAT_MARKUP.match(text):
                self._flag(example, "the prompt has chat markup that is not this model's, and is wrapped as a message")
            return None
        if self.chat.is_answered(text):
            raise Unusable("the prompt is in the chat format already, and holds the answer too; give it as messages")
        if example.prefix or self.tools.instructions or self.recipe.env:
            raise InputError(
                f"The prompt of {example.source} is in the chat format already, so the instructions of the reward or "
                "of tools have no place in it. Give the prompt as messages, or as the user's text alone."
            )
        is_alone = text == filled and len(example.prompt) == 1
        without = "" if is_alone else ", without dataset.prompt_template or a system prompt"
        self._flag(example, f"the prompt is in the chat format already, so it is used as it is{without}")
        return self.chat.with_first_token(text)

    def _look_for_losses(self, example: Example, prompt: Text, start: str) -> None:
        """Flag the parts of a prompt that its rendered text `start` lacks or ignores.

        Raises `Unusable` if the user's question is missing from it.
        """
        conversation = example.conversation
        for part in dict.fromkeys(left_out_of_prompt(start, messages_of(prompt), conversation.tools)):
            if part == QUESTION:
                raise Unusable(self.chat.leaves_out(part))
            self._flag(example, self.chat.leaves_out(part))
        if any(turn["role"] not in KNOWN_ROLES for turn in messages_of(prompt)):
            self._flag(example, "a message has an unknown role, and counts as neither the user's nor the assistant's")
        if isinstance(conversation.prompt, list) and self.reader.config.prompt_template != PLAIN_TEMPLATE:
            self._flag(example, "the prompt is a conversation, to which dataset.prompt_template does not apply")

    def _as_its_own_gold(self, example: Example) -> Example:
        """Make an example's prompt its own gold completion, to measure perplexity on data that has no answers."""
        if has_images(example.prompt_ids):
            raise Unusable("perplexity needs a gold completion where the prompt has an image")
        if len(example.prompt_ids) < 2:
            raise Unusable("perplexity needs a gold completion, or a prompt of two tokens")
        self._flag(example, "without a gold completion, perplexity is that of the prompt")
        example.demonstration = [example.prompt_ids[:1], example.prompt_ids[1:]]
        return example

    def _flag(self, example: Example, reason: str) -> None:
        self.findings.flagged[reason].append(example.source)


def _with_prefix(prompt: Text, prefix: str) -> Text:
    """The prompt with `prefix` put before its text, or before the content of its first user message."""
    if isinstance(prompt, str):
        return prefix + prompt
    first = next((turn for turn in prompt if turn["role"] == "user"), prompt[-1])
    return [turn | {"content": f"{prefix}{turn['content']}"} if prefix and turn is first else turn for turn in prompt]
