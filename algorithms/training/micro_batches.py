"""Cut a step's completions into updates, and those into forward passes that fit in memory."""

import itertools
from collections.abc import Sequence

import numpy as np

from algorithms.models.long_episodes import tokens_of_rows
from algorithms.models.pairs import Scored
from algorithms.system.distributed import DistributedContext


def mini_batches(rows: list[int], group_size: int, size: int | None, seed: tuple[int, ...]) -> list[list[int]]:
    """Cut a step's completions into those of each update. Groups are shuffled whole, to keep sharing their prompt."""
    if size is None:
        return [rows]
    places = np.random.default_rng(seed).permutation(max(rows) // group_size + 1)
    shuffled = sorted(rows, key=lambda row: places[row // group_size])
    return [shuffled[start : start + size] for start in range(0, len(shuffled), size)]


def micro_batches(pairs: Sequence[Scored], ranks: DistributedContext, max_tokens: int, shared: bool) -> list[list[int]]:
    """Split prompt-completion pairs over the ranks, and return this rank's micro-batches as indices into `pairs`.

    Each has up to `max_tokens` tokens. With `shared`, a prompt counts once for all its completions. ZeRO communicates
    in every backward pass, so all ranks must run equally many micro-batches: a rank with fewer gets empty ones.
    """

    def work(plan: list[list[int]]) -> int:
        return sum(tokens_in([pairs[index] for index in batch], shared) for batch in plan)

    # Sharing by tokens suits completions of unequal length, but splits more groups than sharing by number.
    ways = [ranks.shares(range(len(pairs)))]
    if ranks.size > 1:
        ways.append(_shares_by_tokens(pairs, ranks.size))
    candidates = [[_fill(pairs, share, max_tokens, shared) for share in shares] for shares in ways]
    plans = min(candidates, key=lambda plans: max(map(work, plans)))
    mine = plans[ranks.rank]
    return mine + [[] for _ in range(max(map(len, plans)) - len(mine))]


def _shares_by_tokens(pairs: Sequence[Scored], count: int) -> list[Sequence[int]]:
    costs: list[float] = []
    for prompt, members in itertools.groupby(pairs, key=lambda pair: pair.prompt.tokens):
        group = list(members)
        costs += [len(pair.completion) + len(prompt) / len(group) for pair in group]
    middles = np.cumsum(costs) - np.array(costs) / 2
    edges = np.searchsorted(middles, np.linspace(0, sum(costs), count + 1)).tolist()
    return [range(start, end) for start, end in itertools.pairwise(edges)]


def _fill(pairs: Sequence[Scored], indices: Sequence[int], max_tokens: int, shared: bool) -> list[list[int]]:
    def fits(batch: list[int]) -> bool:
        return tokens_in([pairs[index] for index in batch], shared) <= max_tokens

    batches: list[list[int]] = []
    for _, members in itertools.groupby(indices, key=lambda index: pairs[index].prompt.tokens):
        group = list(members)
        # A group that fits stays whole, because each piece of a split group runs the prompt again.
        for piece in [group] if fits(group) else [[index] for index in group]:
            if batches and fits(batches[-1] + piece):
                batches[-1] += piece
            else:
                batches.append(piece)
    return batches


def tokens_in(pairs: Sequence[Scored], shared: bool) -> int:
    """Count the token positions that one forward pass over these prompt-completion pairs computes.

    With `shared`, adjacent pairs with the same prompt compute it once. Without, all are padded to the longest.
    """
    if not shared:
        return tokens_of_rows([row for pair in pairs for row in pair.rows], shared=False)
    prefixes = sum(len(prompt) - 1 for prompt, _ in itertools.groupby(pair.prompt.tokens for pair in pairs))
    return prefixes + sum(tokens_of_rows(pair.rows, shared=True) - len(pair.prompt) + 1 for pair in pairs)
