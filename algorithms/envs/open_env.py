"""Play an OpenEnv server's environment, as a class with `reset`, `step` and `close` that speaks its WebSocket protocol.

The protocol is that of OpenEnv 0.10: JSON messages with a `type` and `data` at /ws, and the actions' schema at /schema.
"""

import contextlib
import functools
import json
import re
import time
import urllib.request
from typing import Any

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from algorithms.data.messages import Message, as_messages
from algorithms.images.store import with_data_urls
from rewards.disk_cache import digest

CONNECT_SECONDS = 30
FULL_SECONDS = 10  # that a reset waits for a full server, which frees a session only some time after it was closed
MOST_BYTES = 2**26  # of one message from the server


class ServerError(Exception):
    """An OpenEnv server has answered with an error, or cannot be reached."""


class ServerFull(ServerError):
    """An OpenEnv server has as many sessions as its owner allows."""


class InvalidAction(ServerError):
    """An OpenEnv server has refused an action that does not match its schema."""


class Connection:
    """One session on an OpenEnv server. It is opened by its first request."""

    def __init__(self, url: str) -> None:
        self.address = re.sub("^http", "ws", _root_of(url)) + "/ws"
        self._open = contextlib.ExitStack()
        self._socket: ClientConnection | None = None

    def request(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send a message of this type, and return the data of the server's answer."""
        try:
            if self._socket is None:
                # No pings: a server that computes a slow step in its event loop would not answer them.
                options: dict[str, Any] = {
                    "open_timeout": CONNECT_SECONDS,
                    "max_size": MOST_BYTES,
                    "ping_interval": None,
                }
                self._socket = self._open.enter_context(connect(self.address, proxy=None, **options))
            with contextlib.suppress(ConnectionClosed):  # a full server has left its reason to be read
                self._socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data}), default=str))
            answer = json.loads(self._socket.recv())
        except (OSError, WebSocketException, ValueError) as error:
            raise ServerError(f"no OpenEnv server answers at {self.address} ({error})") from error
        found: dict[str, Any] = answer.get("data") or {}
        if answer.get("type") != "error":
            return found
        kinds = {"CAPACITY_REACHED": ServerFull, "VALIDATION_ERROR": InvalidAction}
        raise kinds.get(found.get("code", ""), ServerError)(found.get("message"))

    def close(self) -> None:
        """End the session, if it is open."""
        with self._open, contextlib.suppress(OSError, WebSocketException):
            if self._socket:
                self._socket.send('{"type": "close"}')
        self._socket = None


class OpenEnvSession:
    """One episode on an OpenEnv server. The model's turn is the action's text, or else the whole action as JSON."""

    def __init__(self, url: str, args: dict[str, Any]) -> None:
        self._url = url
        self._args = args
        self._connection = Connection(url)

    def reset(self, **row: Any) -> str | list[Message]:
        """Start an episode with the row's columns and a seed, which is the same for a row's whole group."""
        row = {name: with_data_urls(value) for name, value in row.items()}
        columns = {name: value for name, value in row.items() if name != "prompt"}
        seed = columns.get("seed", int(digest(row)[:7], 16))
        data = self._args | columns | {"seed": int(seed)}
        deadline = time.monotonic() + FULL_SECONDS
        while True:
            try:
                opening = _observation_in(self._connection.request("reset", data))
                break
            except ServerFull:
                self._connection.close()
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        schema = _action_schema(self._url)
        if _text_field(schema):
            return opening
        if isinstance(opening, str):
            return f"{opening}\n\n{_asking_for(schema)}"
        return [*opening[:-1], opening[-1] | {"content": f"{opening[-1]['content']}\n\n{_asking_for(schema)}"}]

    def step(self, message: str) -> tuple[str | list[Message], float | None, bool]:
        """Send the model's turn as an action. One that is not valid gets no reward, and the model is told so."""
        schema = _action_schema(self._url)
        name = _text_field(schema)
        try:
            answer = self._connection.request("step", {name: message} if name else _object_in(message))
        except InvalidAction:
            return f"That is no valid action. {'' if name else _asking_for(schema)}".strip(), 0.0, False
        return _observation_in(answer), answer.get("reward"), bool(answer.get("done"))

    def close(self) -> None:
        self._connection.close()


def count_sessions(url: str, wanted: int) -> int:
    """How many sessions, up to `wanted`, the server lets be open at once. This opens them, and closes them again."""
    deadline = time.monotonic() + 1  # for sessions that were closed just now
    opened = 0
    with contextlib.ExitStack() as stack:
        while opened < wanted:
            connection = stack.enter_context(contextlib.closing(Connection(url)))
            try:
                connection.request("a question that only an open session refuses as unknown")
            except ServerFull:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
                continue
            except ServerError as error:
                if error.__cause__:
                    raise
            opened += 1
    return opened


def _root_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/ws")


@functools.cache
def _action_schema(url: str) -> dict[str, Any]:
    """The JSON schema of the server's actions, without the `metadata` that every action may have."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(re.sub("^ws", "http", _root_of(url)) + "/schema", timeout=CONNECT_SECONDS) as response:
        schema: dict[str, Any] = json.load(response)["action"]
    schema.get("properties", {}).pop("metadata", None)
    return schema


def _text_field(schema: dict[str, Any]) -> str | None:
    """The name of the action's one field that must be given, if that is free text."""
    fields = schema.get("properties", {})
    needed = schema.get("required") or list(fields)
    is_text = len(needed) == 1 and fields[needed[0]].get("type") == "string" and "enum" not in fields[needed[0]]
    return str(needed[0]) if is_text else None


def _asking_for(schema: dict[str, Any]) -> str:
    return f"Answer with one JSON object that matches this schema: {json.dumps(schema, ensure_ascii=False)}"


def _object_in(message: str) -> dict[str, Any]:
    """The JSON object that a turn holds after any reasoning. Raises InvalidAction if there is none."""
    answer = message.rpartition("</think>")[2]
    try:
        return dict(json.JSONDecoder().raw_decode(answer, answer.index("{"))[0])
    except (ValueError, RecursionError) as error:
        raise InvalidAction from error


def _observation_in(answer: dict[str, Any]) -> str | list[Message]:
    """What the model reads of an observation: its only field if that is text or messages, and else all as JSON."""
    fields = {name: value for name, value in (answer.get("observation") or {}).items() if name != "metadata"}
    if len(fields) == 1:
        [only] = fields.values()
        if isinstance(only, str):
            return only
        if messages := as_messages(only):
            return messages
    return json.dumps(fields, ensure_ascii=False)
