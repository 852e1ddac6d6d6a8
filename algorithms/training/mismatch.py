"""Correct for a sampler that is not quite the policy: truncated importance sampling.

vLLM has kernels of its own and rounds merged adapters, so it draws a token a little more or less often than the policy
would. Each token's advantage is weighted by the ratio of the two. With top-k the sampler's probabilities add up to 1
over the tokens that it kept, so the policy's must too, or the ratio would mostly measure what top-k cut off.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from algorithms.models.policy import Outputs
from algorithms.rollout.samples import Sample
from rewards.support.errors import RunError

MAX_GAP = 1.0  # rounding gives hundredths


class Mismatch:
    """Of one rollout. Tensors are [completions, tokens]."""

    def __init__(self, samples: Sequence[Sample], cap: float) -> None:
        self.sampler = pad_sequence([torch.tensor(sample.completion.sampler_logprobs) for sample in samples], True)
        self.log_ratios = torch.full_like(self.sampler, torch.nan)
        self.cap = cap

    def measure(self, rows: list[int], outputs: Outputs) -> None:
        """`outputs` are of the policy that sampled."""
        own = outputs.logprobs.detach() - (0 if outputs.log_support is None else outputs.log_support)
        self.log_ratios[rows, : own.size(1)] = own.to(self.sampler) - self.sampler[rows, : own.size(1)]

    @property
    def weights(self) -> Tensor:
        """1 where vLLM gave no number."""
        return self.log_ratios.nan_to_num(0.0).exp().clamp(max=self.cap)

    def metrics(self, every_ranks: Sequence[Tensor], mask: Tensor) -> dict[str, float]:
        """From each rank's `log_ratios`, under TRL's names."""
        known = torch.stack(list(every_ranks)).nanmean(0)[mask.bool()]
        if not len(known := known[known.isfinite()]):
            return {}
        gaps, ratios = known.abs(), known.exp().clamp(max=self.cap)
        if gaps.mean() > MAX_GAP:
            raise RunError(
                f"vLLM's log-probabilities are {gaps.mean():.2g} from the policy's on average, so it does not run the "
                "same model. Resume with rollout.engine=builtin."
            )
        found = {"sampling_logp_difference/mean": gaps.mean(), "sampling_logp_difference/max": gaps.max()}
        found |= {f"importance_sampling_ratio/{name}": getattr(ratios, name)() for name in ("min", "mean", "max")}
        return {f"sampling/{name}": float(value) for name, value in found.items()}
