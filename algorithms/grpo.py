"""GRPO (arXiv 2402.03300): make a completion likelier if it beat the other completions of its prompt.

The group's mean reward takes the place of PPO's critic. DAPO, Dr. GRPO and GSPO are settings of this class.
"""

from dataclasses import dataclass

from torch import Tensor

from algorithms.config.algo import GRPOConfig
from algorithms.losses import Loss, Tokens, Totals, clipped_surrogate, kl_estimate, probability_ratio, reduce_tokens


@dataclass
class GRPO:
    config: GRPOConfig

    def baseline(self, rewards: Tensor) -> Tensor:
        return rewards.nanmean(dim=1, keepdim=True)

    def advantages(self, rewards: Tensor) -> Tensor:
        advantages = rewards - self.baseline(rewards)
        if self.config.scale_rewards != "none":
            pool = rewards if self.config.scale_rewards == "group" else rewards.reshape(1, -1)
            advantages = advantages / (_std_of_rows(pool) + 1e-4)
        return advantages.nan_to_num(0.0)  # no reward, or nothing to compare it with: no push either way

    def loss(self, tokens: Tokens, totals: Totals) -> Loss:
        config = self.config
        ratio = probability_ratio(tokens, config.importance_sampling_level)
        loss, logged = clipped_surrogate(
            ratio, tokens.advantages, config.epsilon, config.epsilon_high or config.epsilon
        )
        if tokens.ref_logprobs is not None:
            kl = kl_estimate(tokens.logprobs, tokens.ref_logprobs)
            if config.use_bias_correction_kl:
                kl = kl * probability_ratio(tokens)
            loss, logged["kl"] = loss + config.beta * kl, kl
        return Loss(reduce_tokens(loss, tokens.mask, totals, config.loss_type), logged)


def _std_of_rows(rewards: Tensor) -> Tensor:
    """The sample standard deviation of each row's numbers, NaN left out."""
    squares = (rewards - rewards.nanmean(dim=1, keepdim=True)).square()
    return (squares.nansum(dim=1, keepdim=True) / (rewards.isfinite().sum(dim=1, keepdim=True) - 1)).sqrt()
