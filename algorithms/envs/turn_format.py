"""How turns look in token ids: reading what the model wrote, and writing what it is to see next.

An observation's ids come from a made-up conversation that is rendered with it, so the model's own ids stay as they
were sampled. The real conversation is rendered again only if the template or the environment rewrites it.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from trl import chat_template_utils

from algorithms.data.chat_format import ChatFormat, Rejected, opening_of
from algorithms.data.conversation import Conversation
from algorithms.data.encoding import Encoder
from algorithms.data.examples import as_plain_text
from algorithms.data.messages import Message
from algorithms.data.tool_prompt import ToolPrompt
from algorithms.envs.room import MOST_CHARACTERS_A_TOKEN
from algorithms.envs.tools.records import Action
from algorithms.images.marks import without_marks
from algorithms.model_input import ModelInput
from rewards.errors import InputError
from rewards.rubric import Text

T = TypeVar("T")

# Markers that no real text holds, by which the parts of a made-up conversation are found in its rendering.
ANSWER = "ANSWER7c1e9b"
REASONING = "REASONING7c1e9b"
_FOLLOWER = "FOLLOWER7c1e9b"
_SPLIT = "SPLIT7c1e9b"
QUESTION: Message = {"role": "user", "content": "?"}


class TurnFormat:
    """Converts between messages and token ids where observations are user messages. Subclasses add tool calls."""

    call_endings: frozenset[str] = frozenset()  # the characters at which `ends_with_a_call` may turn true
    call_hints: tuple[str, ...] = ()  # those of them at which vLLM should stop
    tool_prompt = ToolPrompt()

    def __init__(self, tokenizer: Any, options: dict[str, Any], stop_ids: frozenset[int]) -> None:
        """Copy the tokenizer, since it may get a parser and a template that the saved model must not have."""
        self.tokenizer = copy.copy(tokenizer)
        self.stop_ids = stop_ids
        self.chat = ChatFormat(self.tokenizer, options)
        self.encoder = Encoder(self.tokenizer, stop_ids)
        self.uses_training_template = False
        self._only_appends = False
        self._keeps_turns_before: dict[tuple[str, ...], bool] = {}  # by the roles of the messages that follow

    def ends_with_a_call(self, text: str) -> bool:
        """Whether a turn's text so far holds a whole tool call, which ends the turn without a stop token."""
        return False

    def read(self, text: str, ids: list[int], before: list[int], is_whole: bool) -> Action:
        """Parse one turn of the model, given as text and token ids, into a chat message and its tool calls.

        `before` has the token ids that the model read first. `is_whole` is False if the turn was cut off.
        """
        return Action({"role": "assistant", "content": text})

    def prompt_ids(self, prompt: Text) -> list[int]:
        """Render and encode a prompt. Any text from an environment in it must have been through `as_text`."""
        if isinstance(prompt, str) or not self.chat.exists:
            return self._encode(as_plain_text(prompt), is_plain=True)
        return self._encode(self.chat.prompt(prompt, Conversation(tools=self.tool_prompt.schemas)))

    def conversation_ids(self, messages: list[Message]) -> list[int]:
        """Render and encode a whole conversation, in which no message can forge the template's markup.

        The prompt and the model's own turns may hold tags such as <think>, as long as those are no special tokens.
        """
        first_turn = next((at for at, one in enumerate(messages) if one["role"] == "assistant"), len(messages))
        escaped = [
            self._as_text_in(one, self._markup if at > first_turn and one["role"] != "assistant" else self._special)
            for at, one in enumerate(messages)
        ]
        return self.prompt_ids(escaped)

    def input_for(
        self, messages: list[Message], news: list[Message], context: ModelInput, longest: int
    ) -> ModelInput | None:
        """The model's next input, a conversation of `messages`. None if its text is far too long for `longest` tokens.

        If the conversation goes on from an earlier turn, `context` has the ids up to the end of that turn, and `news`
        are the messages after it. The sampled ids are then kept, unless the template would rewrite them.
        """
        if sum(len(message["content"] or "") for message in messages) > MOST_CHARACTERS_A_TOKEN * longest:
            return None
        if not (news and self.keeps_turns_before(tuple(message["role"] for message in news))):
            return ModelInput.of(self.conversation_ids(messages))
        return context.followed_by(self.observation_ids(news, is_closed=context.chunks[-1][-1] in self.stop_ids))

    def observation_ids(self, messages: list[Message], is_closed: bool) -> list[int]:
        """The token ids between the model's turn and its next: these messages, and the template's markup around them.

        `is_closed` says that the turn ended with a stop token, which is then not repeated.
        """
        ids = self._continuation(self._after_a_turn(list(map(self.as_text_message, messages))))
        stop = next((at for at, id in enumerate(ids[:2]) if id in self.stop_ids), None)
        is_repeated = is_closed and stop is not None and not self.tokenizer.decode(ids[:stop]).strip()
        return ids[(stop or 0) + 1 :] if is_repeated else ids

    def shortened(self, text: str, most_tokens: int) -> str:
        """A tool's result, cut to so many tokens and marked with an ellipsis if it had more."""
        text = without_marks(text[: 32 * most_tokens].encode(errors="replace").decode())
        ids = self._continuation(self.as_text(text))
        return f"{self.tokenizer.decode(ids[:most_tokens])} ..." if len(ids) > most_tokens else text

    def as_text(self, text: str) -> str:
        """Mark a split inside whatever looks like a special token, so that it is encoded as ordinary text."""
        return _split_at(self._markup, text)

    def as_text_message(self, message: Message) -> Message:
        """The message with `as_text` applied to all of its texts."""
        return self._as_text_in(message, self._markup)

    def keeps_turns_before(self, roles: tuple[str, ...]) -> bool:
        """Whether the chat template leaves a turn and all before it as they were, once messages of `roles` follow."""
        if not self.chat.exists or (self._only_appends and {"user", "tool"}.issuperset(roles)):
            return True
        if roles not in self._keeps_turns_before:
            try:
                self._keeps_turns_before[roles] = self._try_following_a_turn_with(roles)
            except Rejected:
                self._keeps_turns_before[roles] = False
        return self._keeps_turns_before[roles]

    def only_append(self, *, needs_another_template: bool) -> None:
        """Never render a conversation again for the template's sake. If need be, switch to TRL's variant of it."""
        self._only_appends = True
        if not needs_another_template:
            return
        with contextlib.suppress(ValueError):
            if variant := chat_template_utils.get_training_chat_template(self.tokenizer):
                self.tokenizer.chat_template = variant
                self.uses_training_template = True
                return
        raise InputError(
            "The chat template rewrites earlier turns once another follows, and has no variant that only appends. "
            "Set env.history=template, or model.chat_template."
        )

    def _try_following_a_turn_with(self, roles: tuple[str, ...]) -> bool:
        first = self.chat.prompt([QUESTION], Conversation())
        may_think = "think>" in str(self.tokenizer.chat_template) and "</think>" not in opening_of(first)
        reasoning = f"<think>\n{REASONING}\n</think>\n\n" if may_think else ""
        followers = [{"role": role, "content": f"{_FOLLOWER}{at}."} for at, role in enumerate(roles)]
        later = self.chat.prompt([QUESTION, self._made_up_turn(reasoning, roles[0]), *followers], Conversation())
        turn, _, rest = later.partition(ANSWER)
        has_the_reasoning = REASONING in turn or not may_think
        return turn.startswith(first) and has_the_reasoning and all(one["content"] in rest for one in followers)

    def _made_up_turn(self, reasoning: str, next_role: str) -> Message:
        """An assistant's message with this reasoning and then `ANSWER`, which a message of `next_role` may follow."""
        return {"role": "assistant", "content": reasoning + ANSWER}

    def _after_a_turn(self, messages: list[Message]) -> str:
        """The rendered text that follows an assistant's content if these messages answer it, up to its next turn."""
        if not self.chat.exists:
            return f"\n\n{as_plain_text(messages)}\n\n"
        turns = [QUESTION, {"role": "assistant", "content": ANSWER}, *messages]
        return self.chat.prompt(turns, Conversation()).partition(ANSWER)[2]

    def _as_text_in(self, message: Message, tokens: re.Pattern[str]) -> Message:
        """The message with a split marked inside whatever looks like one of these tokens, in all of its texts."""
        return {key: value if key == "role" else _split_at(tokens, value) for key, value in message.items()}

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        """A pattern for the first character of a special token."""
        return _start_of(one.content for one in self.tokenizer.added_tokens_decoder.values() if one.special)

    @functools.cached_property
    def _markup(self) -> re.Pattern[str]:
        """A pattern for the first character of a special token, or of any added token that the template writes."""
        template = str(self.tokenizer.chat_template or "")
        added = self.tokenizer.added_tokens_decoder.values()
        return _start_of(
            one.content for one in added if one.special or (one.content.strip() and one.content in template)
        )

    def _encode(self, text: str, *, is_plain: bool = False) -> list[int]:
        first, _, rest = text.partition(_SPLIT)
        return self.encoder.encode(first, is_plain=is_plain) + (self._continuation(rest) if rest else [])

    def _continuation(self, text: str) -> list[int]:
        """Return the token ids of text that continues a sequence, split where `as_text` broke up special tokens.

        Each piece is encoded after a special token, where SentencePiece puts no space in front of it.
        """
        anchor = self.tokenizer.eos_token or ""
        pieces = self.encoder.encode_all([(anchor + piece, False) for piece in text.split(_SPLIT)])
        return [id for piece in pieces for id in piece[bool(anchor) :]]


def _start_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"(?={'|'.join(map(re.escape, tokens)) or '(?!)'}).", re.DOTALL)


def _split_at(tokens: re.Pattern[str], value: T) -> T:
    """Mark a split after each match of `tokens` in a text, or in the texts within lists and dictionaries."""
    found: Any = value
    if isinstance(value, str):
        found = tokens.sub(lambda match: match[0] + _SPLIT, value)
    elif isinstance(value, list):
        found = [_split_at(tokens, item) for item in value]
    elif isinstance(value, dict):
        found = {_split_at(tokens, key): _split_at(tokens, item) for key, item in value.items()}
    return cast(T, found)
