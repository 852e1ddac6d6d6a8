"""Decode in ordinary padded batches, for a model that cannot share prompts. transformers keeps the KV cache."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import GenerationConfig

from algorithms.engines.builtin.request import Request
from algorithms.engines.sampler import Sampler
from algorithms.models.policy import Policy


def padded_batches(requests: list[Request], size: int, longest: float) -> Iterator[list[Request]]:
    """Cut requests into batches of up to `size`, in which no padded sequence grows beyond `longest` tokens.

    A padded batch runs its longest input on until its last completion ends, so those two lengths together must fit.
    """
    batch: list[Request] = []
    longest_input = most_room = 0
    for request in requests:
        length = len(request.so_far)
        needed = max(longest_input, length) + max(most_room, request.room)
        if batch and (len(batch) == size or needed > longest):
            yield batch
            batch = []
            longest_input = most_room = 0
        batch.append(request)
        longest_input = max(longest_input, length)
        most_room = max(most_room, request.room)
    if batch:
        yield batch


def decode_padded(policy: Policy, requests: list[Request], on_progress: Callable[[], None]) -> None:
    """Add tokens to each turn with transformers' `generate`, but with our sampler and stopping criteria."""
    sampling = requests[0].sampling
    seeds = [request.sampling.seed for request in requests]
    sampler = Sampler(sampling.config, seeds, policy.device, sampling.stop.ids, policy.inputs.unsampled_ids)
    prompts = [request.so_far.tokens for request in requests]
    inputs = policy.inputs.of(prompts, policy.device, padding_side="left")
    width = max(map(len, prompts))
    mask = policy.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

    def allow_only_our_choice(so_far: Tensor, logits: Tensor) -> Tensor:
        on_progress()
        rows = [row for row, request in enumerate(requests) if request.room]
        positions = policy.tensor([requests[row].position for row in rows])
        for row, choice in zip(rows, sampler.choose(logits[rows], rows, positions).tolist(), strict=True):
            requests[row].append(choice)
        chosen = policy.tensor([request.tokens[-1:] for request in requests])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    def all_done(so_far: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(requests),), not any(request.room for request in requests), device=so_far.device)

    model = policy.language_model
    most_tokens = max(request.room for request in requests)
    # generate() fills every setting left out from the checkpoint's own, such as a repetition penalty.
    shipped = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=most_tokens, pad_token_id=0, use_cache=True)
    try:
        model.generate(
            **inputs,
            attention_mask=mask,
            logits_processor=[allow_only_our_choice],
            stopping_criteria=[all_done],
            synced_gpus=False,  # under ZeRO-3, ShardedEngine keeps the ranks in step
        )
    finally:
        model.generation_config = shipped
