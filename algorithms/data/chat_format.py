"""Render conversations as text, with a tokenizer's chat template."""

import functools
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from algorithms.data.conversation import Conversation
from algorithms.data.messages import REASONING_FIELDS, Message, for_template, reasoning_of, with_arguments
from algorithms.images.marks import as_blocks, marks_in_messages
from algorithms.images.prompt_format import image_format_of
from rewards.errors import describe

_MARK = "PLACEHOLDER4CONTENT"
_QUESTION: list[Message] = [{"role": "user", "content": _MARK}]
_THINK_TAIL = re.compile(r"<think>\s*(?:</think>\s*)?\Z")


class Rejected(Exception):
    """Raised when the chat template fails on a conversation. The message is the template's own error."""


@dataclass
class ChatFormat:
    """Renders prompts and answers with a tokenizer's chat template, and works around the quirks of templates."""

    tokenizer: Any
    options: dict[str, Any]  # model.chat_template_kwargs

    @functools.cached_property
    def exists(self) -> bool:
        """Whether the tokenizer has a chat template."""
        return bool(self.tokenizer.chat_template)

    def leaves_out(self, part: str) -> str:
        """The plan's message which says that the model will not be shown this part of a conversation, and why."""
        cause = "the chat template leaves out" if self.exists else "a model without a chat template is not shown"
        return f"{cause} {part} (see model.chat_template)"

    def prompt(self, history: list[Message], row: Conversation) -> str:
        """Render messages as the text that the model generates from. A last assistant turn stays open (a prefill)."""
        if history[-1]["role"] == "assistant":
            if history[-1]["content"]:
                return self.render(history, row, continue_final_message=True)
            history = history[:-1]
        return self.render(history, row, add_generation_prompt=True)

    def answered(self, history: list[Message], start: str, turns: list[Message], row: Conversation) -> tuple[str, str]:
        """Render the messages `history` and the answer `turns`, and return (the text before the answer, the whole).

        `start` is the history rendered as a generation prompt. `row` supplies the tools and template variables.
        """
        if history[-1]["role"] == "assistant" and history[-1]["content"]:
            return start, self.continued(start, turns, row)
        history = history[:-1] if history[-1]["role"] == "assistant" else history
        whole = self.render([*history, *turns], row)
        reasoning, content = reasoning_of(turns[0])
        if not reasoning and whole.startswith(start):
            return start, whole
        head = self._history_length(history, start, row)
        if reasoning and whole[head:].count("<think>") > _think_blocks(turns):
            # The template writes a think block of its own, and does not look for one in the content.
            apart = turns[0] | {"content": content, "reasoning_content": reasoning}
            whole = self.render([*history, apart, *turns[1:]], row)
        if reasoning and not _has_thought(start) and reasoning.strip() not in whole[head:]:
            return start, self.continued(start, turns, row)  # the template strips the reasoning from finished turns
        if whole.startswith(start[:head]):
            return start, whole
        # Once there is an answer, the template writes the earlier turns differently.
        if len(turns) == 1 and self._header and self._header in whole:
            return "".join(whole.rpartition(self._header)[:2]), whole
        return start, self.continued(start, turns, row)

    def continued(self, start: str, turns: list[Message], row: Conversation) -> str:
        """Append the answer `turns`, rendered without an assistant header, to the rendered prompt `start`.

        `start` ends inside the assistant's turn. `row` supplies the tools and template variables.
        """
        first = turns[0] if _has_thought(start) else with_reasoning_written(turns[0])
        text = without_opening(first["content"] or "", start)
        marked = first | {"content": _MARK} | dict.fromkeys(REASONING_FIELDS)
        return start + text + self.render([*_QUESTION, marked, *turns[1:]], row).rpartition(_MARK)[2]

    def _history_length(self, history: list[Message], start: str, row: Conversation) -> int:
        """How many characters of `start`, the rendered prompt of `history`, precede the last assistant header."""
        header = self._header
        if header and (at := start.rfind(header)) >= 0:
            return at
        return len(os.path.commonprefix([start, self.render(history, row)]))  # noqa: RUF071 (texts, not paths)

    @functools.cached_property
    def closes_the_think_block(self) -> bool:
        """Whether the template ends a prompt with an empty think block, so that the model answers at once."""
        return _has_thought(self._empty_prompt)

    def with_system_placed(self, turns: list[Message]) -> list[Message]:
        """The turns, with a system message folded into the user's first if the template has no place for one."""
        if turns[0]["role"] != "system" or self._has_system_role:
            return turns
        system, *rest = turns
        if not rest or rest[0]["role"] != "user":
            return [system | {"role": "user"}, *rest]
        content = "\n\n".join(filter(None, [system["content"], rest[0]["content"]]))
        return [rest[0] | {"content": content}, *rest[1:]]

    @functools.cached_property
    def _has_system_role(self) -> bool:
        turns: list[Message] = [{"role": "system", "content": _MARK}, {"role": "user", "content": "?"}]
        try:
            return _MARK in self._apply(turns, Conversation(), {"add_generation_prompt": True})
        except Rejected:
            return False

    def is_rendered(self, text: str) -> bool:
        """Whether a prompt's text has been rendered with this chat template already."""
        return text.startswith(("<", "[")) and bool(self._header) and self._header in text

    def is_answered(self, rendered: str) -> bool:
        """Whether the last turn of a rendered prompt is over, so that the model would have nothing to write."""
        end_of_turn = re.match(r"<[^<>]+>", self._header)
        ends = filter(None, [self.tokenizer.eos_token, end_of_turn and end_of_turn[0]])
        return any(end in rendered.rpartition(self._header)[2] for end in ends)

    def with_first_token(self, text: str) -> str:
        """A rendered prompt, with the BOS token that the template would have begun it with."""
        bos = self.tokenizer.bos_token or ""
        return bos + text.removeprefix(bos) if self._empty_prompt.startswith(bos) else text

    @functools.cached_property
    def _empty_prompt(self) -> str:
        try:
            return self.prompt(_QUESTION, Conversation())
        except Rejected:
            return ""

    @functools.cached_property
    def _header(self) -> str:
        """The markup between a user's text and the answer. Empty if the template has none."""
        between = _THINK_TAIL.sub("", self._empty_prompt.rpartition(_MARK)[2]).strip()
        return between if _MARK in self._empty_prompt and re.search(r"<.+>|\[.+\]", between) else ""

    def render(self, turns: list[Message], row: Conversation, **how: bool) -> str:
        """Render messages with the chat template, using the tools and template variables of the dataset row `row`.

        `how` holds further keyword arguments for `apply_chat_template`.
        """
        return self._apply(self.with_system_placed(turns), row, how)

    def _apply(self, turns: list[Message], row: Conversation, how: dict[str, bool]) -> str:
        messages = [for_template(turn, padded=row.padded) for turn in turns]
        options = row.template_kwargs | self.options | how | {"tools": row.tools, "tokenize": False}
        try:
            if not (image_format := image_format_of(self.tokenizer)):
                return self._templated(messages, options)
            rendered = self._templated([turn | {"content": as_blocks(turn["content"])} for turn in messages], options)
            return image_format.with_marks(rendered, marks_in_messages(messages))
        except Exception as error:
            raise Rejected(describe(error)) from error

    def _templated(self, messages: list[Message], options: dict[str, Any]) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except TypeError:  # DeepSeek's templates join a call's arguments to a string
            return str(self.tokenizer.apply_chat_template(list(map(_with_text_arguments, messages)), **options))


def opening_of(prompt: str, prefill: str = "") -> str:
    """The start of the model's think block, if the rendered prompt already holds it, or else ""."""
    if "<think>" in prefill:
        return prompt[prompt.rfind("<think>") :]
    found = _THINK_TAIL.search(prompt[-40:]) if "<think>" in prompt[-40:] else None
    return found[0] if found else ""


def without_opening(answer: str, prompt: str) -> str:
    """The answer without its leading <think>, if the prompt already ends with one."""
    if not _is_thinking(prompt) or not answer.lstrip().startswith("<think>"):
        return answer
    rest = answer.lstrip().removeprefix("<think>")
    return rest.removeprefix("\n") if prompt.endswith("\n") else rest


def with_reasoning_written(turn: Message) -> Message:
    """An assistant's turn, with the reasoning from a separate field written into its content as a think block."""
    reasoning, content = reasoning_of(turn)
    if not reasoning or content != (turn["content"] or ""):
        return turn
    return turn | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"}


def _has_thought(prompt: str) -> bool:
    """Whether a rendered prompt ends with a closed think block."""
    return prompt[-40:].rstrip().endswith("</think>")


def _is_thinking(prompt: str) -> bool:
    """Whether a rendered prompt ends with an opening <think>."""
    return prompt[-40:].rstrip().endswith("<think>")


def _think_blocks(turns: list[Message]) -> int:
    """How many think blocks these turns account for: those in their content, and at least one per assistant turn."""
    return sum(max((turn["content"] or "").count("<think>"), turn["role"] == "assistant") for turn in turns)


def _with_text_arguments(turn: Message) -> Message:
    """The message with each tool call's arguments as a JSON string."""
    calls = turn.get("tool_calls") or []
    as_text = [with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False)) for call in calls]
    return turn | {"tool_calls": as_text or None}
