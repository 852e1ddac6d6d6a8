"""Turn examples' prompts, and where a run needs them their gold completions, into token ids."""

import functools
from dataclasses import dataclass
from typing import Any

from algorithms.config.job import Recipe
from algorithms.data.examples import Example, as_plain_text
from algorithms.data.task import Findings, Task
from rewards.rubric import Text, messages_of
from rewards.support.errors import InputError, describe


@dataclass
class Tokenizing:
    recipe: Recipe
    task: Task
    tokenizer: Any
    instructions: str | None  # about tools
    findings: Findings

    def apply(self, examples: list[Example], with_gold: bool, held_out: bool) -> list[Example]:
        """Those that fit. A gold completion that is too long is cut, unless it is to be imitated."""
        kept, supervised = [], self.recipe.algo.is_supervised
        gold = functools.partial(self._gold, whole=supervised and not held_out)
        only_prompts = held_out and not supervised and not any(example.gold for example in examples)
        for example in examples:
            if reason := self._prompt(example) or (with_gold and (self._itself if only_prompts else gold)(example)):
                self.findings.dropped[reason].append(example.source)
            else:
                kept.append(example)
        return kept

    def _prompt(self, example: Example) -> str | None:
        """Returns why the example must go, if it must."""
        limit = self.recipe.dataset.max_prompt_length
        while True:
            prompt = _with_instructions(_with_prefix(example.prompt, example.prefix), self.instructions)
            example.prompt = prompt if self.tokenizer.chat_template else as_plain_text(prompt)
            example.prompt_ids = self._encode(self._render(example, example.prompt), is_start=True)
            excess = len(example.prompt_ids) - limit
            if excess <= 0:
                return None if example.prompt_ids else "the prompt is empty"
            if not self.task.shorten(example, excess, self.tokenizer):
                return f"the prompt is over dataset.max_prompt_length={limit}"

    def _itself(self, example: Example) -> str | None:
        """Where the data has no answers, the prompts are the only held-out text."""
        if len(example.prompt_ids) < 2:
            return "perplexity needs a gold completion, or a prompt of two tokens"
        self.findings.flagged["without a gold completion, perplexity is that of the prompt"].append(example.source)
        example.demonstration = [example.prompt_ids[:1], example.prompt_ids[1:]]
        return None

    def _gold(self, example: Example, whole: bool) -> str | None:
        recipe, limit = self.recipe, self.recipe.rollout.max_completion_length
        if not example.gold:
            return "there is no gold completion (in a column named completion, chosen or messages)"
        prompt_ids = example.prompt_ids
        if isinstance(example.prompt, str):
            if template := recipe.dataset.text_template:
                start, example.gold = self.task.split_text(example, template)
                prompt_ids = self._encode(start, is_start=True)[-recipe.dataset.max_prompt_length :]
            elif not example.prompt[-1:].isspace():
                example.gold = self.task.gold_separator + example.gold
        gold_ids, rejected_ids = (self._completion(example, text) for text in (example.gold, example.rejected))
        if recipe.algo.needs_rejected and not rejected_ids:
            return "there is no rejected completion (in a column named rejected)"
        if whole and max(len(gold_ids), len(rejected_ids)) > limit:
            return f"a completion is over rollout.max_completion_length={limit}"
        example.demonstration, example.rejected_ids = [prompt_ids, gold_ids[:limit]], rejected_ids[:limit]
        return None

    def _completion(self, example: Example, text: str | None) -> list[int]:
        """As the model should write it after the prompt, up to its stop token."""
        if not text:
            return []
        if not isinstance(example.prompt, str):
            whole = self._render(example, [*example.prompt, {"role": "assistant", "content": text}], is_open=False)
            start = self._render(example, example.prompt)
            text = whole.removeprefix(start) if whole.startswith(start) else text
        ids, end = self._encode(text), self.tokenizer.eos_token_id
        return ids if end is None else [*ids[: ids.index(end) if end in ids else None], end]

    def _render(self, example: Example, prompt: Text, *, is_open: bool = True) -> str:
        if isinstance(prompt, str):
            return prompt
        try:
            return str(self.tokenizer.apply_chat_template(prompt, add_generation_prompt=is_open, tokenize=False))
        except Exception as error:
            raise InputError(
                f"The chat template rejects the prompt of {example.source} ({describe(error)}). "
                "If it has no system role, set dataset.system_prompt=null."
            ) from error

    def _encode(self, text: str, *, is_start: bool = False) -> list[int]:
        special = is_start and not self.tokenizer.chat_template  # a template writes its own
        whole = text.encode(errors="replace").decode()  # JSON can hold half a character, and tokenizers cannot
        return list(self.tokenizer.encode(whole, add_special_tokens=special, verbose=False))


def _with_prefix(prompt: Text, prefix: str) -> Text:
    if isinstance(prompt, str):
        return prefix + prompt
    first = next((turn for turn in prompt if turn["role"] == "user"), prompt[-1])
    return [turn | {"content": f"{prefix}{turn['content']}"} if prefix and turn is first else turn for turn in prompt]


def _with_instructions(prompt: Text, instructions: str | None) -> Text:
    if not instructions:
        return prompt
    messages = messages_of(prompt)
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
