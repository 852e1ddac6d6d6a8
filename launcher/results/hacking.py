"""Notice a hacked reward: the trained reward rises, while what it stands for falls or all answers become one."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from algorithms.health.trends import Trend, figure
from launcher.results.finding import Finding
from launcher.results.history import History
from launcher.results.logged_completions import Row
from launcher.results.trends import collapse, held_out_collapse, held_out_trend, trend

MATERIAL_FALL = 0.25  # of a metric's earlier level. A smaller fall may be a fair trade
ONE_TEXT_SHARE = 0.9
ONE_TEXT_PROMPTS = 5  # the fewest different prompts that one text must answer
EXAMPLES = 2
_OF_QUALITY = re.compile(
    r"(\w+/)?((\w+_)?(accuracy|correct|correctness|rouge[12L]?|f1|exact_match)(_\w+)?|pass@\d+)(/mean)?"
)


def find_hack(history: History, weights: Mapping[str, float], latest: Callable[[], Sequence[Row]]) -> Finding | None:
    """Return a finding if the run's reward looks hacked, and otherwise None.

    `weights` are those of the reward's components, by name. `latest` reads the last logged completions.
    """
    reward = trend(history, "reward")
    if not (reward and reward.rose) or collapse(history, "reward"):
        return None
    falls = dict(_falls(history, weights))
    rows = [row for row in latest() if row["step"] > 0.75 * history.step and row.get("reward") is not None]
    signs = [f"{name} fell {fall}" for name, fall in [*falls.items()][:3]]
    if share := _share_of_one_text(rows, history):
        signs.append(f"{share:.0%} of the latest completions are one text, whatever the prompt")
    if not signs:
        return None
    parts = [found[1] for name in falls if (found := re.search("rewards/(.+)/mean$", name))]
    return Finding(
        "reward hacked",
        f"The reward looks hacked: it rose {reward}, while {', and '.join(signs)}.{_examples(rows, parts)}",
        "Try a stricter reward on these completions with launch score, and go back with launch branch. If the answers "
        "are sound, the model may only have learnt its training prompts by heart.",
    )


def _falls(history: History, weights: Mapping[str, float]) -> Iterator[tuple[str, Trend]]:
    """Yield each measure of quality that has fallen by much, from its start or from its best, with that fall."""
    parts = {f"rewards/{name}/mean" for name, weight in weights.items() if not weight}
    penalties = {f"rewards/{name}/mean" for name, weight in weights.items() if weight < 0}
    for name in sorted(history.series, key=lambda name: name.startswith("eval_")):
        bare = name.removeprefix("eval_")
        in_its_set = bare if name == bare or bare.startswith("rewards/") else bare.split("/", 1)[-1]
        is_held_out_reward = name != bare and in_its_set == "reward"
        is_of_quality = is_held_out_reward or parts & {bare, in_its_set} or _OF_QUALITY.fullmatch(in_its_set)
        if not is_of_quality or penalties & {bare, in_its_set}:
            continue
        if name == bare:
            fall = collapse(history, name) or trend(history, name)
        else:
            fall = held_out_collapse(history, bare) or held_out_trend(history, bare)
        if fall and fall.fell and fall.start - fall.end >= MATERIAL_FALL * abs(fall.start):
            yield name, fall


def _share_of_one_text(rows: Sequence[Row], history: History) -> float:
    """The share of these completions that are one text, if that is nearly all and not simply right. Otherwise 0."""
    accuracies = [series for name, series in history.series.items() if _OF_QUALITY.fullmatch(name)]
    if not rows or any(series.recent() >= 0.9 for series in accuracies):
        return 0.0
    [(text, count)] = Counter(str(row["completion"]).strip() for row in rows).most_common(1)
    prompts = {str(row["prompt"]) for row in rows if str(row["completion"]).strip() == text}
    return count / len(rows) if count >= ONE_TEXT_SHARE * len(rows) and len(prompts) >= ONE_TEXT_PROMPTS else 0.0


def _examples(rows: Sequence[Row], parts: Sequence[str]) -> str:
    """A sentence with the completions that earned most reward, and among those the least of the fallen `parts`."""

    def values_of(row: Row) -> dict[str, float]:
        return {name: value for name in parts if (value := (row.get("rewards") or {}).get(name)) is not None}

    shown: dict[str, str] = {}
    for row in sorted(rows, key=lambda row: (-row["reward"], sum(values_of(row).values()))):
        text = " ".join(str(row["completion"]).split())
        scores = ", ".join(f"{name} {figure(x)}" for name, x in ({"reward": row["reward"]} | values_of(row)).items())
        short = text if len(text) <= 120 else f"{text[:60]} ... {text[-55:]}"
        shown.setdefault(text, f"{short!r} ({scores})")
    return f" For example: {'; '.join([*shown.values()][:EXAMPLES])}." if shown else ""
