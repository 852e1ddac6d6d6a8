"""The `algo` settings. Names are TRL's."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt


@dataclass
class AlgoConfig:
    """What the loop needs to know about any algorithm."""

    _target_: str = "???"
    """The algorithm's class: an import path, or file.py:name."""
    args: dict[str, Any] = field(default_factory=dict)
    """More keyword arguments for that class."""
    num_generations: Annotated[int, Ge(1)] = 8
    """Completions per prompt: the size of a group."""
    num_iterations: Annotated[int, Ge(1)] = 1
    """Passes over a rollout, which PPO calls epochs. Clipping only acts from the second update on."""
    mini_batch_size: Annotated[int | None, Ge(1)] = None
    """Completions per update, over all ranks. null: the whole rollout."""
    beta: Annotated[float, Ge(0)] = 0.0
    """Weight of the KL divergence from the starting model. At 0 no reference is loaded or run."""
    mask_truncated_completions: bool = False
    """Leave completions that were cut off out of the loss and its denominator."""

    @property
    def runs_stock_trl(self) -> bool:
        return self._target_.startswith("algorithms.trl_adapter.")

    @property
    def has_critic(self) -> bool:
        return False

    @property
    def credits_tokens(self) -> bool:
        """Whether advantages depend on each token's log-probability."""
        return False

    @property
    def compares_within_groups(self) -> bool:
        return True

    @property
    def measures_first(self) -> bool:
        """Whether the rollout takes a pass of its own, because the first update's comes too late or sees too little."""
        return self.credits_tokens or self.mini_batch_size is not None


@dataclass
class GRPOConfig(AlgoConfig):
    loss_type: Annotated[str, Literal["dapo", "grpo", "dr_grpo"]] = "dapo"
    """dapo: mean over all tokens. grpo: mean of each completion's mean. dr_grpo: sum over a constant length."""
    scale_rewards: Annotated[str, Literal["group", "batch", "none"]] = "group"
    """Divide advantages by the standard deviation of the group's rewards, the step's, or not at all."""
    epsilon: Annotated[float, Gt(0), Lt(1)] = 0.2
    """Probability ratios are clipped below at 1 - epsilon."""
    epsilon_high: Annotated[float | None, Gt(0)] = None
    """And above at 1 + epsilon_high. null: epsilon."""
    importance_sampling_level: Annotated[str, Literal["token", "sequence"]] = "token"
    """One ratio per token, or their geometric mean over the completion (GSPO)."""
    use_bias_correction_kl: bool = True
    """Weight the KL estimate by the probability ratio, which makes its gradient unbiased."""


@dataclass
class PPOConfig(AlgoConfig):
    gamma: Annotated[float, Ge(0), Le(1)] = 1.0
    """The discount per token."""
    lam: Annotated[float, Ge(0), Le(1)] = 0.95
    """GAE's lambda. Lower trusts the critic more."""
    cliprange: Annotated[float, Gt(0), Lt(1)] = 0.2
    """Probability ratios are clipped this far from 1."""
    cliprange_value: Annotated[float, Gt(0)] = 0.2
    """And values this far from the rollout's."""
    vf_coef: Annotated[float, Ge(0)] = 0.1
    """Weight of the value loss."""
    whiten_advantages: bool = True
    """Bring advantages to mean 0 and variance 1 over the step's tokens."""
    use_score_scaling: bool = False
    """Divide rewards by the standard deviation of all rewards so far."""
    use_score_norm: bool = False
    """Subtract their mean first."""
    score_clip: Annotated[float | None, Gt(0)] = None
    """Then clip them to plus or minus this."""
    adap_kl_ctrl: bool = True
    """Start the KL coefficient at beta, and adapt it. false: keep it at beta."""
    target: Annotated[float, Gt(0)] = 6.0
    """The KL from the reference, summed over a completion, that it steers towards."""
    horizon: Annotated[int, Ge(1)] = 10_000
    """Over this many completions it changes by about a fifth at most."""
    early_stopping: bool = False
    """Skip a rollout's remaining passes once the policy has moved over 1.5 times target_kl."""
    target_kl: Annotated[float, Gt(0)] = 1.0
    """That KL: per token, from the policy that sampled."""

    @property
    def has_critic(self) -> bool:
        return True

    @property
    def credits_tokens(self) -> bool:
        return True

    @property
    def compares_within_groups(self) -> bool:
        return False
