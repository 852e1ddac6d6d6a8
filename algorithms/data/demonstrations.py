"""Tokenise gold and rejected answers, with the token ids that they have when the whole conversation is rendered."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from algorithms.config.job import Recipe
from algorithms.data.chat_format import ChatFormat, opening_of, with_reasoning_written, without_opening
from algorithms.data.encoding import Encoder
from algorithms.data.examples import Example, TooLong, Unusable, as_plain_text
from algorithms.data.messages import Message, has_calls
from algorithms.data.omissions import CALL, left_out_of_answer, left_out_of_prompt
from algorithms.data.reader import Findings, Reader
from algorithms.images.tokens import image_spans
from rewards.rubric import Text, messages_of

NO_GOLD = "there is no gold completion (to name its column: +dataset.columns.completion=NAME)"
OTHER_END = "the chat template ends the prompt differently when it is answered than when the model generates"


class Imitated(NamedTuple):
    """Which of a dataset row's answers a supervised loss uses: which assistant turns, and whether a rejected one."""

    every_turn: bool | None  # learn all the assistant's turns, or only the last. None: the row's layout decides
    rejected: bool  # learn from a rejected completion beside the gold one, as in DPO


class GoldTurn(NamedTuple):
    """The token ids of one answer (`target`), and of the text before it (`prompt`)."""

    prompt: list[int]
    target: list[int]


@dataclass
class Demonstrations:
    """Adds the token ids of gold and rejected answers to examples, for a supervised loss or for perplexity."""

    recipe: Recipe
    reader: Reader
    encoder: Encoder
    chat: ChatFormat
    findings: Findings
    held_out: bool
    imitated: Imitated

    def rows(self, example: Example, prompt: Text, start: str) -> list[Example]:
        """Tokenise an example's gold and rejected answers into its `demonstration` and `rejected_ids`.

        Returns it in a list, or raises `Unusable`. A conversation that is learnt turn by turn may become several
        examples. `start` is the rendered text of the prompt, from which the model generates.
        """
        imitated = self.imitated
        conversation = example.conversation
        gold = conversation.gold or _turn(example.gold)
        rejected = conversation.rejected
        every_turn = not conversation.is_split if imitated.every_turn is None else imitated.every_turn
        if not any(map(_says_something, gold)):
            earlier = [at for at, turn in enumerate(messages_of(prompt)) if at and _is_to_be_learnt(turn)]
            if every_turn and earlier:  # the conversation ends without an answer
                return self._turn_by_turn(example, messages_of(prompt), earlier)
            raise Unusable(NO_GOLD)
        if imitated.rejected and not any(map(_says_something, rejected)):
            raise Unusable("there is no rejected completion (dataset=custom reads it from a column named rejected)")
        if imitated.rejected and rejected[0]["role"] != "assistant":
            raise Unusable("the chosen and the rejected conversation have different prompts")
        if self.recipe.is_supervised and not imitated.rejected and not isinstance(prompt, str):
            turns = [*prompt, *gold, *conversation.later]
            answers = [at for at, turn in enumerate(turns) if at and _is_to_be_learnt(turn)]
            learnt = [at for at in answers if every_turn or len(prompt) <= at < len(prompt) + len(gold)]
            is_prefilled = prompt[-1]["role"] == "assistant"
            if not is_prefilled and (learnt != [len(prompt)] or len(gold) > 1):
                return self._turn_by_turn(example, turns, learnt)
        answers_ids = [self._answer(example, prompt, start, gold)]
        if any(map(_says_something, rejected)) and rejected[0]["role"] == "assistant":
            answers_ids.append(self._answer(example, prompt, start, rejected))
        shared = min(len(answer.prompt) for answer in answers_ids)
        if answers_ids[0].prompt[:shared] != answers_ids[-1].prompt[:shared] and self.chat.exists:
            # The template renders the earlier turns differently for the two answers, so both are appended to `start`.
            answers_ids = [self._answer(example, start, start, turns) for turns in (gold, rejected)]
            shared = min(len(answer.prompt) for answer in answers_ids)
        targets = [self._within_the_limit(answer.prompt[shared:] + answer.target, shared) for answer in answers_ids]
        example.demonstration = [answers_ids[0].prompt[:shared], targets[0]]
        example.rejected_ids = targets[1] if targets[1:] else []
        return [example]

    def _turn_by_turn(self, example: Example, turns: list[Message], learnt: list[int]) -> list[Example]:
        """Cut a conversation into examples, so that each turn is learnt after the prompt that it is generated from.

        `learnt` has the indices of the turns to train on. Turns share an example as long as one's prompt continues the
        turn before. A template that rewrites earlier turns, as by removing their reasoning, starts a new example.
        """
        if not learnt:
            raise Unusable("the assistant has no turn to be learnt, or only one of weight 0")
        rows: list[Example] = []
        limit = self.recipe.dataset.max_prompt_length
        for at in learnt:
            history = turns[:at]
            start = self.chat.prompt(history, example.conversation) if self.chat.exists else as_plain_text(history)
            prompt_ids = self.encoder.encode(start, is_plain=not self.chat.exists)
            if len(prompt_ids) > limit:
                raise TooLong("the prompt", "dataset.max_prompt_length", limit)
            row = replace(example, prompt=history if self.chat.exists else start, prompt_ids=prompt_ids)
            row.gold = turns[at]["content"]
            row.opening = opening_of(start)
            prompt, target = self._answer(row, history, start, turns[at : at + 1])
            row.demonstration = [prompt, self._within_the_limit(target, len(prompt))]
            if rows and _extends(rows[-1], row):
                rows.pop()
            rows.append(row)
        return rows[-1:] if self.held_out else rows

    def _answer(self, example: Example, prompt: Text, start: str, turns: list[Message]) -> GoldTurn:
        """Tokenise the prompt followed by the answer `turns`, and split the ids where the answer begins.

        `start` is the prompt's rendered text.
        """
        if isinstance(example.prompt, str):
            return self._plain_answer(example, start, turns)
        conversation = example.conversation
        encode = self.encoder.encode
        if isinstance(prompt, str):
            before = start
            whole = self.chat.continued(start, turns, conversation)
        else:
            before, whole = self.chat.answered(prompt, start, turns, conversation)
            if before != start:
                self._note_omissions(example, list(left_out_of_prompt(before, prompt, conversation.tools)))
        if not whole.startswith(start.rstrip()):
            self._flag(example, OTHER_END)
        from trl.data_utils import common_prefix_length

        ids = encode(whole)
        shared = common_prefix_length(example.prompt_ids if before == start else encode(before), ids)
        self._note_omissions(example, list(left_out_of_answer(whole[max(0, len(before) - 40) :], turns)))
        return GoldTurn(ids[:shared], self.encoder.until_it_stops(ids[shared:]))

    def _plain_answer(self, example: Example, start: str, turns: list[Message]) -> GoldTurn:
        """Tokenise an answer that continues the plain-text prompt `start`, without a chat template.

        Returns the ids of the prompt and of the answer.
        """
        dataset = self.recipe.dataset
        prompt_ids = example.prompt_ids
        text = without_opening(as_plain_text([with_reasoning_written(turn) for turn in turns]), start)
        self._note_omissions(example, list(left_out_of_answer(text, turns)))
        is_gold = turns is not example.conversation.rejected
        if dataset.text_template and is_gold:
            start, text = self.reader.split_text(example, dataset.text_template)
            prompt_ids = self.encoder.encode(start, is_plain=True)[-dataset.max_prompt_length :]
        elif not start[-1:].isspace():
            text = self.reader.gold_separator + text
        if is_gold:
            example.gold = text
        # Encode the answer with its prompt, since SentencePiece would put a space before the answer alone.
        joined = self.encoder.encode(start + text, is_plain=True)
        is_split_there = joined[: len(prompt_ids)] == prompt_ids and len(joined) > len(prompt_ids)
        target = joined[len(prompt_ids) :] if is_split_there else self.encoder.encode(text)
        return GoldTurn(prompt_ids, self.encoder.until_it_stops(target))

    def _within_the_limit(self, target: list[int], prompt_tokens: int) -> list[int]:
        """Cut an answer's token ids to the most that a completion may have after a prompt of `prompt_tokens`.

        Supervised training needs the whole answer, so it raises `TooLong` instead. A held-out answer is only measured,
        so it is always cut.
        """
        rollout = self.recipe.rollout
        limit = max(rollout.room_after(prompt_tokens), 1)
        if len(target) > limit and self.recipe.is_supervised and not self.held_out:
            part = "a completion" if len(target) > rollout.max_completion_length else "with its prompt, a completion"
            raise TooLong(part, "rollout.max_completion_length", rollout.max_completion_length)
        cut_image = next((span for span in image_spans(target) if span.start < limit < span.end), None)
        return target[: cut_image.start if cut_image else limit]

    def _note_omissions(self, example: Example, parts: list[str]) -> None:
        """Flag each part that the chat template leaves out. A tool call that is left out makes the row `Unusable`."""
        if CALL in parts:
            raise Unusable(self.chat.leaves_out(CALL))
        for part in parts:
            self._flag(example, self.chat.leaves_out(part))

    def _flag(self, example: Example, reason: str) -> None:
        if self.findings.flagged[reason][-1:] != [example.source]:
            self.findings.flagged[reason].append(example.source)


def _extends(earlier: Example, row: Example) -> bool:
    """Merge `earlier` into `row` if `row`'s prompt starts with its prompt and target, and return whether it did.

    The final EOS of `earlier` need not be in that prompt. The tokens between the two targets get 0 in `gold_mask`.
    """
    assert earlier.demonstration and row.demonstration
    start, learnt = earlier.demonstration
    prompt, target = row.demonstration
    mask = earlier.gold_mask or [1] * len(learnt)
    for length in (len(learnt), len(learnt) - 1):
        if prompt[: len(start) + length] == start + learnt[:length]:
            between = prompt[len(start) + length :]
            row.demonstration = [start, learnt[:length] + between + target]
            row.gold_mask = mask[:length] + [0] * len(between) + [1] * len(target)
            return True
    return False


def _turn(text: str | None) -> list[Message]:
    return [{"role": "assistant", "content": text}]


def _says_something(turn: Message) -> bool:
    return bool(turn["content"]) or has_calls(turn)


def _is_to_be_learnt(turn: Message) -> bool:
    """Whether a turn is a training target: the assistant's, not empty, and not of weight 0.

    OpenAI's fine-tuning format gives weight 0 to a turn that is only context.
    """
    return turn["role"] == "assistant" and _says_something(turn) and turn.get("weight") != 0
