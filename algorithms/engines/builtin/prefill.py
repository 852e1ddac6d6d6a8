"""Read several prompts into the KV cache in one forward pass, since a pass costs the host the same however short."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from algorithms.engines.builtin.kv_cache import KVCache
from algorithms.model_input import ModelInput
from algorithms.models.attention import causal_attention
from algorithms.models.packed_attention import VarlenSequences, can_attend_in_one_call
from algorithms.models.policy import Policy
from algorithms.models.recurrent.delta_net import Projected
from algorithms.models.recurrent.tree import SegmentTree
from algorithms.system.transfers import upload, upload_integers


class NewPrompt(NamedTuple):
    """A prompt on its way into the KV cache."""

    model_input: ModelInput
    slot: int  # the part of the cache that its completions will share
    source: int  # the slot of the prompt that was read before it
    start: int  # how many first tokens it has in common with that prompt, which are copied and not computed


def in_passes(prompts: Iterable[NewPrompt], most_tokens: int) -> Iterator[list[NewPrompt]]:
    """Cut prompts, in order, into passes of up to `most_tokens` tokens. A longer prompt gets a pass of its own."""
    together: list[NewPrompt] = []
    tokens = 0
    for prompt in prompts:
        if together and tokens + len(prompt.model_input) > most_tokens:
            yield together
            together = []
            tokens = 0
        together.append(prompt)
        tokens += len(prompt.model_input)
    if together:
        yield together


class Prefill:
    """The attention layout of a pass that writes prompts' keys and values into their slots of the KV cache.

    The pass runs `tokens` at `positions`: of each prompt, what it does not share with the one before.
    """

    def __init__(self, cache: KVCache, prompts: Sequence[NewPrompt], policy: Policy) -> None:
        self.cache = cache
        self.device = device = policy.device
        self.prompts = prompts
        self.first = prompts[0]
        self.key_lengths = [len(prompt.model_input) for prompt in prompts]
        self.query_lengths = [len(prompt.model_input) - prompt.start for prompt in prompts]
        self.tokens = [token for prompt in prompts for token in prompt.model_input.tokens[prompt.start :]]
        positions = [policy.inputs.positions(prompt.model_input.tokens)[..., prompt.start :] for prompt in prompts]
        self.positions = torch.cat(positions, dim=-1)
        # Each prompt's keys, as indices into those copied for the first prompt followed by those that the pass makes.
        seen = [np.arange(self.first.start)]
        edges = itertools.pairwise(itertools.accumulate(self.query_lengths, initial=self.first.start))
        for prompt, own in zip(prompts, edges, strict=True):
            seen.append(np.concatenate([seen[-1][: prompt.start], np.arange(*own)]))
        slots = np.repeat([prompt.slot for prompt in prompts], self.key_lengths)
        places = np.concatenate([np.arange(length) for length in self.key_lengths])
        indices = np.stack([np.concatenate(seen[1:]), slots, places])
        self._seen, self._slots, self._places = upload(torch.from_numpy(indices), device)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache.allocate(layer, query, key, value)
        whole = []  # the prompts' keys and then their values, each [tokens, kv_heads, head_dim]
        for shared, new in zip(self.cache.shared[layer], (key, value), strict=True):
            known = torch.cat([shared[self.first.source, :, : self.first.start], new[0]], dim=1)
            whole.append(known.transpose(0, 1).index_select(0, self._seen))
            shared[self._slots, :, self._places] = whole[-1]
        if can_attend_in_one_call(query, value):
            return self._sequences.attend(query[0].transpose(0, 1), whole[0], whole[1], scale)[None]
        keys, values = (part.transpose(0, 1)[None].split(self.key_lengths, dim=2) for part in whole)
        by_prompt = zip(query.split(self.query_lengths, dim=2), keys, values, strict=True)
        return torch.cat([causal_attention(*parts, scale) for parts in by_prompt], dim=1)

    def recur(self, layer: nn.Module, inputs: Projected) -> Tensor:
        self.cache.states.allocate(layer, self.cache.slots, self.cache.seats, inputs.mixed)
        tree, slots = self._whole_prompts
        outputs, states = tree.run(layer, inputs)
        self.cache.states.keep(layer, slots, states)
        return outputs

    @functools.cached_property
    def _whole_prompts(self) -> tuple[SegmentTree, Tensor]:
        """The prompts as segments for a recurrent layer, and their slots. Decoding reads each one's last token."""
        edges = itertools.pairwise(itertools.accumulate(self.query_lengths, initial=0))
        segments = [range(start, end - 1) for start, end in edges]
        tree = SegmentTree(segments, [[number] for number in range(len(segments))], len(self.tokens), self.device)
        return tree, upload_integers([prompt.slot for prompt in self.prompts], self.device)

    @functools.cached_property
    def _sequences(self) -> VarlenSequences:
        return VarlenSequences(self.query_lengths, self.key_lengths, self.device)
