"""The built-in engine: generate completions with the very weights that are being trained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from algorithms.config.rollout import RolloutConfig
from algorithms.models.policy import Policy
from algorithms.rollout.cache import DecodeCache, Prefill
from algorithms.rollout.sampling import Request, Sampler


@dataclass
class Engine:
    policy: Policy
    config: RolloutConfig
    stop_ids: frozenset[int]
    batch_size: int
    on_token: Callable[[], None] = lambda: None  # may raise, to drop the work

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        """Each request's tokens, with the stop token if it reached one."""
        run = self._generate_shared if self.policy.shares_prefix else self._generate_ordinary
        batches = [requests[start : start + self.batch_size] for start in range(0, len(requests), self.batch_size)]
        return [tokens for batch in batches for tokens in run(batch, Sampler(self.config, batch, self.policy.device))]

    def _generate_shared(self, requests: Sequence[Request], sampler: Sampler) -> list[list[int]]:
        cache = self._prefill(requests)
        completions: list[list[int]] = [[] for _ in requests]
        live = list(range(len(requests)))
        tokens = [request.prompt[-1] for request in requests]
        for position in range(self.config.max_completion_length):
            self.on_token()
            positions = [len(requests[row].prompt) - 1 + position for row in live]
            tokens = sampler.choose(self.policy.next_logits(tokens, positions, cache), live, position).tolist()
            cache.position += 1
            for row, token in zip(live, tokens, strict=True):
                completions[row].append(token)
            going_on = [index for index, token in enumerate(tokens) if token not in self.stop_ids]
            if not going_on:
                break
            if len(going_on) < len(live):
                cache.keep(going_on)
                live, tokens = [live[index] for index in going_on], [tokens[index] for index in going_on]
        return completions

    def _prefill(self, requests: Sequence[Request]) -> DecodeCache:
        """Run each distinct prompt once. Its last token is left for the first decoding step."""
        numbers: dict[tuple[int, ...], int] = {}
        prompt_of_row = [numbers.setdefault(tuple(request.prompt), len(numbers)) for request in requests]
        prefills = [Prefill() for _ in numbers]
        for prompt, prefill in zip(numbers, prefills, strict=True):
            self.on_token()
            prefix = list(prompt[:-1] or prompt)  # a model cannot run on nothing; the stand-in is masked as padding
            self.policy.hidden_states([prefix], [list(range(len(prefix)))], prefill)
        prefix_lengths = self.policy.tensor([len(prompt) - 1 for prompt in numbers])
        return DecodeCache(prefills, prefix_lengths, prompt_of_row, self.config.max_completion_length)

    def _generate_ordinary(self, requests: Sequence[Request], sampler: Sampler) -> list[list[int]]:
        """For models that cannot share a prompt. transformers runs their cache, and our sampler still chooses."""
        prompts = [self.policy.tensor(request.prompt) for request in requests]
        input_ids = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        rows, start = list(range(len(requests))), input_ids.size(1)

        def allow_only_our_choice(so_far: Tensor, logits: Tensor) -> Tensor:
            self.on_token()
            chosen = sampler.choose(logits, rows, so_far.size(1) - start)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

        model = self.policy.language_model
        settings = GenerationConfig(
            max_new_tokens=self.config.max_completion_length,
            eos_token_id=sorted(self.stop_ids) or None,
            pad_token_id=min(self.stop_ids, default=0),
            use_cache=True,
        )
        # generate() fills every setting left out from the checkpoint's own, such as a repetition penalty.
        shipped, model.generation_config = model.generation_config, settings
        try:
            output = model.generate(input_ids, attention_mask=mask, logits_processor=[allow_only_our_choice])
        finally:
            model.generation_config = shipped
        return [self._until_stop(tokens) for tokens in output[:, start:].tolist()]

    def _until_stop(self, tokens: list[int]) -> list[int]:
        return next((tokens[: at + 1] for at, token in enumerate(tokens) if token in self.stop_ids), tokens)
