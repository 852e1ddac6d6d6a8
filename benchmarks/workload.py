"""What the benchmarks share."""

import sys
from pathlib import Path
from typing import Any

LAUNCH = [sys.executable, "-P", "-m", "launcher.cli"]


def varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Free to compute, and different within every group, so that no trainer can skip work."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def save_word_tokenizer(folder: Path) -> None:
    """One token for each of the words a to h."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["<end>", *"abcdefgh"])}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
