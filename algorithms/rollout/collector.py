"""Share out generating and scoring among the ranks, and bring the results together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from algorithms.control import Control, Stopped
from algorithms.data.examples import Example
from algorithms.rollout.engine import Engine
from algorithms.rollout.samples import Sample
from algorithms.rollout.sampling import Request
from algorithms.training.metrics import Stopwatch
from algorithms.training.ranks import Ranks
from rewards.rubric import Answer, Rubric


@dataclass
class Collector:
    engine: Engine
    tokenizer: Any
    rubric: Rubric
    ranks: Ranks
    control: Control

    def sample(
        self, examples: Sequence[Example], group_size: int, stream: tuple[int, ...], state: Any, watch: Stopwatch
    ) -> list[Sample]:
        """A group of completions per example, group after group."""
        work = [(e, (*stream, group, member)) for group, e in enumerate(examples) for member in range(group_size)]
        return self._collect(work, state, watch)

    def answer(self, examples: Sequence[Example], state: Any) -> list[Sample]:
        """The greedy completion of each example."""
        return self._collect([(example, None) for example in examples], state, Stopwatch(self.ranks.device))

    def _collect(
        self, work: Sequence[tuple[Example, tuple[int, ...] | None]], state: Any, watch: Stopwatch
    ) -> list[Sample]:
        mine = self.ranks.shares(work)[self.ranks.rank]
        try:
            with watch.phase("generate"):
                tokens = self.engine.generate([Request(example.prompt_ids, stream) for example, stream in mine])
            with watch.phase("reward"):
                results = self.score([example for example, _ in mine], tokens, state)
        except Stopped:
            results = []  # the other ranks hear of it on the next line
        with watch.phase("wait"):
            self.control.stop_if_any_rank_is_asked(self.ranks.gather)
            return self.gather([example for example, _ in work], results)

    def score(self, examples: Sequence[Example], tokens: Sequence[list[int]], state: Any) -> list[tuple[Any, ...]]:
        """The fields of each sample but its example, which the other ranks have already."""
        finished = [ids[-1] in self.engine.stop_ids for ids in tokens]
        # A stop token need not be a special token, so it is cut off here rather than left to the tokenizer.
        texts = [
            self.tokenizer.decode(ids[:-1] if ended else ids, skip_special_tokens=True)
            for ids, ended in zip(tokens, finished, strict=True)
        ]
        answers = [Answer(e.prompt, text, ids, e.columns) for e, text, ids in zip(examples, texts, tokens, strict=True)]
        scores = self.rubric.score(answers, state)
        for score in scores:
            if score.error:
                score.error = f"rank {self.ranks.rank}: {score.error}"
        return list(zip(tokens, texts, [not ended for ended in finished], scores, strict=True))

    def gather(self, examples: Sequence[Example], results: list[tuple[Any, ...]]) -> list[Sample]:
        everyones = [result for share in self.ranks.gather(results) for result in share]
        return [Sample(example, *result) for example, result in zip(examples, everyones, strict=True)]
