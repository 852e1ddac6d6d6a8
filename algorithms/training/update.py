"""Learn from one rollout: measure it under the policy and the reference, then take the gradient steps."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from algorithms.algorithm import Algorithm, Credit, Rollout
from algorithms.config.job import Job
from algorithms.control import Control
from algorithms.losses import Tokens, Totals
from algorithms.models.policy import IDLE, Outputs, Pair
from algorithms.models.reference import Reference
from algorithms.rollout.samples import Sample, rewards_by_group
from algorithms.training.learner import Learner
from algorithms.training.metrics import Metrics, Stopwatch, average, token_metrics
from algorithms.training.micro_batches import micro_batches, mini_batches
from algorithms.training.ranks import Ranks
from rewards.support.errors import RunError

log = logging.getLogger(__name__)

MAX_SKIPPED_UPDATES = 3


@dataclass
class Updater:
    algorithm: Algorithm
    learner: Learner
    reference: Reference | None
    job: Job
    ranks: Ranks
    control: Control
    skipped_in_a_row: int = 0

    def measure(self, samples: Sequence[Sample], watch: Stopwatch) -> Rollout:
        """All that the algorithm needs to assign credit."""
        config, policy = self.algorithm.config, self.learner.policy
        mask = pad_sequence([torch.tensor(s.completion.sampled) * self._counts(s) for s in samples], True).double()
        pairs = [sample.pair for sample in samples]
        logprobs, ref_logprobs, values = torch.zeros_like(mask), None, []
        if (reference := self.reference) is not None:
            with watch.phase("reference"):
                [ref_logprobs] = self._everywhere(lambda batch: [reference(batch)], 1, pairs, mask)
        if config.measures_first:
            with watch.phase("measure"):
                logprobs, _, *values = self._everywhere(policy, 2 + config.has_critic, pairs, mask)
        return Rollout(rewards_by_group(samples, config.num_generations), mask, logprobs, ref_logprobs, *values)

    def _counts(self, sample: Sample) -> bool:
        config = self.algorithm.config
        if sample.score.reward is None and config.credits_tokens:  # it would teach that its tokens lead to nothing
            return False
        return not (sample.completion.truncated and config.mask_truncated_completions)

    @torch.no_grad()
    def _everywhere(
        self, run: Callable[[list[Pair]], Sequence[Tensor | None]], outputs: int, pairs: list[Pair], mask: Tensor
    ) -> Tensor:
        """Each rank runs its share of the rollout, and all get the results: [outputs, completions, tokens]."""
        mine = []
        for rows in self._cut(pairs, mask.any(1).nonzero()[:, 0].tolist()):
            self.control.stop_if_any_rank_is_asked(self.ranks.gather)
            if rows:
                found = [tensor for tensor in run([pairs[row] for row in rows]) if tensor is not None]
                mine.append((rows, torch.stack(found).cpu()))
        results = mask.new_zeros(outputs, *mask.shape)
        for rows, result in (part for share in self.ranks.gather(mine) for part in share):
            results[:, rows, : result.size(-1)] = result.double()
        return results

    def _cut(self, pairs: Sequence[Pair], rows: list[int]) -> list[list[int]]:
        limit, shared = self.job.sizes.micro_batch_tokens, self.learner.policy.shares_prefix
        batches = micro_batches([pairs[row] for row in rows], self.ranks, limit, shared)
        return [[rows[index] for index in batch] for batch in batches]

    def update(
        self, samples: Sequence[Sample], rollout: Rollout, credit: Credit, step: int, learning_rate: float
    ) -> Metrics:
        config, counted = self.algorithm.config, rollout.mask.any(1).nonzero()[:, 0].tolist()
        if not counted:  # no step either: momentum alone would move the weights
            return {"loss": 0.0, "grad_norm": 0.0, "learning_rate": learning_rate}
        pairs = [sample.pair for sample in samples]
        logs: list[Metrics] = []
        for epoch in range(config.num_iterations):
            order = (self.job.recipe.seed, step, epoch)
            for rows in mini_batches(counted, config.num_generations, config.mini_batch_size, order):
                logs.append(self._descend(pairs, rows, rollout, credit, learning_rate, is_first=not logs))
            if any(map(self.algorithm.stops_early, logs)):
                break
        return average(logs) | credit.metrics | {"learning_rate": learning_rate, "updates": float(len(logs))}

    def _descend(
        self, pairs: list[Pair], rows: list[int], rollout: Rollout, credit: Credit, learning_rate: float, is_first: bool
    ) -> Metrics:
        """One optimiser step on these completions."""
        totals = Totals(len(rows), int(rollout.mask[rows].sum()), self.job.recipe.rollout.max_completion_length)
        batches = self._cut(pairs, rows)
        losses, sums = [], []
        for batch in batches:
            self.control.beat()
            if is_first:  # until the weights change, the step can still be dropped
                self.control.stop_if_any_rank_is_asked(self.ranks.gather)
            now = self.learner.module([pairs[row] for row in batch] or [IDLE])
            if batch and is_first and not self.algorithm.config.measures_first:
                # This pass is under the policy that sampled, so it serves twice.
                rollout.logprobs[batch, : now.logprobs.size(1)] = now.logprobs.detach().to(rollout.logprobs)
            tokens = _tokens(batch, now, rollout, credit)
            loss = self.algorithm.loss(tokens, totals)
            self.learner.backward(loss.value, last=batch is batches[-1])
            losses.append(loss.value.item())
            logged = loss.per_token | {"entropy": tokens.entropy, "tokens": tokens.mask}
            sums.append({name: (values.detach() * tokens.mask).sum(-1).tolist() for name, values in logged.items()})
        grad_norm = self.learner.step(learning_rate)

        gathered = self.ranks.gather((losses, sums))
        if not self._was_applied(grad_norm):
            return {"skipped_updates": 1.0}
        total_loss = sum(value for values, _ in gathered for value in values)
        return {"loss": total_loss, "grad_norm": grad_norm} | token_metrics([s for _, part in gathered for s in part])

    def _was_applied(self, grad_norm: float) -> bool:
        self.skipped_in_a_row = 0 if math.isfinite(grad_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MAX_SKIPPED_UPDATES:
            raise RunError(
                f"The gradient was not finite in {MAX_SKIPPED_UPDATES} updates in a row, none of which was applied. "
                "Try a lower train.learning_rate, and check the size of the rewards."
            )
        if self.skipped_in_a_row:
            log.warning("The gradient is not finite, so this update was skipped.")
        return not self.skipped_in_a_row


def _tokens(rows: list[int], now: Outputs, rollout: Rollout, credit: Credit) -> Tokens:
    """A micro-batch's part of the rollout, beside what the policy says of it now."""

    def part(whole: Tensor) -> Tensor:
        return whole[rows, : now.logprobs.size(1)].to(now.logprobs) if rows else torch.zeros_like(now.logprobs)

    def optional(whole: Tensor | None) -> Tensor | None:
        return None if whole is None else part(whole)

    mask = part(rollout.mask)

    def masked(logprobs: Tensor) -> Tensor:
        """A tool's token may be so unlikely that its ratio overflows, and infinity times a mask of 0 is not 0."""
        return torch.where(mask.bool(), logprobs, 0.0)

    return Tokens(
        logprobs=masked(now.logprobs),
        old_logprobs=masked(part(rollout.logprobs)),
        ref_logprobs=None if rollout.ref_logprobs is None else masked(part(rollout.ref_logprobs)),
        advantages=part(credit.advantages),
        mask=mask,
        entropy=now.entropy,
        values=now.values,
        old_values=optional(rollout.values),
        returns=optional(credit.returns),
    )
