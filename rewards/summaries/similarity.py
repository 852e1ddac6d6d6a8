"""How alike two texts are, from 0 to 1. An empty text is like no other."""

import functools
from collections.abc import Sequence
from typing import Any

ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")


@functools.cache
def _scorer(use_stemmer: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers  # seconds of importing, which other rewards are spared

    return rouge_scorer.RougeScorer(ROUGE_KINDS, tokenizer=tokenizers.DefaultTokenizer(use_stemmer))


@functools.lru_cache(maxsize=4096)
def rouge(text: str, reference: str, use_stemmer: bool = False) -> dict[str, float]:
    """F1 of each kind."""
    return {kind: float(score.fmeasure) for kind, score in _scorer(use_stemmer).score(reference, text).items()}


class TfIdf:
    def __init__(self, corpus: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self.vectorizer = TfidfVectorizer().fit(corpus)

    def cosines(self, texts: Sequence[str], references: Sequence[str]) -> list[float]:
        ours, theirs = (self.vectorizer.transform(side) for side in (texts, references))  # rows of length 1
        return [float(value) for value in ours.multiply(theirs).sum(axis=1).flat]
