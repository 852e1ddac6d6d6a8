"""Try the environment before the queue, by playing one episode with scripted turns in place of the model's."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from algorithms.data.encoding import Encoder
from algorithms.data.examples import Example
from algorithms.data.stored import ImageStatistics
from algorithms.data.tool_prompt import ToolPrompt, parameters_of
from algorithms.engines.scripted import ScriptedEngine
from algorithms.envs.agents.environment import AgentSession
from algorithms.envs.choose_format import ChosenFormat, choose_format
from algorithms.envs.create import environment_for
from algorithms.envs.env_spec import EnvSpec, load_env_spec
from algorithms.envs.environment import Environment, EnvSession, Start
from algorithms.envs.seeding import generator_states
from algorithms.envs.threads import is_event_loop_blocked
from algorithms.envs.tool_formats import NativeCalls, ToolFormat
from algorithms.envs.turn_format import TurnFormat
from algorithms.envs.turn_text import TurnText
from algorithms.envs.user_environment import UserEnvironment, UserSession
from algorithms.images.tokens import image_spans
from algorithms.rollout.episodes import Player
from algorithms.rollout.scoring import answer_of
from algorithms.rollout.source import play
from algorithms.trajectory import Trajectory
from launcher.config.schema import RunConfig
from launcher.planning.defaults.lengths import PROMPT
from rewards.errors import InputError, describe
from rewards.plugins import short_name
from rewards.rubric import Answer
from rewards.user_code import place_of

PATIENCE_SECONDS = 120
BLOCKED_SECONDS = 5
SCRIPTED_TURNS = 3
AGENT_TURNS = 8  # more, so that an agent is likelier to reach the code that computes its reward
ROOM = 100_000  # tokens, so that the trial shows what does not fit
TRIAL_ANSWER = "A trial answer."
PROGRAMMING_ERRORS = (AttributeError, ImportError, NameError, TypeError)  # which other arguments seldom mend
PLACEHOLDERS = {"integer": 1, "number": 1.0, "boolean": False, "array": [], "object": {}}


@dataclass
class EnvTrial:
    """Measurements from one episode of an RL environment, played with scripted turns while a run is planned.

    They feed the plan's text and its estimate of time.
    """

    lines: list[str] = field(default_factory=list)  # for the plan to print
    warnings: list[str] = field(default_factory=list)
    turns: int = 1  # that the time estimate counts on
    turn_seconds: float = 0.0  # that the environment takes to answer one
    reset_seconds: float = 0.0
    observation_tokens: int = 0
    max_turn_tokens: int | None = None
    first: Example | None = None  # with the prompt as the reset left it
    images: ImageStatistics = field(default_factory=ImageStatistics)  # of the episode, as one example


def combined(trials: Mapping[str, EnvTrial]) -> EnvTrial | None:
    """One account of the trials of a run's environments, by the name of their part or set. None if there are none.

    It has the lines and warnings of all, the longest first prompt, and the times of the slowest.
    """
    if not trials:
        return None
    slowest = max(trials.values(), key=lambda one: one.reset_seconds + one.turns * one.turn_seconds)
    firsts = [one.first for one in trials.values() if one.first]
    return replace(
        slowest,
        lines=[f"{name}: {line}" if name else line for name, one in trials.items() for line in one.lines],
        warnings=[f"In {name}: {said}" if name else said for name, one in trials.items() for said in one.warnings],
        images=max((one.images for one in trials.values()), key=lambda images: images.tokens),
        first=max(firsts, key=lambda example: len(example.prompt_ids), default=None),
    )


def prompt_limit(config: RunConfig, context: int | None) -> int:
    """Return the most tokens that a prompt may have once an environment's reset has added its text.

    That is `dataset.max_prompt_length`, lowered so that the longest completion fits the model's `context` length. The
    reset's text cannot be known beforehand.
    """
    limit = config.dataset.max_prompt_length
    room = (context or math.inf) - config.longest_completion(limit)
    return int(min(limit, room)) if room > 0 else limit


@dataclass
class EnvCheck:
    """One of a run's environments, loaded on the login node and ready to play a scripted episode."""

    config: RunConfig
    spec: EnvSpec
    chosen: ChosenFormat
    trial: EnvTrial

    @classmethod
    def of(cls, config: RunConfig, tokenizer: Any) -> "EnvCheck":
        """Load the config's environment, choose how this tokenizer's model calls its tools, and describe both."""
        spec = load_env_spec(config)
        chosen = choose_format(config, spec, tokenizer, Encoder.of(tokenizer, config.model).stop_ids)
        check = cls(config, spec, chosen, EnvTrial(max_turn_tokens=config.env.max_turn_tokens))
        if not config.env.is_agent:
            check._describe_the_class()
        return check

    @property
    def form(self) -> TurnFormat:
        """How the environment's turns look in token ids."""
        return self.chosen.turn_format

    @property
    def tool_prompt(self) -> ToolPrompt:
        """How the dataset's prompts tell the model of the environment's tools, and in which template."""
        template = self.form.tokenizer.chat_template if self.form.uses_training_template else None
        return self.form.tool_prompt._replace(template=template)

    @property
    def tool_calls(self) -> str | None:
        """How the model calls tools, as a value of `env.tool_calls`. None if there can be no tools."""
        if not isinstance(self.form, ToolFormat):
            return None
        return "native" if isinstance(self.form, NativeCalls) else "brackets"

    @contextlib.contextmanager
    def playing(self, example: Example) -> Iterator[Answer]:
        """Play a scripted episode on this example, and yield what rewards see of it while its instance is still open.

        Raises InputError if the environment fails in it.
        """
        config = self.config
        trial = self.trial
        env = self._environment()
        start = time.monotonic()
        with env.sessions([Start(example, None)], lambda: None) as [session]:
            before = generator_states()
            stop_token = sorted(self.form.stop_ids)[:1]
            engine = ScriptedEngine([(self.form.encoder.encode(text) + stop_token for text in self._script(session))])
            [(trajectory, played)] = play(engine, [Player(env, session, env.text.config, None)])
            if trajectory.error:
                advice = "It must cope with any text that a model may write. " if trajectory.messages else ""
                if config.env.is_agent and not trajectory.messages:
                    advice = f"Its task has the columns {', '.join(example.columns)}. "
                page = "agents" if config.env.is_agent else "environments"
                raise InputError(
                    f"In a scripted episode on {example.source}, the environment {trajectory.error}. {advice}"
                    f"See docs/{page}.md."
                )
            trial.first = session.example
            trial.reset_seconds = engine.call_times[0] - start
            if isinstance(session, AgentSession):
                self._describe_the_agent(session)
            self._count(trajectory, max(end - start for start, end in itertools.pairwise(engine.call_times)))
            if isinstance(session, UserSession) and (failure := session.host.tool_failure):
                said = f"A tool call with made-up arguments raised {describe(failure):.200}{place_of(failure)}."
                (trial.warnings if isinstance(failure, PROGRAMMING_ERRORS) else trial.lines).append(said)
            if isinstance(session, UserSession) and generator_states() != before:
                trial.warnings.append(
                    "After its reset, the environment draws from the global random generator, which all episodes "
                    "share. A resumed run would differ. Draw from a random.Random that reset makes."
                )
            yield answer_of(trajectory, played)
        for error in env.closing_errors if isinstance(env, UserEnvironment) else ():
            raise InputError(f"In close(), the environment {error}. Mend it, or it would fail after every episode.")

    def _environment(self) -> Environment:
        """The environment with the limits of a trial: few turns, little patience, and room to show what is too long."""
        config = self.config
        most_turns = AGENT_TURNS if config.env.is_agent else SCRIPTED_TURNS
        settings = replace(
            config.env,
            timeout_seconds=min(config.env.timeout_seconds, PATIENCE_SECONDS),
            max_turns=min(config.env.max_turns or most_turns, most_turns),
            max_turn_tokens=None,
        )
        rollout = replace(config.rollout, max_completion_length=ROOM, max_total_length=None)
        text = TurnText(self.form.tokenizer, self.form.stop_ids, rollout)
        limit = ROOM if PROMPT in config.derived else config.dataset.max_prompt_length
        return environment_for(settings, self.spec, text, self.form, limit)

    def _script(self, session: EnvSession) -> Iterator[str]:
        """Yield the texts that stand in for the model's turns, each when the episode asks for it.

        They are a call of the first tool, if there is one, with made-up arguments, and then answers.
        """
        schemas = self.spec.schemas
        if isinstance(session, AgentSession):
            assert session.waiting
            _refuse_a_blocked_event_loop(self.config)
            schemas = session.waiting.call.request.tools
        if schemas and isinstance(self.form, ToolFormat):
            yield self.form.spell(schemas[0]["function"]["name"], _made_up_arguments(schemas[0]))
        elif self.spec.is_stepped:
            yield from [TRIAL_ANSWER] * (SCRIPTED_TURNS - 1)
        yield from itertools.repeat(session.example.gold or TRIAL_ANSWER)

    def _describe_the_class(self) -> None:
        spec = self.spec
        env = self.config.env
        facts = ["turn by turn"] if spec.is_stepped else []
        facts += self._of_the_tools([*spec.functions, *spec.methods])
        if spec.has_context:
            facts.append("context() chooses what the model reads")
        if spec.has_close and not env.url:
            facts.append("close() ends each episode")
        name = spec.kind.__name__ if env.factory else env.url or "tools alone"
        self.trial.lines += [f"{name}: {'; '.join(facts) or 'no tools'}", *self._of_the_template()]

    def _describe_the_agent(self, session: AgentSession) -> None:
        env = self.config.env
        requests = [exchange.request for exchange in session.exchanges]
        tools = dict.fromkeys(tool["function"]["name"] for request in requests for tool in request.tools)
        ignored = dict.fromkeys(name for request in requests for name in request.ignored)
        name = short_name(env.agent) if env.agent else env.command
        asked = f", which asks for {', '.join(ignored)}" if ignored else ""
        self.trial.lines += [
            f"{name}: {'; '.join(['an agent that calls an endpoint on loopback', *self._of_the_tools([*tools])])}",
            f"the run's sampling settings win over the agent's{asked}",
            *self._of_the_template(),
        ]

    def _of_the_tools(self, names: list[str]) -> list[str]:
        """Say how the model calls these tools, if there are any, and warn if that is not how it was trained to."""
        if not names:
            return []
        if self.chosen.obstacle:
            self.trial.warnings.append(
                f"The model's chat template {self.chosen.obstacle}, so it is told to call tools as NAME[...], which it "
                "was not trained on. Choose a model with tool calls, such as model=granite350m, or set "
                "env.tool_calls=brackets."
            )
        syntax = "by its chat template" if isinstance(self.form, NativeCalls) else "as NAME[...]"
        return [f"the model calls {', '.join(names)} {syntax}"]

    def _of_the_template(self) -> list[str]:
        if self.form.uses_training_template:
            return ["the chat template rewrites earlier turns, so TRL's training variant of it is used"]
        if self.chosen.rewrites:
            return ["the chat template may rewrite earlier turns; each is trained after the prompt that it answered"]
        return []

    def _count(self, trajectory: Trajectory, seconds: float) -> None:
        """Record a scripted episode's turns and longest observation, and warn if real episodes will be cut off.

        `seconds` is the measured time of the environment's slowest answer.
        """
        config = self.config
        trial = self.trial
        room = config.rollout.room_after(len(trajectory.prompt_ids))
        if trajectory.later_prompts:
            room = config.rollout.max_completion_length
        stretches = itertools.groupby(trajectory.sampled)
        observation = max((len(list(tokens)) for is_own, tokens in stretches if not is_own), default=0)
        trial.images = ImageStatistics()
        last = trajectory.pair.rows[-1]
        trial.images.add([span.image for span in image_spans([*last.prompt.tokens, *last.completion])])
        trial.turn_seconds = seconds
        trial.observation_tokens = observation
        trial.turns = min(config.env.max_turns or max(trajectory.turns, SCRIPTED_TURNS), room // (observation + 1) + 1)
        played = "1 turn" if trajectory.turns == 1 else f"{trajectory.turns} turns"
        if trajectory.later_prompts:
            played += f" in {1 + len(trajectory.later_prompts)} training rows"
        trial.lines.append(
            f"a scripted episode took {played}, with observations of up to {observation} tokens and {seconds:.2g} s "
            "an answer"
        )
        turns = config.env.max_turns or 2
        needed = turns * (config.env.max_turn_tokens or 1) + (turns - 1) * observation
        if needed > room:
            trial.warnings.append(
                f"{turns} turns with their observations need about {needed} tokens, and an episode is cut off at "
                f"{room}. Set rollout.max_completion_length={needed} or more."
            )


def _made_up_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A value of the right type for each parameter that a tool with this JSON schema requires."""
    parameters = parameters_of(schema)
    required = (schema["function"].get("parameters") or {}).get("required") or ()
    arguments = {}
    for name in required:
        described = parameters[name] if isinstance(parameters.get(name), dict) else {}
        arguments[name] = next(iter(described.get("enum") or ()), PLACEHOLDERS.get(str(described.get("type")), "1"))
    return arguments


def _refuse_a_blocked_event_loop(config: RunConfig) -> None:
    """Raise InputError if an async agent, which is waiting for the model now, keeps all others from running."""
    if config.env.agent and is_event_loop_blocked(BLOCKED_SECONDS):
        raise InputError(
            f"env.agent={config.env.agent} is async, yet blocks while it waits for the model, so no other episode "
            "could run. Await an async client such as AsyncOpenAI, or remove `async` from the function."
        )
