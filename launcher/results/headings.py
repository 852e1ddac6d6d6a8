"""Turn a metric's key into words, for the heading of a paper's table or the axis of a figure."""

import re

ACRONYMS = {"kl": "KL", "f1": "F1", "rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L"}


def heading_of(metric: str) -> str:
    """The words for a metric: "Held-out reward" for eval_reward, and "gsm pass@4" for eval_gsm/pass@4."""
    bare = metric.removeprefix("eval_")
    first, slash, rest = bare.partition("/")
    if bare != metric and slash and first not in ("rewards", "completions", "env", "tools") and "=" not in rest:
        return f"{first} {_in_words(rest)}"  # a held-out set keeps its name as the user wrote it
    words = _in_words(bare)
    if bare != metric:
        return f"Held-out {words}"
    return "Training reward" if words == "reward" else words[:1].upper() + words[1:]


def _in_words(name: str) -> str:
    name = re.sub(r"^rewards/(.+)/mean$", r"\1 reward", name).removeprefix("completions/")
    return " ".join(ACRONYMS.get(word, word) for word in re.split("[_/]", name))
