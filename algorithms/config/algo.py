"""The `algo` settings. Names are TRL's."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt


@dataclass
class AlgoConfig:
    """What the loop needs to know about any algorithm."""

    _target_: str = "???"
    """The algorithm's class: an import path, or file.py:name."""
    args: dict[str, Any] = field(default_factory=dict)
    """More keyword arguments for that class."""
    num_generations: Annotated[int, Ge(2)] = 8
    """Completions per prompt: the size of a group."""
    num_iterations: Annotated[int, Ge(1)] = 1
    """Updates per rollout. Clipping only acts from the second on."""
    beta: Annotated[float, Ge(0)] = 0.0
    """Weight of the KL divergence from the starting model. At 0 no reference is loaded or run."""
    mask_truncated_completions: bool = False
    """Leave completions that were cut off out of the loss and its denominator."""

    @property
    def runs_stock_trl(self) -> bool:
        return self._target_.startswith("algorithms.trl_adapter.")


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
