"""The reference: the model that the KL term holds the policy close to."""

from collections.abc import Callable, Sequence

from torch import Tensor

from algorithms.config.job import Job
from algorithms.models.device import use_fastest_products
from algorithms.models.loading import load_base_model
from algorithms.models.policy import Pair, Policy

Reference = Callable[[Sequence[Pair]], Tensor]


def load_reference(policy: Policy, job: Job) -> Reference | None:
    """Log-probabilities under the starting model. With LoRA that is the policy itself, adapters off."""
    if not job.recipe.algo.beta:
        return None
    if job.recipe.model.lora.r:

        def without_adapters(pairs: Sequence[Pair]) -> Tensor:
            with policy.model.disable_adapter():
                return policy.forward(pairs).logprobs

        return without_adapters
    frozen = Policy(load_base_model(job.recipe.model, job.model_files, policy.device), policy.temperature)
    use_fastest_products(frozen)
    frozen.requires_grad_(False).share_prefix(policy.shares_prefix)
    return lambda pairs: frozen.forward(pairs).logprobs
