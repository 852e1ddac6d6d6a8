"""What both ways of running vLLM have in common: inside each rank, or as a server on each node."""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from algorithms.engines.vllm.images import image_options
from algorithms.engines.vllm.worker import EXTENSION
from algorithms.models.actor import Actor
from algorithms.models.experts import experts_by_layer
from algorithms.models.recurrent.delta_net import has_delta_layers

ON_CPUS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
"""Environment variables for vLLM's CPU build, unless the user sets them: it shares the cores, and compiles nothing."""

BATCHED_TOKENS = 4096  # vLLM sets memory aside for a pass over this many


class VllmRequest(NamedTuple):
    """One request to vLLM for a completion of token ids."""

    prompt: list[int]  # with the ids of `images.tokens` for any images
    options: dict[str, Any]  # of vLLM's SamplingParams
    origin: int = 0  # equal for all turns that follow from one prompt, so that they can share a server's cache


class Sampled(NamedTuple):
    """vLLM's reply to one request."""

    tokens: list[int]
    logprobs: list[float]  # of the distribution that each token was drawn from: after temperature and any top-k
    routes: np.ndarray | None = None  # of a mixture of experts: [all tokens but the last, layers, top-k]


class Backend(Protocol):
    """A running vLLM, which takes the policy's weights and answers requests."""

    loaded_version: int  # the steps that the policy had taken when vLLM got its weights

    def serving(self, policy_version: int) -> AbstractContextManager[None]:
        """A block in which vLLM samples with the policy's present weights. Every rank enters it.

        The weights are sent unless vLLM has those of `policy_version` already.
        """

    def submit(self, request: VllmRequest) -> Future[Sampled]:
        """Start sampling a completion."""

    def advance(self) -> bool:
        """Do a little of the sampling that needs the caller's thread, and return whether there was any to do."""

    def close(self) -> None:
        """End vLLM's processes and connections."""


def model_options(actor: Actor, sequences: int) -> dict[str, Any]:
    """The options of vLLM that are the same for a server and inside a rank, for so many sequences at once."""
    on_gpu = actor.policy.device.type != "cpu"
    options: dict[str, Any] = {
        "tokenizer": actor.files.tokenizer,
        "dtype": actor.recipe.model.dtype,
        "max_model_len": actor.max_length,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": max(sequences, min(BATCHED_TOKENS, sequences * actor.max_length)),
        "trust_remote_code": actor.recipe.model.trust_remote_code,
        "worker_extension_cls": EXTENSION,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "enforce_eager": actor.recipe.rollout.vllm.enforce_eager or not on_gpu,  # compiling on a CPU takes minutes
    }
    options |= image_options(actor)
    if experts_by_layer(actor.policy.model):
        options["enable_return_routed_experts"] = True
        if on_gpu:  # vLLM cannot read the routing out of some of its other kernels
            options["moe_backend"] = "triton"
    if has_delta_layers(actor.policy.model.config):
        # A hybrid's cache has blocks of hundreds of tokens. Sharing them takes passes of a whole block, in chunks.
        options["max_num_batched_tokens"] = max(sequences, BATCHED_TOKENS)
        options["enable_prefix_caching"] = on_gpu
    # An image must be read in one pass. The CPU build crashes if it reads a seeded request's prompt in chunks, since
    # a CPU's generator cannot rewind.
    if actor.recipe.model.sees or not on_gpu:
        options["max_num_batched_tokens"] = max(options["max_num_batched_tokens"], actor.max_length)
    return options if on_gpu else options | {"enable_chunked_prefill": False}
