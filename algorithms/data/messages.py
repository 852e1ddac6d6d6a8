"""Convert chat messages and tool schemas from the layouts that datasets publish to the format of transformers."""

import ast
import contextlib
import json
from typing import Any

from rewards.errors import InputError

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "function"}
_SAYINGS = {"content", "tool_calls", "function_call"}
ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


class NotText(InputError):
    """Raised when a message holds something other than text, such as audio, or an image that has no mark."""


def decoded(value: Any) -> Any:
    """Parse a table cell that holds a list or an object as JSON text. Any other value is returned as it is."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        if value.startswith(("[{'role'", "[{'content'", "[{'from'")):  # pandas writes a list of messages as Python
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return ast.literal_eval(value.replace("}\n {", "}, {"))
    return value


def as_messages(value: Any) -> list[Message] | None:
    """Parse a cell as chat messages, each with a role and with text or None as content. None if it is no such cell."""
    turns = [value] if isinstance(value, dict) else decoded(value)
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        return None
    if all("from" in turn and "value" in turn for turn in turns):  # ShareGPT
        from trl.data_utils import maybe_convert_to_chatml  # it imports torch, which `launch score` can do without

        turns = maybe_convert_to_chatml({"messages": [dict(turn) for turn in turns]})["messages"]
    if not all(isinstance(turn.get("role"), str) and turn.keys() & _SAYINGS for turn in turns):
        return None
    messages = list(map(_message, turns))
    if not any(turn["role"] in KNOWN_ROLES for turn in messages):
        return None
    return messages if all(isinstance(turn["content"], str | None) for turn in messages) else None


def _message(turn: Message) -> Message:
    """Normalise one message: a standard role, content parts joined into text, and a function call as `tool_calls`."""
    role = turn["role"].strip().lower()
    content = turn.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if kinds := {str(part["type"]) for part in content if not isinstance(part.get("text"), str)}:
            raise NotText(
                f"A message has a part of type {min(kinds):.30}, and only text and images can be trained on. "
                "Remove such rows, or keep only their text."
            )
        content = "".join(part["text"] for part in content)
    if role == "function_call" and isinstance(calls := decoded(content), dict | list):  # as LLaMA-Factory writes one
        return turn | {"role": "assistant", "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if ROLES.get(role, role) == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return turn | {"role": ROLES.get(role, role), "content": content}


def as_tools(value: Any, *, padded: bool) -> list[dict[str, Any]] | None:
    """Parse a cell as a list of tools' JSON schemas. None if it holds no tools.

    `padded` says that the source, an Arrow table, gave each object the keys of all others as nulls, which are removed.
    """
    tools = decoded(_without_nulls(value) if padded else value)
    tools = list(map(decoded, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "name"} for tool in tools):
        return None
    return list(map(_as_function, tools)) or None


def for_template(turn: Message, *, padded: bool) -> Message:
    """Convert a message to what chat templates expect: text as content, and each tool call's arguments as an object."""
    if turn["role"] == "function":  # this role and `function_call` are OpenAI's older names
        turn = turn | {"role": "tool"}
    if turn.get("function_call") and not turn.get("tool_calls"):
        turn = turn | {"tool_calls": [decoded(turn["function_call"])], "function_call": None}
    if turn["content"] is not None and "tool_calls" not in turn:
        return turn
    calls = decoded(_without_nulls(turn.get("tool_calls")) if padded else turn.get("tool_calls"))
    calls = [_as_function(call) for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    calls = [with_arguments(call, decoded(call["function"].get("arguments", {}))) for call in calls]
    return turn | {"content": turn["content"] or "", "tool_calls": calls or None}  # transformers leaves nulls out


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    """A copy of a tool call with its arguments replaced."""
    return call | {"function": call["function"] | {"arguments": arguments}}


def reasoning_of(turn: Message) -> tuple[str, str]:
    """Split an assistant's message into (reasoning, remaining content). The reasoning is "" if there is none.

    The reasoning comes from a field of its own, or else from a think block in the content.
    """
    content = turn["content"] or ""
    for name in REASONING_FIELDS:
        if isinstance(turn.get(name), str) and turn[name]:
            return turn[name], content
    thought, closed, rest = content.partition("</think>")
    if not closed:
        return "", content
    return thought.strip().removeprefix("<think>").strip(), rest.lstrip("\n")


def _as_function(entry: dict[str, Any]) -> dict[str, Any]:
    """Wrap a tool's schema or a tool call as `{"type": "function", "function": ...}`, unless it is so already."""
    if isinstance(entry.get("function"), dict):
        return entry if "type" in entry else {"type": "function"} | entry
    return {"type": "function", "function": entry} | ({"id": entry["id"]} if "id" in entry else {})


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def has_calls(turn: Message) -> bool:
    """Whether a message calls a tool, in `tool_calls` or in OpenAI's older `function_call`."""
    return bool(turn.get("tool_calls") or turn.get("function_call"))
