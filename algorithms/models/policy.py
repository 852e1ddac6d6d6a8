"""The policy: a language model that says how likely it finds each token of some completions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from trl.kernels import ChunkedLogProbFunction

from algorithms.models import attention
from algorithms.models.experts import load_balancing_loss
from algorithms.models.inputs import Rows, TextInputs
from algorithms.models.kernels import vocabulary_tile
from algorithms.models.logits import Logits
from algorithms.models.long_episodes import in_bounded_passes
from algorithms.models.longrope import on_both_sides, rope_switch
from algorithms.models.packed_attention import PackedLayout
from algorithms.models.packing import PackedRow
from algorithms.models.pairs import Pair, Scored
from algorithms.models.recurrent.delta_net import follow_layouts
from algorithms.models.routing_replay import packed_routes, padded_routes
from algorithms.system.transfers import upload, upload_integers

SUPPORT_TILE = 128  # tokens whose whole rows of logits exist at a time

LogitsFilter = Callable[[Tensor, Tensor], Tensor]
"""A function that sets to -inf the scores of tokens that may not be sampled at these positions of a completion."""


Heads = Callable[[Tensor, list[Pair], Any, Tensor], dict[str, Tensor]]
"""A function that computes named values for each completion token, such as log-probabilities.

It takes the hidden states that predict those tokens, the pairs, the model body's output, and the states' indices in it.
"""


@dataclass(frozen=True)
class Outputs:
    """What a forward pass gives at each completion token: [completions, longest], padded with 0."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None = None
    load_balancing_loss: Tensor | None = None  # of a mixture of experts; None unless `balance` is set
    log_support: Tensor | None = None  # the log of the probability that `support` keeps; None without one
    hidden: Tensor | None = None  # [completions, longest, width], the output head's input; None unless it is asked for


class Policy(nn.Module):
    """Wraps a transformers causal LM, with or without PEFT, to give log-probs, entropy and values of completions."""

    def __init__(self, model: Any, temperature: float, *, critic: bool = False) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.max_pass_tokens = math.inf  # beyond these, the rows of one episode take several passes
        self.inputs = TextInputs()
        self.before_a_pass: Callable[[], None] = lambda: None  # under ZeRO-3, gathers the weights outside the layers
        self._own_attention = model.config.get_text_config()._attn_implementation
        head = model.get_output_embeddings().weight
        self.vocabulary = int(head.size(0))
        self.value_head = None
        if critic:
            self.value_head = nn.Linear(head.size(1), 1, device=head.device)
            for weight in self.value_head.parameters():  # random values would be noise in the first advantages
                nn.init.zeros_(weight)

    @property
    def language_model(self) -> Any:
        """The transformers model without PEFT's wrapper. Adapters live inside its layers, so they still act."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def context(self) -> int | None:
        """The most tokens that the model can read, or None if its config names no limit."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def shares_prefix(self) -> bool:
        return bool(self.model.config.get_text_config()._attn_implementation == attention.NAME)

    def share_prefix(self, on: bool) -> None:
        """Switch between attention that runs each shared prefix once, and the model's own attention."""
        name = attention.NAME if on else self._own_attention
        model = self.language_model
        model.set_attn_implementation({"text_config": name} if "text_config" in model.config.sub_configs else name)
        follow_layouts(model)

    def forward(
        self,
        pairs: Sequence[Scored],
        temperature: float | None = None,
        *,
        balance: bool = False,
        support: LogitsFilter | None = None,
        hidden: bool = False,
    ) -> Outputs:
        """Score each completion token: its log-probability, the entropy there, and with a critic its value.

        `balance` adds a mixture of experts' load-balancing loss, `support` the log of the probability mass that this
        sampling filter keeps, and `hidden` the last hidden states.
        """

        def heads(states: Tensor, distinct: list[Pair], found: Any, scored: Tensor) -> dict[str, Tensor]:
            # An image in an observation is never predicted, so any id serves for its tokens.
            targets = self.tensor([max(token, 0) for pair in distinct for token in pair.completion])
            lengths = [len(pair.completion) for pair in distinct]
            spans = _spans_by_temperature(distinct, temperature or self.temperature)
            logprobs, entropy = self._head_at(spans, states, targets)
            outputs = {"logprobs": logprobs, "entropy": entropy} | ({"hidden": states} if hidden else {})
            if (critic := self.value_head) is not None:
                # In float32: bfloat16 has too few digits for a difference of values.
                outputs["values"] = states.float() @ critic.weight[0].float() + critic.bias.float()
            if balance:
                logits = [layer.flatten(0, -2).index_select(0, scored) for layer in found.router_logits]
                active = self.model.config.get_text_config().num_experts_per_tok
                outputs["load_balancing_loss"] = load_balancing_loss(logits, active, lengths)
            if support:
                positions = self.tensor([*itertools.chain(*map(range, lengths))])
                outputs["log_support"] = torch.cat(
                    [self._log_support(states[span], positions[span], support, heat) for span, heat in spans]
                )
            return outputs

        return Outputs(**self._per_token(pairs, heads, balance))

    def hidden_states(self, pairs: Sequence[Scored]) -> Tensor:
        """The output head's input at each completion token, [completions, longest, width]. The head is not run."""
        return self._per_token(pairs, lambda states, *_: {"hidden": states}, balance=False)["hidden"]

    def logits(self, hidden: Tensor, counted: Tensor) -> Logits:
        """Return a lazy view of the logits of these hidden states, which computes them a few tokens at a time.

        `counted` marks the tokens at which they are needed.
        """
        trained = tuple(one for one in self.language_model.get_output_embeddings().parameters() if one.requires_grad)
        return Logits(hidden, self._scores, self.vocabulary, counted, trained)

    def _per_token(self, pairs: Sequence[Scored], heads: Heads, balance: bool) -> dict[str, Tensor]:
        """Run the model over prompts and completions, and return named per-token values as [completions, longest].

        `heads` computes those values, such as log-probs, from the last hidden states. `balance` has the model also
        return its router logits, for the load-balancing loss.
        """
        rows = [row for pair in pairs for row in pair.rows]
        run = functools.partial(self._forward, heads=heads, balance=balance)
        if (switch := rope_switch(self.model.config)) is not None:
            run = functools.partial(on_both_sides, run, switch=switch)
        if len(rows) == len(pairs):
            return run(rows)
        outputs = in_bounded_passes(run, rows, self.max_pass_tokens, shared=self.shares_prefix)
        return {name: _joined(values, pairs) for name, values in outputs.items()}

    def _forward(self, pairs: Sequence[Pair], heads: Heads, balance: bool) -> dict[str, Tensor]:
        # A confident policy writes the same completion many times over. Those run once too.
        keys = [(pair.prompt.tokens, tuple(pair.completion), pair.temperature) for pair in pairs]
        by_key = dict(zip(keys, pairs, strict=True))
        numbers = {key: number for number, key in enumerate(by_key)}
        rows = self.tensor([numbers[key] for key in keys])
        distinct = list(by_key.values())
        tokens, options, scored = self._shared_row(distinct) if self.shares_prefix else self._ordinary_rows(distinct)
        found = self._body(tokens, **options, **({"output_router_logits": True} if balance else {}))
        outputs = heads(found.last_hidden_state.flatten(0, 1).index_select(0, scored), distinct, found, scored)
        lengths = [len(pair.completion) for pair in distinct]
        # Not x[rows], whose backward pass adds in an order that varies from run to run.
        return {name: pad_sequence(x.split(lengths), True).index_select(0, rows) for name, x in outputs.items()}

    def _shared_row(self, pairs: Sequence[Pair]) -> tuple[Rows, dict[str, Any], Tensor]:
        """Pack the pairs into one row of tokens in which each shared prefix occurs once.

        Also returns the forward pass's options, and the indices of the hidden states that predict the completions.
        """
        row = PackedRow.of(pairs)
        positions = upload(self.inputs.packed_positions(row), self.device)
        options: dict[str, Any] = {"position_ids": positions, "layout": PackedLayout(row, self.device)}
        if any(pair.routes is not None for pair in pairs):
            options["routes"] = upload(packed_routes(row, pairs), self.device)
        return [row.tokens], options, self.tensor(row.scored)

    def _ordinary_rows(self, pairs: Sequence[Pair]) -> tuple[Rows, dict[str, Any], Tensor]:
        """Give each pair a row of tokens, which will be padded at its end where no causal model can see it.

        Also returns the forward pass's options, and the indices of the hidden states that predict the completions.
        """
        rows = [[*pair.prompt.tokens, *pair.completion[:-1]] for pair in pairs]
        width = max(map(len, rows))
        scored = [
            row * width + len(pair.prompt) - 1 + at
            for row, pair in enumerate(pairs)
            for at in range(len(pair.completion))
        ]
        options = {}
        if any(pair.routes is not None for pair in pairs):
            options["routes"] = upload(padded_routes(pairs, width), self.device)
        return rows, options, self.tensor(scored)

    def _body(self, rows: Rows, **options: Any) -> Any:
        """Run the model over rows of token ids up to its last hidden states, without the output head."""
        self.before_a_pass()
        anchor = self.inputs.gradient_anchor(rows)
        found = self.language_model.base_model(**self.inputs.of(rows, self.device), **options, use_cache=False)
        if isinstance(anchor, Tensor):
            found.last_hidden_state = found.last_hidden_state + anchor
        return found

    def run_through(
        self, tokens: Sequence[int], layout: attention.Layout | None = None, positions: Tensor | None = None
    ) -> None:
        """Run tokens only for their side effects: the keys that the layout caches, or what a hook captures.

        Without `layout` and `positions`, which `inputs.positions` gives, they are one sequence from its start.
        """
        if self.shares_prefix and layout is None:
            layout = PackedLayout(PackedRow.of([Pair.of(tokens[:1], [*tokens[1:], 0])]), self.device)
        positions = self.inputs.positions(tokens) if positions is None else positions
        shared = {"layout": layout} if layout else {}
        self._body([tokens], position_ids=upload(positions, self.device), **shared)

    def next_logits(self, tokens: Tensor, positions: Tensor, layout: attention.Layout) -> Tensor:
        """One decoding step through transformers' forward pass: [tokens] in, [tokens, vocabulary] out."""
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        logits: Tensor = self.language_model(**inputs, layout=layout, use_cache=False).logits
        return logits[0]

    def _head_at(self, spans: list[tuple[slice, float]], hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each target token and the entropy there, with a temperature for each span."""
        if len(spans) == 1:
            return self._head(hidden, targets, spans[0][1])
        logprobs, entropy = zip(*(self._head(hidden[span], targets[span], heat) for span, heat in spans), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    def _head(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability of each target token, and the entropy there, from the hidden state that predicts it.

        TRL's fused head goes through the vocabulary in tiles, so logits of [tokens, vocabulary] never exist.
        """
        head = self.language_model.get_output_embeddings()
        scale, softcap = self._logit_transform
        tile = min(vocabulary_tile(hidden.device), head.weight.size(0))
        logprobs, entropy, *_ = ChunkedLogProbFunction.apply(
            hidden, head.weight, head.bias, targets, temperature, tile, softcap, scale, ("entropy",)
        )
        return logprobs, entropy

    @property
    def _logit_transform(self) -> tuple[float, float | None]:
        """The factor and the soft cap, if any, that the model applies to its logits.

        Cohere multiplies its logits, Granite divides them and Gemma caps them. The start-up probe catches other ways.
        """
        config = self.model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return scale, getattr(config, "final_logit_softcapping", None)

    def _scores(self, hidden: Tensor, temperature: float | None = None) -> Tensor:
        """Whole rows of logits, in float32 and divided by the temperature, which by default is the policy's."""
        temperature = temperature or self.temperature
        scale, softcap = self._logit_transform
        logits: Tensor = self.language_model.get_output_embeddings()(hidden).float()
        if softcap:
            return softcap / temperature * (logits * (scale / softcap)).tanh()
        return logits * (scale / temperature)

    @torch.no_grad()
    def _log_support(self, hidden: Tensor, positions: Tensor, support: LogitsFilter, temperature: float) -> Tensor:
        """Return for each token the log of the probability mass that the sampling filters, such as top-k, keep.

        Top-k needs the logits of the whole vocabulary, so they are computed a few tokens at a time.
        """
        found = []
        for states, at in zip(hidden.split(SUPPORT_TILE), positions[:, None].split(SUPPORT_TILE), strict=True):
            scores = self._scores(states, temperature)
            found.append(support(scores, at).logsumexp(-1) - scores.logsumexp(-1))
        return torch.cat(found)

    def tensor(self, values: Sequence[Any]) -> Tensor:
        """Whole numbers, such as token ids, as a tensor on the model's device."""
        return upload_integers(values, self.device)


def _spans_by_temperature(pairs: Sequence[Pair], usual: float) -> list[tuple[slice, float]]:
    """Cut the pairs' completion tokens, laid end to end, into spans that were sampled at one temperature."""
    spans = []
    start = 0
    for temperature, run in itertools.groupby(pairs, key=lambda pair: pair.temperature or usual):
        end = start + sum(len(pair.completion) for pair in run)
        spans.append((slice(start, end), temperature))
        start = end
    return spans


def _joined(values: Tensor, pairs: Sequence[Scored]) -> Tensor:
    """Turn padded per-token values of each scored sequence into padded values of each episode.

    An episode whose context was rewritten is scored as several sequences, whose values are concatenated.
    """
    by_row = iter(values)
    return pad_sequence([torch.cat([next(by_row)[: len(row.completion)] for row in pair.rows]) for pair in pairs], True)
