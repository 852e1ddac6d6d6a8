"""vLLM inside each rank, taking turns with training on its GPU."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch

from algorithms.config.job import Sizes
from algorithms.engines.vllm.backend import ON_CPUS, Sampled, VllmRequest, model_options
from algorithms.engines.vllm.images import VllmImages
from algorithms.engines.vllm.weights import merged_weights
from algorithms.engines.vllm.worker import LOAD_WEIGHTS
from algorithms.images.tokens import has_images
from algorithms.models.actor import Actor
from algorithms.system.device import free_and_total_memory, release_cached_memory
from algorithms.system.distributed import DistributedContext
from algorithms.system.peak_memory import PEAK_MEMORY


def sampled_in(output: Any) -> Sampled:
    """The tokens of one of vLLM's outputs, with their log-probs. Its flat list has the sampled token's first."""
    flat = output.logprobs
    return Sampled(
        list(output.token_ids), [flat.logprobs[start] for start in flat.start_indices], output.routed_experts
    )


def _can_sleep(device: torch.device) -> bool:
    return device.type != "cpu"


class Colocated:
    """A vLLM engine inside the rank's own process, which by default gives its GPU memory back while the rank trains."""

    def __init__(self, actor: Actor, sizes: Sizes, ranks: DistributedContext) -> None:
        settings = actor.recipe.rollout.vllm
        self.device = ranks.device
        self.policy = actor.policy
        self.sleeps = settings.sleep and _can_sleep(ranks.device)
        self.loaded_version = -1
        self.numbers = itertools.count()  # of requests
        self.running: dict[str, tuple[VllmRequest, Future[Sampled]]] = {}
        self.images = VllmImages(actor)
        self.sees = actor.recipe.model.sees
        # To sleep it must switch expandable segments off, and it looks for them only under their older name.
        defaults = {"PYTORCH_CUDA_ALLOC_CONF": os.environ.get("PYTORCH_ALLOC_CONF", "")}
        os.environ |= (ON_CPUS if self.device.type == "cpu" else defaults) | os.environ
        import vllm

        release_cached_memory(ranks.device)
        free, total = free_and_total_memory(ranks.device)
        # The plan may not have known the GPU, so the cache gets what is really left.
        granted = min(settings.memory_share * total if settings.memory_share else sizes.vllm_bytes, 0.9 * free)
        cache_bytes = max(granted - sizes.vllm_bytes_without_cache, sizes.vllm_least_cache_bytes)
        before = PEAK_MEMORY.allocated(self.device)
        self.llm = vllm.LLM(
            model=actor.files.weights,
            **model_options(actor, sizes.generation_batch),
            gpu_memory_utilization=granted / total,  # with the cache's size given, vLLM only checks that it is free
            kv_cache_memory_bytes=int(cache_bytes),
            enable_sleep_mode=self.sleeps,
            distributed_executor_backend="external_launcher",  # in this process, and in the ranks' group
            seed=ranks.rank,
        )
        self.pool_bytes = PEAK_MEMORY.allocated(self.device) - before
        self._sleep()

    @contextlib.contextmanager
    def serving(self, policy_version: int) -> Iterator[None]:
        if self.sleeps:
            release_cached_memory(self.device)
            PEAK_MEMORY.leave_out(self.device, 0)
            self.llm.wake_up(tags=["weights"])
        if self.loaded_version != policy_version:
            self.llm.collective_rpc(LOAD_WEIGHTS, kwargs={"weights_iterator": merged_weights(self.policy)})
            self.llm.reset_prefix_cache()
            if self.sees:
                self.llm.llm_engine.reset_encoder_cache()
            self.loaded_version = policy_version
        if self.sleeps:
            release_cached_memory(self.device)
            self.llm.wake_up(tags=["kv_cache"])
        yield
        self._sleep()

    def _sleep(self) -> None:
        """Have vLLM give its GPU memory back, if it is set to sleep. It then needs the weights again."""
        if self.sleeps:
            self.llm.sleep(level=2)
            PEAK_MEMORY.leave_out(self.device, self.pool_bytes)
            self.loaded_version = -1

    def submit(self, request: VllmRequest) -> Future[Sampled]:
        """Add a request to vLLM's engine directly, since `LLM.generate` takes no new request while it runs."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        name = str(next(self.numbers))
        parameters = SamplingParams(**request.options, output_kind=RequestOutputKind.FINAL_ONLY)
        ids, digests = self.images.split(request.prompt)
        prompt: dict[str, Any] = {"prompt_token_ids": ids}
        if digests:  # under their digests, vLLM encodes each image once
            prompt["multi_modal_data"] = {"image": [*map(self.images.opened, digests)]}
            prompt["multi_modal_uuids"] = {"image": digests}
        self.llm.llm_engine.add_request(name, prompt, parameters)
        return self.running.setdefault(name, (request, Future()))[1]

    def advance(self) -> bool:
        if not self.running:
            return False
        for found in self.llm.llm_engine.step():
            if found.finished:
                request, reply = self.running.pop(found.request_id)
                if has_images(request.prompt):
                    self.images.check(request.prompt, found.prompt_token_ids)
                reply.set_result(sampled_in(found.outputs[0]))
        return True

    def close(self) -> None:
        """Do nothing: a colocated vLLM ends with its process."""
