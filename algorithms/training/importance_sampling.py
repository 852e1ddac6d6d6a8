"""Correct for a sampler that is not quite the policy: truncated importance sampling.

vLLM has kernels of its own and rounds merged adapters, so it draws a token a little more or less often than the policy
would. Each token's loss is weighted by the ratio of the two. With top-k the sampler's probabilities add up to 1
over the tokens that it kept, so the policy's must too, or the ratio would mostly measure what top-k cut off.

The same ratio corrects for a sampler that is some steps behind the policy, in asynchronous rollouts.
"""

import logging
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from algorithms.models.policy import Outputs
from algorithms.system.distributed import DistributedContext
from algorithms.system.transfers import upload
from algorithms.trajectory import Trajectory
from rewards.errors import RunError

log = logging.getLogger(__name__)

MAX_GAP = 1.0  # the largest mean log-prob gap allowed between vLLM and the policy; rounding gives hundredths
STALE_RATIOS = (0.5, 5.0)  # an older policy's token gets no weight outside these, as in TRL's AsyncGRPOTrainer


class ImportanceSampling:
    """The truncated importance weights of one rollout: the old policy's token probabilities over the sampler's.

    Tensors are [completions, tokens].
    """

    def __init__(self, trajectories: Sequence[Trajectory], cap: float, *, may_lag: bool = False) -> None:
        self.may_lag = may_lag
        self.is_stale = torch.tensor([[one.policy_lag > 0] for one in trajectories])
        self.sampler = pad_sequence([torch.tensor(one.sampler_logprobs) for one in trajectories], True)
        self.log_ratios = torch.full_like(self.sampler, torch.nan)
        self.cap = cap

    def log_ratios_of(self, rows: list[int], outputs: Outputs) -> Tensor:
        """Return each token's log-ratio of the old policy's probability to the sampler's, on the outputs' device.

        `rows` are completions' indices in the rollout, and `outputs` is the policy's pass on them before any update.
        """
        own = outputs.logprobs.detach() - (0 if outputs.log_support is None else outputs.log_support)
        return own.float() - upload(self.sampler[rows, : own.size(1)], own.device)

    def record(self, rows: list[int], log_ratios: Tensor) -> None:
        """Keep these completions' log-ratios, a tensor of the host's, for later updates and for the metrics."""
        self.log_ratios[rows, : log_ratios.size(1)] = log_ratios

    def weights(self, rows: list[int], log_ratios: Tensor) -> Tensor:
        """Return the capped importance weight of each token, from the log-ratios of the completions at indices `rows`.

        The weight is 1 where vLLM gave no log-prob, and 0 for a stale token (one sampled by older weights) whose ratio
        is outside `STALE_RATIOS`.
        """
        is_stale = upload(self.is_stale[rows], log_ratios.device)
        return _ratios(log_ratios).clamp(max=self.cap) * ~_is_dropped(log_ratios, is_stale)

    def metrics(self, ranks: DistributedContext, mask: Tensor) -> dict[str, float]:
        """Return metrics of how far sampler and policy differ, under TRL's names. Every rank must call this.

        Each rank sends a few numbers, and no tensor. Raises RunError if the gap shows that vLLM runs another model.
        """
        is_known = mask.bool() & self.log_ratios.isfinite()
        known = self.log_ratios[is_known].double()
        dropped = _is_dropped(self.log_ratios, self.is_stale)[is_known].double()
        mine = [*map(_Summary.of, (known.abs(), known.exp().clamp(max=self.cap), dropped))] if len(known) else None
        unknown = int((mask.bool() & self.sampler.isnan()).sum())
        of_each_rank, unknown_counts = zip(*ranks.gather((mine, unknown)), strict=True)
        found = [summaries for summaries in of_each_rank if summaries]
        if sum(unknown_counts) > sum(gaps.tokens for gaps, _, _ in found):
            raise RunError(
                "Most of vLLM's log-probabilities are not numbers, so it does not run this model properly. Resume "
                "with rollout.engine=builtin."
            )
        if not found:
            return {}
        gaps, ratios, drops = map(_Summary.joined, zip(*found, strict=True))
        if gaps.mean > MAX_GAP and not self.is_stale.any():
            raise RunError(
                f"vLLM's log-probabilities are {gaps.mean:.2g} from the policy's on average, so it does not run the "
                "same model. Resume with rollout.engine=builtin."
            )
        if drops.mean > 0.5:
            log.warning(
                "%.0f%% of the tokens are too far from the policy to learn from. Lower train.learning_rate or "
                "rollout.max_staleness. If it stays so, try rollout.max_staleness=0, which checks vLLM's weights.",
                100 * drops.mean,
            )
        named = {"sampling_logp_difference/mean": gaps.mean, "sampling_logp_difference/max": gaps.max}
        named |= {f"importance_sampling_ratio/{name}": getattr(ratios, name) for name in ("min", "mean", "max")}
        if self.may_lag:
            named["dropped_token_share"] = drops.mean
        return {f"sampling/{name}": value for name, value in named.items()}


def _ratios(log_ratios: Tensor) -> Tensor:
    return log_ratios.nan_to_num(0.0).exp()


def _is_dropped(log_ratios: Tensor, is_stale: Tensor) -> Tensor:
    ratios = _ratios(log_ratios)
    return is_stale & (ratios != ratios.clamp(*STALE_RATIOS))


class _Summary(NamedTuple):
    """The count, mean and extremes of per-token values, in a form that can be combined across ranks."""

    tokens: int
    mean: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Tensor) -> "_Summary":
        return cls(len(values), values.mean().item(), values.min().item(), values.max().item())

    @classmethod
    def joined(cls, parts: Sequence["_Summary"]) -> "_Summary":
        counts, means, least, most = zip(*parts, strict=True)
        return cls(sum(counts), statistics.fmean(means, counts), min(least), max(most))
