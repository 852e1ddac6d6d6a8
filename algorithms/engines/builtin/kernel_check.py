"""The start-up check of a GPU's decoding kernels against plain torch, at the model's own shape of heads."""

import functools

import torch
from torch import Tensor, nn

from algorithms.engines.builtin.fused_step import FusedLayout, cache_table, fused_state
from algorithms.engines.builtin.kv_cache import Heads, KVCache, Place
from algorithms.engines.builtin.plain_step import PlainLayout, plain_state
from algorithms.engines.sampler import plain_block_logsumexp
from algorithms.models.fused import operators
from algorithms.models.kernels import TRITON_NEEDS, disagreement, random_inputs
from algorithms.system.slow_paths import fall_back
from algorithms.system.transfers import upload_integers


@functools.cache
def trusts_decoding_kernels(device: torch.device, heads: Heads) -> bool:
    """Whether the decoding kernels pass their check on this device, for such attention heads. Reports once if not."""
    if problem := decoding_kernel_problem(device, heads):
        cost = "A decoding step moves about twice the bytes, and Python launches its operators one by one."
        fall_back("the decoding kernels", problem, f"{cost} {TRITON_NEEDS}")
    return not problem


def decoding_kernel_problem(device: torch.device, heads: Heads) -> str | None:
    """Return how a decoding kernel differs from plain torch, or None if all differ only by rounding."""
    shapes = (33, 2 * 136), (33, 20), (2 * 136, 20), (2, 9 * operators.LOGITS_PER_BLOCK + 5)
    both, low_rank, lora_up, logits = (one.detach() for one in random_inputs(device, heads.dtype, *shapes))
    gate, up = torch.addmm(both, low_rank, lora_up.T).chunk(2, dim=1)
    return (
        disagreement(lambda: _attended(device, heads, fused=True), lambda: _attended(device, heads, fused=False))
        or disagreement(lambda: operators.swiglu(both, low_rank, lora_up), lambda: nn.functional.silu(gate) * up)
        or disagreement(
            lambda: operators.block_logsumexp(logits, 0.3).softmax(-1),
            lambda: plain_block_logsumexp(logits, 0.3).softmax(-1),
        )
    )


@torch.no_grad()
def _attended(device: torch.device, heads: Heads, *, fused: bool) -> Tensor:
    """The results of two decoding steps over a random KV cache, of which the second reads what the first has written.

    The sequences have several lengths. Two share a prompt, one has no cached prompt, and one between them is idle.
    """
    places = {0: Place(0, 70, 67, 1, 0), 2: Place(0, 0, 0, 0, 0), 3: Place(0, 3, 67, 1, 1)}
    rows = 4
    sizes = heads.key_size, heads.value_size
    shapes = [(count, heads.keys, 80, size) for count in (2, rows) for size in sizes]
    shapes += [(2, heads.queries, rows, heads.key_size), *((2, heads.keys, rows, size) for size in sizes)]
    tensors = [one.detach() for one in random_inputs(device, heads.dtype, *shapes)]
    layer = nn.Identity()
    cache = KVCache(2, 80, 2, rows, 80, {layer: tensors[:2]}, {layer: tensors[2:4]})
    found = []
    for step in range(2):
        layout: FusedLayout | PlainLayout
        if fused:
            table = upload_integers(cache_table(cache), device)
            layout = FusedLayout(
                {layer: table[0]}, upload_integers(fused_state(places, rows), device)[1:-1], cache.states
            )
        else:
            _, cached, prefixes, cells, _ = upload_integers(plain_state(cache, places, rows), device)
            layout = PlainLayout(cache, cells, prefixes, cached, [80])
        query, key, value = (both_steps[step, None] for both_steps in tensors[4:])
        attended = layout.attend(layer, query, key, value, 8 / heads.key_size**0.5)
        found += [attended[0, seat] for seat in places]
        places = {seat: place._replace(cached=place.cached + 1) for seat, place in places.items()}
    return torch.stack(found)
