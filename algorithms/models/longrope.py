"""LongRoPE, as in Phi-3 and Phi-4-mini, gives a sequence other rotary frequencies once it is over a certain length.

transformers chooses by the longest sequence of a batch, so one long sequence would change its neighbours. Here each
token is predicted as if its sequence were alone, which needs short and long contexts in separate forward passes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from algorithms.model_input import ModelInput
from algorithms.models.pairs import Pair


def rope_switch(model_config: Any) -> int | None:
    """The length above which a LongRoPE model changes its rotary frequencies. None for any other model."""
    rope = getattr(model_config.get_text_config(), "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
    return None


def short_tokens(prompt: ModelInput, switch: int) -> int:
    """How many tokens can follow this prompt before LongRoPE changes to its frequencies for long sequences."""
    return max(0, switch + 1 - len(prompt))


def on_both_sides(
    run: Callable[[list[Pair]], dict[str, Tensor]], pairs: Sequence[Pair], switch: int
) -> dict[str, Tensor]:
    """Run short and long sequences apart, on either side of LongRoPE's switch of frequencies.

    `run` gives tensors of [pairs, longest completion]. A pair that crosses the switch is in both of its calls.
    """
    cuts = [min(short_tokens(prompt, switch), len(completion)) for prompt, completion, *_ in pairs]
    short = {row: pair._replace(completion=pair.completion[: cuts[row]]) for row, pair in enumerate(pairs) if cuts[row]}
    long = {row: pair for row, pair in enumerate(pairs) if cuts[row] < len(pair.completion)}
    pieces: dict[str, list[list[Tensor]]] = {}
    for side in filter(None, (short, long)):
        for name, values in run(list(side.values())).items():
            rows = pieces.setdefault(name, [[] for _ in pairs])
            for (row, (_, completion, *_)), found in zip(side.items(), values, strict=True):
                rows[row].append(found[0 if side is short else cuts[row] : len(completion)])
    return {name: pad_sequence(list(map(torch.cat, rows)), True) for name, rows in pieces.items()}
