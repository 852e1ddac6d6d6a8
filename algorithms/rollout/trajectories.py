"""Turn a finished episode into the `Trajectory` that is scored and trained on."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from algorithms.config.rollout import RolloutConfig
from algorithms.data.examples import Example
from algorithms.engines.engine import Engine, Generation, Sampling, complete
from algorithms.envs.environment import Environment, Start
from algorithms.envs.tools.records import with_text_content
from algorithms.episode import Ending, Episode, TrainingRow, Turn, to_rows
from algorithms.trajectory import Trajectory, TurnMark


def trajectory_of(episode: Episode, env: Environment, temperature: float | None = None) -> Trajectory:
    """Flatten a finished episode into a trajectory: its tokens, loss mask, text and counts of turns and tool calls.

    It has no score yet. `temperature` is that of its sampling, if that may not be the policy's own.
    """
    turns = episode.turns
    rows = to_rows(turns)
    if not rows:  # the reset failed. It gets one masked token, for the tensors' sake
        rows = [TrainingRow(episode.example.model_input, [min(env.stop.ids, default=0)], [False], [0.0])]
    tokens = [token for row in rows for token in row.tokens]
    sampled = [is_own for row in rows for is_own in row.sampled]
    ends = itertools.accumulate(len(row.tokens) for row in rows)
    return Trajectory(
        example=episode.example,
        tokens=tokens,
        sampled=sampled,
        sampler_logprobs=[logprob for row in rows for logprob in row.logprobs],
        later_prompts={start: row.prompt for start, row in zip(ends, rows[1:], strict=False)},
        routes=[np.concatenate(row.routes) for row in rows if row.routes],
        text=env.text.transcript(tokens, sampled),
        own_text=env.graded_text(turns),
        messages=[with_text_content(message) for message in episode.messages],
        turn_marks=list(_marks_of(turns, sampled)),
        temperature=temperature,
        truncated=episode.ending is not Ending.FINISHED,
        out_of_turns=episode.ending is Ending.OUT_OF_TURNS,
        tool_calls=sum(turn.tool_calls for turn in turns),
        tool_errors=sum(turn.tool_errors for turn in turns),
        error=episode.error,
        signals=turns[0].signals if turns else {},
        policy_version=turns[0].policy_version if turns else None,
    )


def _marks_of(turns: Sequence[Turn], sampled: list[bool]) -> Iterator[TurnMark]:
    """Find each turn among the episode's tokens, whose loss mask is `sampled`, and among its messages."""
    end = message = 0
    for turn in turns:
        start = sampled.index(True, end) if turn.tokens else end
        end = start + len(turn.tokens)
        yield TurnMark(start, end, message, turn.reward)
        message += len(turn.messages)


def one_turn_trajectory(example: Example, generation: Generation, env: Environment) -> Trajectory:
    """The trajectory of a completion that was sampled outside any episode, as by TRL or by a reward's own model."""
    turn = Turn(example.model_input, generation.tokens, generation.logprobs, signals=generation.signals)
    ending = Ending.FINISHED if generation.is_finished else Ending.TOO_LONG
    return trajectory_of(Episode(example, [turn], ending), env)


def answer_once(
    engine: Engine, env: Environment, rollout: RolloutConfig, starts: Sequence[Start], on_progress: Callable[[], None]
) -> list[Trajectory]:
    """Sample one completion of each prompt. It needs no event loop, so that an async reward may call it."""
    requests = [
        (example.model_input, Sampling(rollout, env.stop, seed, rollout.room_after(len(example.prompt_ids))))
        for example, seed in starts
    ]
    generations = complete(engine, requests, on_progress)
    return [one_turn_trajectory(start.example, found, env) for start, found in zip(starts, generations, strict=True)]
