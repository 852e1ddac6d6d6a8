"""A decoding step in plain torch: on CPUs, and on a GPU whose Triton kernels have failed their check."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from algorithms.engines.builtin.decoders import Decoder
from algorithms.engines.builtin.kv_cache import KVCache, Place
from algorithms.models.recurrent.delta_net import Projected
from algorithms.system.device import float_scores


class PlainStep:
    """Computes the next-token logits of a batch's first `rows` sequences. The caller advances `tokens` and `cached`."""

    def __init__(
        self, decoder: Decoder, cache: KVCache, places: Mapping[int, Place], rows: int, spans: Sequence[int]
    ) -> None:
        """`places` has the sequences to decode, by their index in the batch. For `spans`, see `PlainLayout`."""
        self.decoder = decoder
        self.cache = cache
        self.spans = spans
        state = decoder.policy.tensor(plain_state(cache, places, rows))
        self.tokens, self.cached, self.prefixes, self.cells, self.starts = state

    def logits(self) -> Tensor:
        layout = PlainLayout(self.cache, self.cells, self.prefixes, self.cached, self.spans)
        return self.decoder(self.tokens, self.starts + self.cached, layout, with_kernels=False)


def plain_state(cache: KVCache, places: Mapping[int, Place], rows: int) -> list[tuple[int, ...]]:
    """For each of `rows` sequences: its token, its own and its prompt's cached tokens, and its cell among the queries.

    Last comes the position of its first own token. An idle sequence reads token 0 at position 0, into the spare place
    at the end of its part of the cache.
    """
    cells = {seat: place.slot * cache.rows_per_slot + place.member for seat, place in places.items()}
    unused = itertools.filterfalse(set(cells.values()).__contains__, itertools.count())
    spare = cache.seat_length - 1
    columns = [
        (place.token, place.cached, place.prefix, cells[seat], place.prefix + place.shift)
        if (place := places.get(seat))
        else (0, spare, -spare, next(unused), -spare)
        for seat in range(rows)
    ]
    return [*zip(*columns, strict=True)]


class PlainLayout:
    """The attention layout of a decoding step in plain torch, which adds one token to each of the first sequences.

    Its shapes depend on no tensor's values. The queries are also laid out in a grid of [slots, rows_per_slot], a slot
    being one cached prompt, so that one matmul reads a prompt's keys for all the sequences that share it.
    """

    def __init__(self, cache: KVCache, cells: Tensor, prefixes: Tensor, cached: Tensor, spans: Sequence[int]) -> None:
        """Build the step's attention mask from `cells`, `prefixes` and `cached`, which have one entry per sequence.

        They are its index in the grid that groups queries by prompt, the number of cached prompt tokens that it sees,
        and the number of its own tokens cached so far. A sequence attends over as many positions of its own cache as
        the least of the ascending `spans` that holds its tokens.
        """
        self.cache = cache
        self.cells = cells
        self.cached = cached
        self.spans = spans
        places = torch.arange(max(cache.slot_length, spans[-1], len(cells)), device=cells.device)
        seen = [places[: cache.slot_length] < prefixes[:, None], places[: spans[-1]] <= cached[:, None]]
        self.mask = torch.cat(seen, dim=1).float().log()[:, None, None]  # 0 or -inf
        self.seats = places[: len(cells)]
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        _, kv_heads, rows, size = key.shape
        for own, new in zip(self.cache.own[layer], (key, value), strict=True):
            own[self.seats, :, self.cached] = new[0].transpose(0, 1)
        query = query[0].transpose(0, 1).reshape(rows * kv_heads, -1, size)  # the heads that share keys, side by side
        to_prompt = self._by_row(
            float_scores(self._by_slot(query), self.cache.shared[layer][0].flatten(0, 1)), kv_heads
        )
        found = self._attend_over(self.spans[-1], layer, query, to_prompt, scale)
        for span in reversed(self.spans[:-1]):
            narrower = self._attend_over(span, layer, query, to_prompt, scale)
            found = narrower.where(self.cached[:, None, None] < span, found)
        return found[None]

    def recur(self, layer: nn.Module, inputs: Projected) -> Tensor:
        return self.cache.states.step(layer, inputs)

    def _attend_over(self, span: int, layer: nn.Module, query: Tensor, to_prompt: Tensor, scale: float) -> Tensor:
        """Attend over each sequence's prompt and the first `span` positions of its own part of the KV cache.

        `to_prompt` holds the queries' scores against the prompt's keys. Returns [sequences, heads, head_dim].
        """
        rows = len(self.seats)
        prompt_values = self.cache.shared[layer][1]
        keys, values = (own[:rows, :, :span].flatten(0, 1) for own in self.cache.own[layer])
        scores = torch.cat([to_prompt, float_scores(query, keys)], dim=-1)
        masked = torch.add(self.mask[..., : scores.size(-1)], scores.unflatten(0, (rows, -1)), alpha=scale)
        on_prompt, on_own = masked.softmax(-1).to(values.dtype).flatten(0, 1).split([to_prompt.size(-1), span], dim=-1)
        from_prompt = torch.bmm(self._by_slot(on_prompt), prompt_values.flatten(0, 1))
        return self._by_row(from_prompt, prompt_values.size(1)).baddbmm_(on_own, values).view(rows, -1, values.size(-1))

    def _by_slot(self, x: Tensor) -> Tensor:
        """Group per-sequence values by their slot (cached prompt), so that one matmul serves all who share a prompt.

        [rows * kv_heads, repeats, n] becomes [slots * kv_heads, rows_per_slot * repeats, n], where a row is a sequence
        and `repeats` is the query heads per key head. Unused places repeat row 0.
        """
        kv_heads = len(x) // len(self.seats)
        return x.index_select(0, self._order(kv_heads)[0]).view(self.cache.slots * kv_heads, -1, x.size(-1))

    def _by_row(self, x: Tensor, kv_heads: int) -> Tensor:
        """Regroup a tensor that is grouped by cached prompt as [sequences * kv_heads, query heads per key head, n].

        This is the inverse of `_by_slot`.
        """
        return x.view(len(x) * self.cache.rows_per_slot, -1, x.size(-1)).index_select(0, self._order(kv_heads)[1])

    def _order(self, kv_heads: int) -> tuple[Tensor, Tensor]:
        """The indices that regroup (sequence, key head) pairs by cached prompt, and those that undo it.

        All layers share them.
        """
        if kv_heads not in self._orders:
            slots = self.cache.slots
            members = self.cache.rows_per_slot
            places = torch.arange(slots * kv_heads * members, device=self.cells.device)
            back = places.view(slots, kv_heads, members).transpose(1, 2).flatten(0, 1)[self.cells].flatten()
            to_grid = torch.zeros_like(places).scatter_(0, back, places[: len(back)])
            self._orders[kv_heads] = to_grid, back
        return self._orders[kv_heads]
