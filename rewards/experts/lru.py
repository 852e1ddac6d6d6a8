"""The hits of an LRU cache of every size at once (Mattson's stack algorithm).

Keep all experts in a list, the latest used first. A cache of size C holds exactly the first C of them. So an access
hits in every cache larger than the depth at which it finds its expert.
"""

import itertools
from collections.abc import Sequence


def hits_by_size(
    warm_up: Sequence[int], tokens: Sequence[Sequence[int]], counted: Sequence[bool], experts: int
) -> list[int]:
    """Item C is the hits of a cache of C experts. `warm_up` and the tokens that do not count only fill it."""
    latest_first = list(dict.fromkeys(reversed(warm_up)))
    found_at = [0] * experts
    for accesses, counts in zip(tokens, counted, strict=True):
        for expert in accesses:
            if expert in latest_first:
                depth = latest_first.index(expert)
                found_at[depth] += counts
                del latest_first[depth]
            latest_first.insert(0, expert)
    return [0, *itertools.accumulate(found_at)]
