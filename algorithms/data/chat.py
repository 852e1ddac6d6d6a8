"""Conversations, or plain prompts. The model is asked for the first answer."""

from dataclasses import replace

from algorithms.data.examples import Example
from algorithms.data.sources import Row
from algorithms.data.task import Task, is_conversation
from rewards.support.errors import InputError

PROMPT_COLUMNS = ("prompt", "question", "instruction", "text")


class Chat(Task):
    gold_separator = " "

    def example(self, row: Row) -> Example:
        messages = row.find("messages", "conversation")
        if messages is None:
            prompt = row.find("prompt", kind=list) or row.text(*PROMPT_COLUMNS, "messages")
            return super().example(replace(row, columns=row.columns | {"prompt": prompt}))
        if not is_conversation(messages):
            raise InputError(f"{row.source}: messages must be a list of objects with role and content.")
        first_answer = next((at for at, turn in enumerate(messages) if turn["role"] == "assistant"), len(messages))
        prompt = [turn for turn in messages[:first_answer] if turn["content"]] or [{"role": "user", "content": ""}]
        columns = {name: value for name, value in row.columns.items() if value is not messages}
        answer = {"completion": messages[first_answer:][:1]} if first_answer < len(messages) else {}
        example = super().example(replace(row, columns={"prompt": prompt} | answer))
        return replace(example, columns={name: value for name, value in columns.items() if name != "prompt"})
