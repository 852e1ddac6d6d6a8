"""Call the methods and tools of a user's environment for one episode, and check what they return."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from PIL import Image

from algorithms.data.messages import Message, NotText, as_messages
from algorithms.envs.env_spec import EnvSpec
from algorithms.envs.threads import CallThread
from algorithms.envs.tools.records import Action, Response, ToolCall, ToolResult
from algorithms.images.content import with_images_marked
from algorithms.images.marks import Mark
from algorithms.images.prompt_format import ImageFormat
from algorithms.images.store import BadImage
from rewards.calling import TookTooLong
from rewards.columns import Columns
from rewards.errors import describe
from rewards.user_code import place_of


class BrokenProtocol(Exception):
    """An environment returned something that it may not. The message completes "the environment ..."."""


class EnvInstance:
    """One episode's instance of the user's class. The methods that call it are to run on its `thread`."""

    def __init__(self, spec: EnvSpec, timeout_seconds: float, image_format: ImageFormat | None = None) -> None:
        """`image_format` stores the images that the user's code returns. It is None if the model cannot see."""
        self.spec = spec
        self.image_format = image_format
        self.thread = CallThread(timeout_seconds)
        self.user_object: Any = None  # None before the reset, and if there are only plain functions as tools
        self.tool_failure: Exception | None = None  # the latest error of a tool, which only the model was told of

    def reset(self, row: dict[str, Any]) -> str | list[Message]:
        """Build the user's object and start it on this row. Returns the text or messages that it adds to the prompt."""
        self.user_object = self.spec.create()
        if not hasattr(self.user_object, "reset"):
            return ""
        opening = self._call(self.user_object.reset, **_arguments_for(self.user_object.reset, copy.deepcopy(row)))
        opening = self._with_marks(opening)
        if messages := _messages_in(opening, "reset"):
            return messages
        if not isinstance(opening, str | None):
            raise BrokenProtocol(f"must return None, text, images or messages from reset, and returned {opening!r:.80}")
        return opening or ""

    def respond(self, action: Action) -> Response:
        """Make the tool calls of the model's turn in their order. If it has none, hand it to the user's `step`."""
        if not action.calls:
            return self._step(action.message["content"])
        response = Response.of_tools(action.calls, [self._call_tool(call) for call in action.calls])
        # An episode that never reaches `step` has earned 0. Without a reward it would not be learnt from.
        return response._replace(reward=0.0) if self.spec.is_stepped else response

    def context(self, history: list[Message]) -> list[Message]:
        """The messages that the user's `context` wants the model to read next, given all so far."""
        chosen = self._with_marks(self._call(self.user_object.context, copy.deepcopy(history)))
        if not (messages := _messages_in(chosen, "context")):
            raise BrokenProtocol(f"must return a list of messages from context, and returned {chosen!r:.80}")
        return messages

    def final_reward(self) -> float | None:
        """What the user's `get_reward` returns, or None if there is no such method."""
        if not hasattr(self.user_object, "get_reward"):
            return None
        reward = self._call(self.user_object.get_reward)
        return None if reward is None else _number(reward, "get_reward")

    def start_closing(self) -> Future[None]:
        """Start the user's `close`, on a new thread if the episode's own is still busy, and let that thread end."""
        if not self.thread.is_free:
            self.thread.abandon()
            self.thread = CallThread(self.thread.timeout_seconds)
        closing = self.thread.submit(self._close)
        self.thread.end()
        return closing

    def describe_failure(self, error: BaseException) -> str:
        """What went wrong in a call of the user's code, in words that follow "the environment"."""
        if isinstance(error, TookTooLong):
            return f"took over env.timeout_seconds={self.thread.timeout_seconds:g}{error}"
        return str(error) if isinstance(error, BrokenProtocol) else f"raised {describe(error)}{place_of(error)}"

    def _close(self) -> None:
        if self.user_object is not None and self.spec.has_close:
            self._call(self.user_object.close)

    def _step(self, text: str) -> Response:
        result = self._call(self.user_object.step, text)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise BrokenProtocol(f"must return (observation, reward, done) from step, and returned {result!r:.80}")
        observation, reward, done = result
        reward = 0.0 if reward is None else _number(reward, "step")
        if done:
            return Response(done=True, reward=reward)
        observation = self._with_marks(observation)
        text = "" if observation is None else str(observation)
        return Response(_messages_in(observation, "step") or [{"role": "user", "content": text}], reward=reward)

    def _call_tool(self, call: ToolCall) -> ToolResult:
        """Make one tool call. An error becomes the result that the model reads, in TRL's words."""
        spec = self.spec
        try:
            if call.problem or call.name not in spec.functions | spec.methods:
                raise ValueError(call.problem or f"Tool {call.name} not found.")
            tool = spec.functions.get(call.name) or getattr(self.user_object, call.name)
            result = self._call(tool, *copy.deepcopy(call.args), **copy.deepcopy(call.kwargs))
            return ToolResult(_content(self._with_marks(result)))
        except BrokenProtocol:
            raise
        except Exception as error:
            self.tool_failure = error
            return ToolResult(str({"error": str(error)}), failed=True)

    def _with_marks(self, value: Any) -> Any:
        """What the user's code has returned, with each image stored and replaced by its mark."""

        def add(image: Image.Image) -> Mark:
            if self.image_format is None:
                raise BrokenProtocol("returned an image, which this model cannot see (see docs/images.md)")
            try:
                return self.image_format.add(image)
            except BadImage as error:
                raise BrokenProtocol(f"returned an image that {str(error).rstrip('.')}") from None

        return with_images_marked(value, add)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's function, which may be async, and return its result."""
        result = function(*args, **kwargs)
        return self.thread.awaited(result) if inspect.isawaitable(result) else result


def _messages_in(value: Any, method: str) -> list[Message] | None:
    """A copy of what the user's `method` returned, if that is one chat message or several. None if it is other data."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not any(isinstance(item, dict) and item.keys() >= {"role", "content"} for item in items):
        return None
    try:
        messages = as_messages(copy.deepcopy(items))
    except NotText as error:
        raise BrokenProtocol(f"returned from {method} a part that is neither text nor a PIL image") from error
    if not messages:
        raise BrokenProtocol(f"must give each message a known role and text, and its {method} returned {value!r:.80}")
    return [message | {"content": message["content"] or ""} for message in messages]


def _content(result: Any) -> str | list[Any]:
    """A tool's result as a message's content. As in TRL a list stays one, and anything else becomes text."""
    if isinstance(result, list):
        with contextlib.suppress(TypeError):  # it holds what cannot be copied, such as a sqlite3.Row
            return copy.deepcopy(result)  # the tool may change its list later
    return str(result)


def _arguments_for(reset: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    """The keywords for a user's `reset`: the columns that it names, in any case, and all if it takes **kwargs."""
    parameters = inspect.signature(reset).parameters
    columns = Columns(row)
    arguments = dict(row) if any(one.kind is one.VAR_KEYWORD for one in parameters.values()) else {}
    for name, parameter in parameters.items():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            with contextlib.suppress(KeyError):
                arguments[name] = columns[name]
            if name not in arguments and parameter.default is parameter.empty:
                raise BrokenProtocol(f"needs a column {name} for its reset, and the row has {', '.join(row)}")
    return arguments


def _number(value: Any, method: str) -> float:
    if not hasattr(value, "__float__"):
        raise BrokenProtocol(f"must return a number as the reward from {method}, and returned {value!r:.80}")
    return float(value)
