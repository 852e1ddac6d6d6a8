"""What all episodes of several turns share: read the model's turn, get an answer, and append it as token ids.

The answer comes from the tools of `rollout.tools`, or from the class and the tools of the `env` settings. A sampled
token is decoded and encoded again only if the context is rewritten, and is then no longer trained on.
"""

from dataclasses import dataclass, field

from algorithms.data.chat_format import Rejected
from algorithms.data.messages import Message
from algorithms.engines.engine import Generation
from algorithms.envs.environment import Environment, EnvSession, StepResult
from algorithms.envs.room import Room
from algorithms.envs.tools.records import Action, Response, with_text_content
from algorithms.envs.turn_format import TurnFormat
from algorithms.envs.turn_text import TurnText
from algorithms.images.marks import without_marks
from algorithms.images.tokens import without_images
from algorithms.model_input import ModelInput
from rewards.rubric import messages_of


class MultiTurn(Environment):
    """An environment whose episodes go on while the model calls tools, or until a user's `step` ends them."""

    is_multi_turn = True

    def __init__(self, text: TurnText, turn_format: TurnFormat) -> None:
        super().__init__(text)
        self.turn_format = turn_format
        self.stop = text.stop(turn_format.ends_with_a_call, turn_format.call_endings, turn_format.call_hints)


@dataclass(kw_only=True)
class Dialogue(EnvSession):
    """One episode's state in a multi-turn environment, which converts between token ids and chat messages.

    A subclass implements `respond`, which answers each of the model's turns.
    """

    env: MultiTurn
    history: list[Message] = field(default_factory=list)  # the prompt, and every turn and observation so far
    seen: list[Message] = field(default_factory=list)  # the messages that the model has read last

    async def start(self) -> None:
        self.history = list(messages_of(self.example.prompt))
        self.seen = list(self.history)

    async def respond(self, action: Action, room: int) -> Response:
        """Return the answer to the model's turn: the results of its tool calls, or of the environment's own step.

        `room` is how many more tokens the episode may add. If it is 0, the model will not read the answer.
        """
        raise NotImplementedError

    async def context(self, history: list[Message]) -> list[Message] | None:
        """The messages that the model is to read next, given all so far. None if the environment has failed."""
        return history

    async def step(self, model_input: ModelInput, generation: Generation, room: Room) -> StepResult:
        tokens = list(generation.tokens)
        context = model_input.followed_by(tokens)
        text = without_marks(self.env.text.of_turn(tokens))
        action = self.env.turn_format.read(text, tokens, without_images(model_input.tokens), generation.is_finished)
        response = await self.respond(action, room.after(context))
        self.history += [action.message, *map(with_text_content, response.messages)]
        next_input = None
        if response.messages and room.budget > 0 and (messages := await self.context(list(self.history))):
            next_input = self._input_for(messages, [*self.seen, action.message], context, room)
            self.seen = messages
        return StepResult(
            done=response.done or bool(self.error),
            next_input=next_input,
            reward=response.reward,
            message=action.message,
            observation=response.messages,
            tool_calls=response.tool_calls,
            tool_errors=response.tool_errors,
        )

    def _input_for(
        self, messages: list[Message], known: list[Message], context: ModelInput, room: Room
    ) -> ModelInput | None:
        """The token ids of `messages`, or None if they cannot fit. `context` has those of the messages `known`."""
        news = messages[len(known) :] if messages[: len(known)] == known else []
        try:
            return self.env.turn_format.input_for(messages, news, context, room.longest)
        except Rejected as error:
            self.error = f"made a conversation that the chat template rejects ({error})"
            return None
