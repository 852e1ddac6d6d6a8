"""Conversations, or plain prompts. The model is asked for the first answer."""

from dataclasses import replace

from algorithms.data.examples import Example
from algorithms.data.sources import Row
from algorithms.data.task import Task, as_messages, is_conversation
from rewards.support.errors import InputError


class Chat(Task):
    gold_separator = " "

    def example(self, row: Row) -> Example:
        messages = as_messages(row.find("messages", "conversation"))
        if messages is None:
            return super().example(row)
        if not is_conversation(messages):
            raise InputError(f"{row.source}: messages must be a list of objects with role and content.")
        first_answer = next((at for at, turn in enumerate(messages) if turn["role"] == "assistant"), len(messages))
        prompt = [turn for turn in messages[:first_answer] if turn["content"]] or [{"role": "user", "content": ""}]
        columns = {name: value for name, value in row.columns.items() if name not in ("messages", "conversation")}
        answer = {"completion": messages[first_answer:][:1]} if first_answer < len(messages) else {}
        example = super().example(replace(row, columns={"prompt": prompt} | answer))
        return replace(example, columns={name: value for name, value in columns.items() if name != "prompt"})
