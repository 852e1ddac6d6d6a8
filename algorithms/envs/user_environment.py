"""The environment of the `env` settings, in which each episode has an instance of the user's class and a thread."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from algorithms.config.env import EnvConfig
from algorithms.data.chat_format import Rejected
from algorithms.data.examples import Example
from algorithms.data.messages import Message
from algorithms.engines.engine import HEARTBEAT_SECONDS
from algorithms.envs.env_spec import EnvSpec
from algorithms.envs.environment import EnvSession, Start
from algorithms.envs.instance import EnvInstance
from algorithms.envs.multi_turn import Dialogue, MultiTurn
from algorithms.envs.reset_prompt import after_the_reset, prompt_problem
from algorithms.envs.seeding import reset_all
from algorithms.envs.tools.records import Action, Response
from algorithms.envs.turn_format import TurnFormat
from algorithms.envs.turn_text import TurnText
from algorithms.episode import Turn
from algorithms.images.prompt_format import image_format_of
from algorithms.system.awaiting import when_done
from algorithms.system.control import Stopped

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSING_SECONDS = 5.0  # that a run which is stopping still waits for close()


class UserEnvironment(MultiTurn):
    """Plays episodes against a user's class with `step`, or against their tools. A failure loses only its episode."""

    has_instances = True

    def __init__(
        self, text: TurnText, turn_format: TurnFormat, settings: EnvConfig, spec: EnvSpec, prompt_limit: int
    ) -> None:
        """Set up the environment from the `env` settings, and from `spec`, which describes the user's code.

        `prompt_limit` is the most tokens that a prompt may have once the user's `reset` has added its text.
        """
        super().__init__(text, turn_format)
        self.spec = spec
        self.prompt_limit = prompt_limit
        self.timeout_seconds = settings.timeout_seconds
        self.has_tools = bool(spec.schemas)
        self.answers_cut_off_turns = spec.is_stepped
        self.max_turns = settings.max_turns
        self.max_turn_tokens = settings.max_turn_tokens
        self.max_concurrent = settings.max_concurrent
        self.closing_errors: list[str] = []  # of the sessions that were closed last

    @contextlib.contextmanager
    def sessions(self, starts: Sequence[Start], on_progress: Callable[[], None]) -> Iterator[list[EnvSession]]:
        instances: dict[int, EnvInstance] = {}  # by the index of each episode
        image_format = image_format_of(self.text.tokenizer)

        def reset(indices: Sequence[int]) -> list[Future[Any]]:
            futures = []
            for index in indices:
                example = starts[index].example
                instances[index] = instance = EnvInstance(self.spec, self.timeout_seconds, image_format)
                futures.append(
                    instance.thread.submit(instance.reset, example.user_columns | {"prompt": example.prompt})
                )
            _wait_for(futures, on_progress)
            return futures

        def discard(indices: Sequence[int]) -> None:
            self._close([instances.pop(index) for index in indices], on_progress)

        try:
            resets, has_drawn = reset_all(starts, reset, discard)
            self.has_drawn |= has_drawn
            prompts: dict[tuple[int, str], Example] = {}  # a group usually gets one text, which is encoded once
            yield [
                self._session(start.example, instances[index], resets[index], prompts)
                for index, start in enumerate(starts)
            ]
        finally:
            self._close(list(instances.values()), on_progress)

    def graded_text(self, turns: Sequence[Turn]) -> str:
        """The text that built-in rewards take for the model's answer, which is its last turn."""
        return self.text.of_turn(turns[-1].tokens) if turns else ""

    def _session(
        self, example: Example, instance: EnvInstance, reset: Future[Any], prompts: dict[tuple[int, str], Example]
    ) -> "UserSession":
        """Build an episode's session from its finished `reset` call, whose text is appended to the prompt.

        The session is marked as failed if the reset failed or made no usable prompt. `prompts` caches the extended
        examples across episodes.
        """
        session = UserSession(example, env=self, host=instance)
        opening = session.result_of(reset)
        if opening is None:
            return session
        key = id(example), repr(opening)
        if key not in prompts:
            separator = "\n\n" if self.spec.is_stepped else ""  # TRL adds none
            try:
                prompts[key] = after_the_reset(example, separator, opening, self.turn_format)
            except Rejected as error:
                session.error = f"made a prompt that the chat template rejects ({error})"
                return session
        session.error = prompt_problem(prompts[key], self.prompt_limit)
        if not session.error:
            session.example = prompts[key]
        return session

    def _close(self, instances: list[EnvInstance], on_progress: Callable[[], None]) -> None:
        """Call each instance's `close`, wait for those calls, and warn of their errors."""
        futures = [instance.start_closing() for instance in instances]
        with contextlib.suppress(Stopped):  # the ranks agree on stopping elsewhere
            _wait_for(futures, on_progress)
        wait(futures, CLOSING_SECONDS)
        errors = [
            instance.describe_failure(error)
            for instance, future in zip(instances, futures, strict=True)
            if future.done() and (error := future.exception())
        ]
        self.closing_errors = errors
        if errors:
            log.warning("In close() of %d episodes, the environment %s.", len(errors), errors[0])


@dataclass(kw_only=True)
class UserSession(Dialogue):
    """One episode against an instance of the user's class, whose methods run on that episode's own thread."""

    env: UserEnvironment
    host: EnvInstance  # holds the user's object, and its thread

    @property
    def instance(self) -> Any:
        return self.host.user_object

    async def respond(self, action: Action, room: int) -> Response:
        if not (action.calls or self.env.spec.is_stepped):
            return Response(done=True)
        response = self.result_of(await when_done(self.host.thread.submit(self.host.respond, action)))
        return response or Response(done=True, tool_calls=len(action.calls))

    async def context(self, history: list[Message]) -> list[Message] | None:
        if not self.env.spec.has_context:
            return history
        return self.result_of(await when_done(self.host.thread.submit(self.host.context, history)))

    async def final_reward(self) -> float | None:
        return self.result_of(await when_done(self.host.thread.submit(self.host.final_reward)))

    def result_of(self, call: Future[T]) -> T | None:
        """The result of a finished call of the user's code. If it failed, return None and mark the episode as lost."""
        if error := call.exception():
            self.error = self.host.describe_failure(error)
            return None
        return call.result()


def _wait_for(futures: Sequence[Future[Any]], on_progress: Callable[[], None]) -> None:
    on_progress()
    while wait(futures, HEARTBEAT_SECONDS).not_done:
        on_progress()
