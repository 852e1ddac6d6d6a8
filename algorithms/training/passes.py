"""Forward passes over many completions, shared out among the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from algorithms.models.pairs import DUMMY_PAIR, Scored
from algorithms.models.policy import Policy
from algorithms.models.sharding import is_sharded
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from algorithms.system.transfers import Download
from algorithms.training.micro_batches import micro_batches


@dataclass
class Passes:
    """Cuts completions into micro-batches of up to `max_tokens` tokens for each rank, and runs models over them."""

    ranks: DistributedContext
    control: Control
    max_tokens: int

    def cut(self, pairs: Sequence[Scored], policy: Policy) -> list[list[int]]:
        """Sort prompt-completion pairs by prompt, and return this rank's micro-batches as indices into `pairs`."""
        order = _by_prompt(pairs)
        batches = micro_batches([pairs[index] for index in order], self.ranks, self.max_tokens, policy.shares_prefix)
        return [[order[at] for at in batch] for batch in batches]

    def stop_if_asked(self) -> None:
        """Raise Stopped on every rank if any was asked to stop. Every rank calls this."""
        self.control.stop_if_any_rank_is_asked(self.ranks.gather)

    def until_asked_to_stop(self, batches: Iterable[list[int]], *, may_stop: bool) -> Iterator[list[int]]:
        """Yield the micro-batches. With `may_stop`, raise Stopped between two of them once any rank is asked to stop.

        Every rank iterates. The ranks' votes are read one micro-batch late, when a GPU has more work queued.
        """
        vote = None
        for batch in batches:
            self.control.heartbeat()
            if may_stop:
                is_asked = self.control.stop_reason if self.ranks.size == 1 else vote and vote.result().item()
                if is_asked:
                    self.stop_if_asked()
                vote = self.ranks.vote(bool(self.control.stop_reason))
            yield batch

    @torch.no_grad()
    def forward_and_gather(
        self,
        run: Callable[[list[Scored]], Sequence[Tensor | None]],
        pairs: Sequence[Scored],
        policy: Policy,
        *,
        may_stop: bool = True,
    ) -> list[Tensor]:
        """Call the forward pass `run` on this rank's share of the prompt-completion pairs, without gradients.

        Every rank gets every pair's result, as [tensors that `run` returns, tokens]. `may_stop` lets a stop request
        raise Stopped between micro-batches: pass it only while no weights have changed in this step.
        """
        results = []
        for batch in self.until_asked_to_stop(self.cut(pairs, policy), may_stop=may_stop):
            if batch:
                outputs = torch.stack([x for x in run([pairs[index] for index in batch]) if x is not None], dim=1)
                results.append((batch, Download(outputs)))
            elif is_sharded(policy):  # the other ranks need this one's slices
                run([DUMMY_PAIR])
        mine = [
            row[:, : len(pairs[index].completion)].numpy()
            for batch, outputs in results
            for row, index in zip(outputs.result(), batch, strict=True)
        ]
        found = dict(zip(_by_prompt(pairs), self.ranks.gather_items(mine, len(pairs)), strict=True))
        return [torch.from_numpy(found[index]) for index in range(len(pairs))]

    def padded(
        self,
        run: Callable[[list[Scored]], Sequence[Tensor | None]],
        outputs: int,
        pairs: Sequence[Scored],
        mask: Tensor,
        policy: Policy,
        *,
        may_stop: bool = True,
    ) -> Tensor:
        """Call the forward pass `run`, without gradients, on the prompt-completion pairs that have a token in `mask`.

        `run` returns `outputs` tensors. Every rank gets them all, zero-padded to [outputs, completions, tokens].
        `may_stop` lets a stop request raise Stopped between micro-batches.
        """
        results = mask.new_zeros(outputs, *mask.shape)
        rows = counted_rows(mask)
        found = self.forward_and_gather(run, [pairs[row] for row in rows], policy, may_stop=may_stop)
        for row, values in zip(rows, found, strict=True):
            results[:, row, : values.size(1)] = values
        return results


def counted_rows(mask: Tensor) -> list[int]:
    """The indices of the completions that have at least one token in the loss."""
    return mask.any(1).nonzero()[:, 0].tolist()


def _by_prompt(pairs: Sequence[Scored]) -> list[int]:
    """Return the indices of prompt-completion pairs, sorted by prompt.

    Prompts with a common prefix, such as a database schema, then meet in a micro-batch.
    """
    return sorted(range(len(pairs)), key=lambda index: pairs[index].prompt.tokens)
