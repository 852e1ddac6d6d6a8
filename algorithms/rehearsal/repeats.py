"""Micro-batches in a rehearsal. A step may have hundreds, and those of one shape all need the same."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from algorithms.models.pairs import Scored
from algorithms.models.policy import Policy
from algorithms.rehearsal.meta_gpu import MetaGpu
from algorithms.training.passes import Passes


class SkippingRepeats(list[list[int]]):
    """A list of micro-batches for a simulated GPU, whose iterator skips those of a shape that it has run already.

    A skipped one only has its host syncs counted. Each shape is yielded twice, since the first pass creates the
    gradients. The last micro-batch is always yielded, since its pass completes them.
    """

    def __init__(self, batches: list[list[int]], pairs: Sequence[Scored], gpu: MetaGpu) -> None:
        super().__init__(batches)
        self.pairs = pairs
        self.gpu = gpu

    def __iter__(self) -> Iterator[list[int]]:
        syncs: dict[object, list[int]] = collections.defaultdict(list)  # of each pass that ran, by its shape
        for batch in super().__iter__():
            pairs = [self.pairs[index] for index in batch]
            prompts = len({pair.prompt.tokens for pair in pairs})
            seen = syncs[prompts, *((len(pair.prompt), len(pair.completion)) for pair in pairs)]
            if len(seen) == 2 and batch is not self[-1]:
                self.gpu.add_skipped_syncs(seen[-1])
                continue
            before = self.gpu.syncs.total()
            yield batch
            seen.append(self.gpu.syncs.total() - before)


@dataclass
class SkippingPasses(Passes):
    """Runs models over micro-batches on a simulated GPU, but only over two of each shape, and the last."""

    gpu: MetaGpu

    def cut(self, pairs: Sequence[Scored], policy: Policy) -> list[list[int]]:
        return SkippingRepeats(super().cut(pairs, policy), pairs, self.gpu)
