"""Turn sampled token ids into text: to see whether a turn is over, and for rewards and environments to read."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from algorithms.config.rollout import RolloutConfig
from algorithms.data.encoding import decode
from algorithms.engines.engine import Stop
from rewards.maths.boxes import last_box


@dataclass
class TurnText:
    """Decodes the model's turns, and applies the `rollout` settings that end a turn by its text."""

    tokenizer: Any
    stop_ids: frozenset[int]
    config: RolloutConfig

    def stop(
        self,
        ends_with_a_call: Callable[[str], bool] = lambda _: False,
        call_endings: Iterable[str] = (),
        call_hints: Iterable[str] = (),
    ) -> Stop:
        """Return the criteria that end a turn: a stop token, a stop string, a boxed answer, or a whole tool call.

        `ends_with_a_call` says whether the turn's text so far holds a whole call. It can only turn true at one of the
        characters `call_endings`, and usually does at one of the strings `call_hints`.
        """
        config = self.config
        endings = {stop[-1] for stop in config.stop} | set(call_endings)
        if config.stop_at_box:
            endings.add("\n")

        @functools.cache
        def may_end_the_turn(token: int) -> bool:
            """Whether the token may hold a character that completes a stop string, a boxed answer or a tool call.

            Only then is the whole turn decoded, since doing so at every token would be quadratic.
            """
            text = " " + self.tokenizer.decode([token])  # alone, a token may lose its leading space
            return "\ufffd" in text or not endings.isdisjoint(text)  # or it may be part of a character

        def is_complete(tokens: Sequence[int]) -> bool:
            if not (endings and may_end_the_turn(tokens[-1])):
                return False
            text = self.tokenizer.decode(tokens)
            has_box = config.stop_at_box and last_box(text.rpartition("\n")[0])
            return bool(has_box) or any(stop in text for stop in config.stop) or ends_with_a_call(text)

        return Stop(self.stop_ids, is_complete, (*config.stop, *call_hints))

    def without_stop_token(self, tokens: Sequence[int]) -> Sequence[int]:
        """A turn's tokens without the stop token at its end, which need not be a special token."""
        return tokens[:-1] if tokens and tokens[-1] in self.stop_ids else tokens

    def of_turn(self, tokens: Sequence[int]) -> str:
        """The text of one turn as rewards and environments read it, without its stop token."""
        return self._decode(self.without_stop_token(tokens))

    def transcript(self, tokens: Sequence[int], sampled: Sequence[bool]) -> str:
        """The text of a whole completion with its observations, without the stop token that ends the last turn."""
        if sampled[-1]:
            tokens = self.without_stop_token(tokens)
        stretches = itertools.groupby(zip(tokens, sampled, strict=False), key=lambda pair: pair[1])
        return "".join(self._decode([token for token, _ in stretch]) for _, stretch in stretches)

    def _decode(self, tokens: Sequence[int]) -> str:
        return decode(self.tokenizer, tokens, skip_special_tokens=self.config.skip_special_tokens)
