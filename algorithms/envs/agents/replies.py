"""Turn the tokens of a model's turn into the chat message that an agent gets."""

from typing import Any, NamedTuple

from algorithms.data.messages import Message
from algorithms.data.tool_prompt import parameters_of
from algorithms.engines.engine import Generation
from algorithms.envs.agents.chat_api import ChatRequest
from algorithms.envs.tool_formats import ToolFormat
from algorithms.envs.tools.records import ToolCall
from algorithms.envs.turn_text import TurnText
from algorithms.images.tokens import without_images
from algorithms.model_input import ModelInput


class ReadTurn(NamedTuple):
    """A model's turn as a chat message, with the number of its tool calls and of the malformed ones among them."""

    message: Message
    tool_calls: int = 0
    tool_errors: int = 0


def reply_to(
    request: ChatRequest, form: ToolFormat, text: TurnText, model_input: ModelInput, generation: Generation
) -> ReadTurn:
    """Read the turn that answers `request`. If a tool call in it is malformed, the agent gets the turn as text."""
    written = _before_any(request.stop, text.of_turn(generation.tokens))
    as_text = {"role": "assistant", "content": written}
    if not (request.tools and request.may_call):
        return ReadTurn(as_text)
    action = form.read(written, list(generation.tokens), without_images(model_input.tokens), generation.is_finished)
    calls = [_with_named_arguments(call, request.tools) for call in action.calls]
    if errors := calls.count(None):
        return ReadTurn(as_text, len(calls), errors)
    message = {key: value for key, value in action.message.items() if key != "tool_calls"}
    message["content"] = _before_any(request.stop, message["content"])
    return ReadTurn(message | ({"tool_calls": calls} if calls else {}), len(calls))


def _before_any(strings: tuple[str, ...], text: str) -> str:
    for string in strings:
        text = text.partition(string)[0]
    return text


def _with_named_arguments(call: ToolCall, tools: list[dict[str, Any]]) -> dict[str, Any] | None:
    """A call as a message holds it, with positional arguments named by the tool's schema. None if it is malformed."""
    names = next((list(parameters_of(tool)) for tool in tools if tool["function"]["name"] == call.name), [])
    if call.problem or len(call.args) > len(names):
        return None
    arguments = dict(zip(names, call.args, strict=False)) | dict(call.kwargs)
    return {"type": "function", "function": {"name": call.name, "arguments": arguments}}
