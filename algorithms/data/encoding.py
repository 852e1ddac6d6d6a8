"""Encode text and its images as token ids, decode those, and end training targets at a stop token."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from algorithms.config.model import ModelConfig
from algorithms.images.prompt_format import image_format_of
from algorithms.images.tokens import has_images
from rewards.atomic_files import read_json


@dataclass
class Encoder:
    """A tokenizer together with the ids of the tokens that end a completion."""

    tokenizer: Any
    stop_ids: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Any, model: ModelConfig) -> Self:
        """Build the encoder for a model and its tokenizer.

        The stop tokens are the tokenizer's EOS and, if the tokenizer is the model's own, those of the generation
        config.
        """
        folder = None if model.tokenizer else tokenizer.name_or_path
        generation_config = read_json(Path(folder, "generation_config.json")) if folder else None
        declared = (generation_config or {}).get("eos_token_id")
        ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return cls(tokenizer, frozenset(ids) - {None})

    def encode(self, text: str, *, is_plain: bool = False) -> list[int]:
        """The token ids of a text.

        `is_plain` marks a prompt that no chat template has rendered, to which the tokenizer adds its special tokens.
        """
        return self.encode_all([(text, is_plain)])[0]

    def encode_all(self, texts: Sequence[tuple[str, bool]]) -> list[list[int]]:
        """Tokenise many (text, is_plain) pairs in batched calls, which is far quicker than one by one.

        `is_plain` marks a prompt that no chat template has rendered, to which the tokenizer adds its special tokens.
        """
        if not (form := image_format_of(self.tokenizer)):
            return self._encode_texts(texts)
        encoded = self._encode_texts([(form.expanded(text), is_plain) for text, is_plain in texts])
        placeholder = self.tokenizer.convert_tokens_to_ids(form.image_token)
        return [form.with_image_ids(ids, text, placeholder) for ids, (text, _) in zip(encoded, texts, strict=True)]

    def _encode_texts(self, texts: Sequence[tuple[str, bool]]) -> list[list[int]]:
        bos = self.tokenizer.bos_token
        found: list[list[int]] = []
        for special, run in itertools.groupby(texts, lambda pair: pair[1] and not (bos and pair[0].startswith(bos))):
            whole = [text.encode(errors="replace").decode() for text, _ in run]  # JSON can hold half a character
            encoded = self.tokenizer(whole, add_special_tokens=special, return_attention_mask=False, verbose=False)
            found += encoded["input_ids"]
        return found

    def until_it_stops(self, target: list[int]) -> list[int]:
        """Cut a target's ids after the stop token that ends its last turn. Without one, add EOS to teach stopping."""
        stops = [at for at, token in enumerate(target) if token in self.stop_ids]
        if not stops:
            return target if self.tokenizer.eos_token_id is None else [*target, self.tokenizer.eos_token_id]
        end = stops.pop()
        while stops and not decode(self.tokenizer, target[stops[-1] + 1 : end]).strip():
            end = stops.pop()
        return target[: end + 1]


def decode(tokenizer: Any, ids: Sequence[int], **options: bool) -> str:
    """The text of token ids, in which each stretch of an image's tokens reads as [N image tokens]."""
    if not has_images(ids):
        return str(tokenizer.decode(ids, **options))
    stretches = ((is_image, list(run)) for is_image, run in itertools.groupby(ids, key=lambda token: token < 0))
    return "".join(
        f"[{len(run)} image tokens]" if is_image else tokenizer.decode(run, **options) for is_image, run in stretches
    )
