"""Hand images to vLLM. It expands an image's placeholder itself, so it gets prompts as the template wrote them."""

import functools
from collections.abc import Sequence
from typing import Any

from PIL import Image

from algorithms.images.prompt_format import image_format_of
from algorithms.images.store import with_data_urls
from algorithms.images.tokens import ImageSpan, image_spans, with_placeholders
from algorithms.models.actor import Actor
from rewards.errors import RunError

MOST_IMAGES = 64  # in one sequence
KEPT_IMAGES = 16  # decoded, for the requests of a group


def image_options(actor: Actor) -> dict[str, Any]:
    """The options with which vLLM sees images as the policy does, or leaves a vision tower out."""
    model = actor.recipe.model
    if not model.sees:
        return {"language_model_only": True}
    limits = {"image": MOST_IMAGES, "video": 0}
    # Its trial pass would take the largest image that the processor allows, and the plan has sized the cache.
    return {
        "limit_mm_per_prompt": limits,
        "mm_processor_kwargs": model.image_processor_kwargs,
        "skip_mm_profiling": True,
    }


class VllmImages:
    """Converts token ids that hold images into what vLLM takes: unexpanded ids, and the images beside them."""

    def __init__(self, actor: Actor) -> None:
        self.tokenizer = actor.tokenizer
        self.opened = functools.lru_cache(KEPT_IMAGES)(self._opened)
        self.data_url = functools.lru_cache(KEPT_IMAGES)(self._data_url)

    def split(self, tokens: list[int]) -> tuple[list[int], list[str]]:
        """The ids with each image written as the chat template writes it, and the images' digests."""
        spans = image_spans(tokens)
        for span in reversed(spans):  # from the end, so that the earlier ones keep their indices
            tokens = self._collapsed(tokens, span)
        return tokens, [span.image.digest for span in spans]

    def check(self, tokens: Sequence[int], as_read: Sequence[int]) -> None:
        """Raise RunError unless vLLM, which reports the ids `as_read`, has expanded the images to our `tokens`."""
        form = image_format_of(self.tokenizer)
        assert form
        if with_placeholders(tokens, self.tokenizer.convert_tokens_to_ids(form.image_token)) != list(as_read):
            raise RunError(
                f"vLLM reads a prompt with images as other tokens ({len(as_read)}) than the policy does "
                f"({len(tokens)}). Resume with rollout.engine=builtin."
            )

    def _collapsed(self, tokens: list[int], span: ImageSpan) -> list[int]:
        """Write one image as the template does. The text around it may share a token with the image's own markup."""
        form = image_format_of(self.tokenizer)
        assert form
        markup = form.expansion(*self.opened(span.image.digest).size).text.split(form.image_token)
        start = span.start
        while len(before := self._text(tokens[start : span.start])) < len(markup[0]):
            start -= 1
        end = span.end
        while len(after := self._text(tokens[span.end : end])) < len(markup[-1]):
            end += 1
        text = before.removesuffix(markup[0]) + form.in_template + after.removeprefix(markup[-1])
        return [*tokens[:start], *self.tokenizer.encode(text, add_special_tokens=False), *tokens[end:]]

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _opened(self, digest: str) -> Image.Image:
        form = image_format_of(self.tokenizer)
        assert form
        return form.store.open(digest)

    def _data_url(self, digest: str) -> str:
        return str(with_data_urls(self.opened(digest)))
