"""Compute a decoding step's logits: with our own decoder for a dense model, and else with transformers."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from algorithms.models.attention import Layout
from algorithms.models.dense.decoder import DenseDecoder, StableCopies
from algorithms.models.dense.family import is_dense
from algorithms.models.lora_merging import merged_lora
from algorithms.models.policy import Policy
from algorithms.models.sharding import is_sharded
from algorithms.system.slow_paths import fall_back
from rewards.errors import describe


class Decoder:
    """Computes next-token logits with our `DenseDecoder` where it applies, and else with transformers.

    The first step checks ours against transformers'. If ours fails, it is not tried again.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.is_ours = policy.shares_prefix and is_dense(policy.language_model)
        self.is_checked = False
        self.ours: DenseDecoder | None = None
        self.addresses: object = None  # equal for as long as all that `ours` reads stays in the same memory
        self._copies = StableCopies()

    @contextlib.contextmanager
    def with_current_weights(self, rows: int, *, merged: bool) -> Iterator[None]:
        """Prepare to decode `rows` rows from the policy's current weights. Decode only within this block.

        With `merged`, decoding uses a float32 copy of the weights with LoRA merged in.
        """
        with contextlib.ExitStack() as stack:
            if self.is_ours:
                self.ours = DenseDecoder(self.policy.language_model, rows, self._copies, merged=merged)
                self.addresses = object() if merged or is_sharded(self.policy) else self._addresses_of_weights()
                stack.callback(setattr, self, "ours", None)
                stack.enter_context(torch.inference_mode() if merged else torch.no_grad())
            elif merged:
                stack.enter_context(merged_lora(self.policy.language_model, rows))
            yield

    def _addresses_of_weights(self) -> list[int]:
        model = self.policy.language_model
        return [one.data_ptr() for one in (*model.parameters(), *model.buffers(), *self._copies.tensors.values())]

    def __call__(self, tokens: Tensor, positions: Tensor, layout: Layout, *, with_kernels: bool) -> Tensor:
        """Return the logits [tokens, vocabulary] that follow these tokens. `with_kernels` allows Triton's kernels."""
        ours = self.ours
        if ours is None:
            return self.policy.next_logits(tokens, positions, layout)

        def our_logits() -> Tensor:
            return ours.head(ours.hidden_states(tokens, positions, layout, with_kernels=with_kernels))

        if not self.is_checked:
            self._check(our_logits, self.policy.next_logits(tokens, positions, layout))
        return our_logits() if self.ours else self.policy.next_logits(tokens, positions, layout)

    def _check(self, our_logits: Callable[[], Tensor], expected: Tensor) -> None:
        """Give our decoder up if it fails, or if its logits differ from transformers', which are `expected`.

        A step writes only its own tokens' keys to the cache, so it is safe to repeat.
        """
        self.is_checked = True
        try:
            if not (problem := self.mismatch(our_logits(), expected)):
                return
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            problem = f"it raised {describe(error):.200}"
        cost = "A token takes transformers' forward pass, with twice the operators and no CUDA graph."
        fall_back("our own decoder", problem, cost)
        self.ours = None
        self.is_ours = False

    def mismatch(self, found: Tensor, expected: Tensor) -> str | None:
        """How two sets of logits, or of hidden states, differ, or None if only by rounding."""
        found, expected = (values - values.mean(-1, keepdim=True) for values in (found.float(), expected.float()))
        error = ((found - expected).norm() / expected.norm().clamp(min=1e-6)).item()
        is_exact = self.policy.language_model.dtype == torch.float32
        return None if error < (1e-3 if is_exact else 0.1) else f"its relative error is {error:.2g}"
