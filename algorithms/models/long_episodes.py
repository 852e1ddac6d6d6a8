"""Score an episode of many rows in the memory of one micro-batch.

An episode whose context is rewritten has a prompt for each row, so its rows together may far exceed a micro-batch. Its
loss needs all of them at once, as GSPO's ratio does. So they take several forward passes that keep no activations, and
the backward pass repeats each in turn.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from algorithms.models.packing import KEYS_PER_TOKEN, common_length
from algorithms.models.pairs import Pair


def in_bounded_passes(
    run: Callable[[list[Pair]], dict[str, Tensor]], rows: Sequence[Pair], max_tokens: float, *, shared: bool
) -> dict[str, Tensor]:
    """Call the forward pass `run` on up to `max_tokens` tokens at a time, and join its tensors of [rows, tokens].

    With `shared`, a pass computes the common prefix of its rows once.
    """
    passes: list[list[Pair]] = []
    for row in rows:
        if passes and tokens_of_rows([*passes[-1], row], shared=shared) <= max_tokens:
            passes[-1].append(row)
        else:
            passes.append([row])
    if len(passes) == 1:
        return run(passes[0])
    found = [checkpoint(run, some, use_reentrant=False) if torch.is_grad_enabled() else run(some) for some in passes]
    return {name: pad_sequence([row for outputs in found for row in outputs[name]], True) for name in found[0]}


def tokens_of_rows(rows: Sequence[Pair], *, shared: bool) -> int:
    """The token positions that one forward pass over these rows computes.

    With `shared`, a prefix of several prompts counts once, and then only for the keys that attention copies from it.
    """
    lengths = [len(row.prompt) + len(row.completion) - 1 for row in rows]
    if not shared or len(rows) == 1:
        return len(rows) * max(lengths)
    prefixes = sorted(row.prompt.tokens[:-1] for row in rows)
    saved = sum(map(common_length, prefixes, prefixes[1:]))
    return sum(lengths) - saved + saved // KEYS_PER_TOKEN
