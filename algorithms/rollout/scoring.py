"""Score finished episodes. Each rank scores a share, and then every rank holds all trajectories with their scores."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from algorithms.engines.signals.recording import hooks_for, replay
from algorithms.models.policy import Policy
from algorithms.rollout.task import Prompt
from algorithms.system.control import Control, Stopped
from algorithms.system.distributed import DistributedContext
from algorithms.system.main_thread import MainThread
from algorithms.system.stopwatch import Stopwatch
from algorithms.trajectory import Trajectory
from rewards.calling import Abandoned
from rewards.rubric import ENVIRONMENT, Answer, Played, Rubric, Score

WhileScoring = Callable[[Sequence[Trajectory], Stopwatch], AbstractContextManager[dict[int, list[float]]]]
"""Computes reference log-probs during a block. At its end, its dictionary has them by each trajectory's index."""


@dataclass(frozen=True)
class RolloutContext:
    """What sampling and scoring need from their step or evaluation: policy version, trainer state and stopwatch."""

    policy_version: int | None  # the steps that the policy has taken. None: the engine keeps the weights that it has
    trainer_state: Any  # transformers' TrainerState, which rewards may read
    watch: Stopwatch
    while_scoring: WhileScoring | None = None
    may_stop: bool = True  # whether the work may be dropped half-way if the run is asked to stop


class Unscored(NamedTuple):
    """A finished episode that awaits its rewards: its trajectory, and its environment's instance, if it has one.

    That instance cannot be sent to another rank.
    """

    trajectory: Trajectory
    played: Played | None = None  # for an episode of a user's environment


def answer_of(trajectory: Trajectory, played: Played | None = None) -> Answer:
    """Return the record of a finished episode that rewards read: its prompt, text, tokens and dataset columns.

    `played` adds the messages, the instance and the own reward of a user's environment.
    """
    example = trajectory.example
    return Answer(
        prompt=example.prompt,
        text=trajectory.own_text,
        token_ids=trajectory.own_tokens,
        columns=example.user_columns,
        transcript=trajectory.text,
        signals=dict(trajectory.signals),
        opening=example.opening,
        played=played,
        is_cut_off=trajectory.truncated and not trajectory.out_of_turns,
    )


@dataclass
class Scorer:
    """Scores this rank's episodes with the rewards of their datasets, and gathers the results on all ranks."""

    policy: Policy
    ranks: DistributedContext
    control: Control
    main_thread: MainThread | None = None  # where the rewards must run, if this scorer is used from another thread
    named_rank: int | None = None  # for messages, if `ranks` stands for this rank alone

    def share(self, count: int, unit: int) -> list[int]:
        """Return the indices of this rank's share of `count` episodes, dealt in blocks of `unit` consecutive ones."""
        return [index for start in self.ranks.share(range(0, count, unit)) for index in range(start, start + unit)]

    def score(
        self, prompts: Sequence[Prompt], mine: Sequence[Unscored], group_size: int, unit: int, context: RolloutContext
    ) -> list[Trajectory]:
        """Score this rank's episodes, `mine`, and return the scored trajectories of all ranks.

        Every rank calls this, and all raise Stopped if any must stop. `prompts` has one entry for each episode of any
        rank. `unit` is the size of the blocks in which `share` dealt the episodes to the ranks.
        """
        indices = self.share(len(prompts), unit)
        splits_groups = unit == 1 and any(len(share) % group_size for share in self.ranks.shares(prompts))
        if splits_groups and any(task.rubric.needs_whole_groups for task in {prompt.task for prompt in prompts}):
            everyones = self._exchange(prompts, indices, [one.trajectory for one in mine], context)
            indices = self.share(len(prompts), group_size)
            mine = [Unscored(everyones[index]) for index in indices]
        scored: list[Trajectory] = []
        if not (context.may_stop and self.control.stop_reason):
            scored = self._score_own([prompts[index].task.rubric for index in indices], mine, context)
        return self._exchange(prompts, indices, scored, context)

    def _score_own(self, rubrics: list[Rubric], mine: Sequence[Unscored], context: RolloutContext) -> list[Trajectory]:
        """This rank's trajectories with their scores and any reference log-probs. Empty if the run is stopping."""
        trajectories = [one.trajectory for one in mine]
        meanwhile: AbstractContextManager[dict[int, list[float]]] = contextlib.nullcontext({})
        if context.while_scoring:
            meanwhile = context.while_scoring(trajectories, context.watch)
        scores: list[Score] = []
        with meanwhile as ref_logprobs, contextlib.suppress(Stopped, Abandoned), context.watch.phase("reward"):
            scores = self._ask_the_rewards(rubrics, mine, context.trainer_state)
        return [
            # The activations are too large to send to the other ranks.
            replace(trajectories[index], score=score, ref_logprobs=ref_logprobs.get(index, []), signals={})
            for index, score in enumerate(scores)
        ]

    def _ask_the_rewards(self, rubrics: list[Rubric], mine: Sequence[Unscored], trainer_state: Any) -> list[Score]:
        """Return each episode's score from its entry in `rubrics`, the set of reward functions that applies to it.

        An episode whose environment failed counts as one whose reward crashed.
        """
        scores: dict[int, Score] = {}
        by_rubric = defaultdict(list)
        for index, (trajectory, _) in enumerate(mine):
            if trajectory.error:
                scores[index] = Score(errors={ENVIRONMENT: trajectory.error})
            else:
                by_rubric[rubrics[index]].append(index)
        call = self.main_thread.call if self.main_thread else operator.call
        for rubric, indices in by_rubric.items():
            answers = [self._answer(mine[index], rubric) for index in indices]
            scores.update(zip(indices, call(rubric.score, answers, trainer_state), strict=True))
        rank = self.named_rank or self.ranks.rank
        for score in scores.values():
            score.errors = {name: f"{what} on rank {rank}" for name, what in score.errors.items()}
        return [scores[index] for index in range(len(mine))]

    def _answer(self, unscored: Unscored, rubric: Rubric) -> Answer:
        """Return the record of an episode that the reward functions in `rubric` read.

        If they read the policy's activations and the engine recorded none, a forward pass computes them.
        """
        trajectory = unscored.trajectory
        if rubric.signals and not trajectory.signals:
            self.control.heartbeat()
            signals = replay(self.policy, hooks_for(self.policy, rubric.signals), trajectory.pair, trajectory.sampled)
            trajectory = replace(trajectory, signals=signals)
        return answer_of(trajectory, unscored.played)

    def _exchange(
        self, prompts: Sequence[Prompt], indices: list[int], mine: list[Trajectory], context: RolloutContext
    ) -> list[Trajectory]:
        """Gather all ranks' trajectories on every rank. `indices` are the places of `mine` in `prompts`.

        All ranks have the dataset's examples, so only those that an environment's `reset` changed are sent.
        """
        with context.watch.phase("wait"):
            if context.may_stop:
                self.control.stop_if_any_rank_is_asked(self.ranks.gather)
            sent = [dict(vars(trajectory)) for trajectory in mine]
            for index, fields in zip(indices, sent, strict=True):
                if fields["example"] is prompts[index].example:
                    del fields["example"]
            received = self.ranks.gather_items(sent, len(prompts))
        trajectories = []
        for prompt, fields in zip(prompts, received, strict=True):
            complete: dict[str, Any] = {"example": prompt.example} | fields
            trajectories.append(Trajectory(**complete))
        return trajectories
