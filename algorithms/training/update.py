"""Learn from one rollout: score it under the reference, then take the gradient steps."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from algorithms.algorithm import Algorithm
from algorithms.config.job import Job
from algorithms.control import Control
from algorithms.losses import Tokens, Totals
from algorithms.models.device import use_fastest_products
from algorithms.models.loading import load_base_model
from algorithms.models.policy import Pair, Policy
from algorithms.rollout.samples import Sample
from algorithms.training.learner import Learner
from algorithms.training.metrics import Metrics, Stopwatch, average, token_metrics
from algorithms.training.micro_batches import micro_batches
from algorithms.training.ranks import Ranks
from rewards.support.errors import RunError

log = logging.getLogger(__name__)

Reference = Callable[[Sequence[Pair]], Tensor]
MAX_SKIPPED_UPDATES = 3


def load_reference(policy: Policy, job: Job) -> Reference | None:
    """Log-probabilities under the starting model. With LoRA that is the policy itself, adapters off."""
    if not job.recipe.algo.beta:
        return None
    if job.recipe.model.lora.r:

        def without_adapters(pairs: Sequence[Pair]) -> Tensor:
            with policy.model.disable_adapter():
                return policy.forward(pairs)[0]

        return without_adapters
    frozen = Policy(load_base_model(job.recipe.model, job.model_files, policy.device), policy.temperature)
    use_fastest_products(frozen)
    frozen.requires_grad_(False).share_prefix(policy.shares_prefix)
    return lambda pairs: frozen.forward(pairs)[0]


@dataclass
class MicroBatch:
    pairs: list[Pair]
    advantages: Tensor  # [completions, 1]
    mask: Tensor  # [completions, tokens]
    ref_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None


@dataclass
class Updater:
    algorithm: Algorithm
    learner: Learner
    reference: Reference | None
    job: Job
    ranks: Ranks
    control: Control
    skipped_in_a_row: int = 0

    def update(self, samples: list[Sample], advantages: list[float], learning_rate: float, watch: Stopwatch) -> Metrics:
        recipe = self.job.recipe
        kept = [i for i, s in enumerate(samples) if not (s.truncated and recipe.algo.mask_truncated_completions)]
        if not kept:  # no step either: momentum alone would move the weights
            return {"loss": 0.0, "grad_norm": 0.0, "learning_rate": learning_rate}
        pairs = [samples[index].pair for index in kept]
        totals = Totals(len(pairs), sum(len(pair.completion) for pair in pairs), recipe.rollout.max_completion_length)
        batches = self._cut(pairs, [advantages[index] for index in kept])

        if self.reference is not None:
            with watch.phase("reference"), torch.no_grad():
                for batch in batches:
                    self.control.stop_if_any_rank_is_asked(self.ranks.gather)
                    batch.ref_logprobs = self.reference(batch.pairs)
        with watch.phase("update"):
            logs = [self._descend(batches, totals, learning_rate) for _ in range(recipe.algo.num_iterations)]
        return average(logs) | {"learning_rate": learning_rate}

    def _cut(self, pairs: list[Pair], advantages: list[float]) -> list[MicroBatch]:
        policy, batches = self.learner.policy, []
        for indices in micro_batches(pairs, self.ranks, self.job.sizes.micro_batch_tokens, policy.shares_prefix):
            # A rank with nothing left to do still runs a pass, over one token that does not count.
            chosen = [pairs[index] for index in indices] or [Pair(pairs[0].prompt[:2], pairs[0].completion[:1])]
            lengths = policy.tensor([len(pairs[index].completion) for index in indices] or [0])
            longest = max(len(pair.completion) for pair in chosen)
            mask = torch.arange(longest, device=policy.device) < lengths[:, None]
            credit = torch.tensor([advantages[index] for index in indices] or [0.0], device=policy.device)
            batches.append(MicroBatch(chosen, credit[:, None], mask.float()))
        return batches

    def _descend(self, batches: list[MicroBatch], totals: Totals, learning_rate: float) -> Metrics:
        """One optimiser step on the whole rollout."""
        losses, sums = [], []
        for batch in batches:
            self.control.beat()
            if batch.old_logprobs is None:  # until the weights change, the step can still be dropped
                self.control.stop_if_any_rank_is_asked(self.ranks.gather)
            logprobs, entropy = self.learner.module(batch.pairs)
            if batch.old_logprobs is None:  # the first pass is under the policy that sampled, so it serves twice
                batch.old_logprobs = logprobs.detach()
            tokens = Tokens(logprobs, batch.old_logprobs, batch.ref_logprobs, batch.advantages, batch.mask)
            loss = self.algorithm.loss(tokens, totals)
            self.learner.backward(loss.value, last=batch is batches[-1])
            losses.append(loss.value.item())
            logged = loss.per_token | {"entropy": entropy, "tokens": batch.mask}
            sums.append({name: (values.detach() * batch.mask).sum(-1).tolist() for name, values in logged.items()})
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
