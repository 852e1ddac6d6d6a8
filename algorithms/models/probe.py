"""A start-up check that our way of running a model gives what its own forward pass gives."""

import torch
from torch import Tensor

from algorithms.images.tokens import without_images
from algorithms.models.packing_obstacles import obstacle_to_sharing
from algorithms.models.pairs import Pair
from algorithms.models.policy import Policy
from algorithms.models.vision.vision import Vision
from algorithms.system.slow_paths import fall_back
from rewards.errors import RunError, describe


@torch.no_grad()
def choose_attention(policy: Policy, text_ids: list[int], max_length: int, *, try_sharing: bool) -> None:
    """Switch on attention that computes a shared prompt once, if it matches this model's plain log-probs.

    `try_sharing` allows it. `text_ids` is any text of the kind that the model will see, for the comparison, and
    `max_length` is the run's longest sequence.
    """
    ids = (without_images(text_ids) * 32)[: min(32, max_length)]
    quarter = max(1, len(ids) // 4)
    prompt = ids[:quarter]
    pairs = [
        Pair.of(prompt, ids[-2 * quarter :]),
        Pair.of(prompt, ids[quarter:]),
        Pair.of(ids[:-quarter], ids[-quarter:]),
    ]
    expected = torch.cat([_plain_logprobs(policy, pair) for pair in pairs])
    # In bfloat16 two right ways to compute a log-probability differ in its second digit. 8-bit layers round
    # their inputs by what else is in the batch.
    exact = all(weight.dtype == torch.float32 for weight in policy.parameters())
    tolerance = 1e-3 if exact else 0.1 + 0.05 * expected.abs().mean().item()

    def mismatch() -> str | None:
        rows = zip(policy(pairs).logprobs, pairs, strict=True)
        error = (torch.cat([row[: len(pair.completion)] for row, pair in rows]) - expected).abs().mean().item()
        return None if error < tolerance else f"its log-probabilities come out {error:.2g} from the plain forward's"

    if try_sharing:
        obstacle = obstacle_to_sharing(policy.model.config, max_length, sees=isinstance(policy.inputs, Vision))
        if obstacle is None:
            try:
                policy.share_prefix(True)
                obstacle = mismatch() if policy.shares_prefix else "it does not use transformers' attention registry"
            except Exception as error:
                obstacle = f"it raised {describe(error)}"
        if obstacle is None:
            return
        fall_back("shared prompts", obstacle, "Each completion runs its prompt again, in padded batches.")
        policy.share_prefix(False)
    if problem := mismatch():
        raise RunError(f"This model cannot be trained here: {problem}. Use algo=trl_grpo.")


def _plain_logprobs(policy: Policy, pair: Pair) -> Tensor:
    logits: Tensor = policy.model(input_ids=policy.tensor([[*pair.prompt.tokens, *pair.completion[:-1]]])).logits
    logprobs = (logits[0, len(pair.prompt) - 1 :].float() / policy.temperature).log_softmax(-1)
    return logprobs.gather(-1, policy.tensor(pair.completion)[:, None])[:, 0]
