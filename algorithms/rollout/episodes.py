"""Play episodes: generate a turn, let the environment answer, and repeat."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from algorithms.config.rollout import RolloutConfig
from algorithms.engines.engine import HEARTBEAT_SECONDS, Engine, Generation, Sampling, Seed
from algorithms.envs.environment import Environment, EnvSession, StepResult
from algorithms.envs.room import Room
from algorithms.episode import Ending, Episode, Turn
from algorithms.model_input import ModelInput
from algorithms.system.awaiting import when_done


@dataclass
class EngineClient:
    """One episode's access to the engine, which it shares with the other episodes of its rollout."""

    engine: Engine
    episode: int
    has_news: asyncio.Event  # tells the loop that advances the engine that an episode has submitted or released

    async def generate(self, model_input: ModelInput, sampling: Sampling) -> Generation:
        """Have the engine sample the episode's next turn, and wait for it."""
        reply = self.engine.submit(model_input, sampling, self.episode)
        self.has_news.set()
        return (await when_done(reply)).result()

    def release(self) -> None:
        """Tell the engine that the episode needs no more turns, so that others get its place in the batch."""
        self.engine.release(self.episode)
        self.has_news.set()


class Player(NamedTuple):
    """The inputs for sampling one episode, besides the engine: its environment, session, settings and seed."""

    env: Environment
    session: EnvSession
    rollout: RolloutConfig  # the limits on length, and how tokens are sampled
    seed: Seed
    signals: frozenset[str] = frozenset()  # the policy's activations that the rewards read


async def run_episode(engine: EngineClient, player: Player) -> Episode:
    """Play one episode to its end. Nothing else decides whether an episode is truncated, and by which limit."""
    env = player.env
    session = player.session
    await session.start()
    if session.error:  # its reset has failed
        return Episode(session.example, (), error=session.error)
    model_input = session.example.model_input
    longest_prompt = max(len(model_input), env.prompt_limit)
    room = Room(player.rollout.max_completion_length, longest_prompt + player.rollout.room_after(longest_prompt))
    turns: list[Turn] = []
    ending = None
    while ending is None:
        generation = await engine.generate(model_input, _sampling(player, model_input, room))
        context = model_input.followed_by(generation.tokens)
        room = room.less(len(generation.tokens))
        is_last = len(turns) + 1 == env.max_turns
        step = await session.step(model_input, generation, replace(room, budget=0) if is_last else room)

        turn = _turn(model_input, generation, step)
        next_input = step.next_input
        if step.done:
            is_whole = generation.is_finished or (env.answers_cut_off_turns and room.after(context) > 0)
            ending = Ending.FINISHED if is_whole else Ending.TOO_LONG
        elif is_last:
            ending = Ending.OUT_OF_TURNS
        elif next_input is None or (room := room.less_the_observation(context, next_input)).after(next_input) <= 0:
            ending = Ending.TOO_LONG  # an observation that the model could not answer is left out
        else:
            turn = replace(turn, messages=[*turn.messages, *step.observation])
            model_input = next_input
        turns.append(turn)
    engine.release()
    final_reward = None if session.error else await session.final_reward()
    kept = session.kept(turns)
    return Episode(session.example, tuple(kept), ending, final_reward, session.error)


def _sampling(player: Player, model_input: ModelInput, room: Room) -> Sampling:
    """How to sample the turn that follows `model_input` in an episode that has this much room left."""
    env = player.env
    most_tokens = room.after(model_input)
    return Sampling(
        config=player.rollout,
        stop=player.session.stop or env.stop,
        seed=player.seed,
        max_tokens=min(most_tokens, env.max_turn_tokens or most_tokens),
        position=player.rollout.max_completion_length - room.budget,
        episode_room=most_tokens if env.is_multi_turn else None,
        signals=player.signals,
    )


def _turn(model_input: ModelInput, generation: Generation, step: StepResult) -> Turn:
    """The record of a turn, without the observation that may follow it."""
    return Turn(
        model_input=model_input,
        tokens=generation.tokens,
        logprobs=generation.logprobs,
        policy_version=generation.policy_version,
        reward=step.reward,
        messages=[step.message] if step.message else [],
        tool_calls=step.tool_calls,
        tool_errors=step.tool_errors,
        signals=generation.signals,
        routes=generation.routes,
    )


def run_episodes(
    engine: Engine,
    players: Sequence[Player],
    policy_version: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> list[Episode]:
    """Play these episodes at once, so that the engine goes on with some while others wait for their environments.

    `policy_version` and `on_progress` are as in `Engine.serving`.
    """
    # With a factory the thread's own event loop is left alone, which a user's reward may use.
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    with engine.serving(len(players), policy_version, on_progress), runner:
        return runner.run(_take_turns_with_the_engine(engine, players, on_progress))


async def _take_turns_with_the_engine(
    engine: Engine, players: Sequence[Player], on_progress: Callable[[], None]
) -> list[Episode]:
    """Run a coroutine for each episode, and advance the engine between their steps, all on one thread."""
    has_news = asyncio.Event()

    async def play(number: int, player: Player) -> Episode:
        client = EngineClient(engine, number, has_news)
        try:
            return await run_episode(client, player)
        finally:
            client.release()

    episodes = []
    for task in [asyncio.create_task(play(number, player)) for number, player in enumerate(players)]:
        while not task.done():
            on_progress()
            has_news.clear()
            if engine.advance():
                for _ in range(2):  # a finished future takes two passes of the event loop to reach its coroutine
                    await asyncio.sleep(0)
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await has_news.wait()
        episodes.append(task.result())
    return episodes
