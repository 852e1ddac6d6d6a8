"""`launch show`: print a run's best or worst logged completions, or those of one prompt over time."""

import heapq
import math
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator

from algorithms.system.rollbacks import abandoned_folder, rollbacks_of
from algorithms.system.run_folder import COMPLETIONS, EVAL_COMPLETIONS
from launcher.commands.selection import one_run, split_words
from launcher.results.logged_completions import Row, prompt_of, read_rows, turns_of
from launcher.runs.run import Run
from launcher.terminal import say
from rewards.errors import InputError, suggest

PROMPT_LINES = 12  # a longer prompt is cut to this many lines, from its start and its end


def main(args: Namespace) -> int:
    store, names, _ = split_words(args)
    run = one_run(store, names)
    if args.count < 1:
        raise InputError(f"-n {args.count} must be at least 1.")
    if args.set and args.set not in (sets := run.config().eval.sets):
        raise InputError(f"Run {run.id} has no eval.sets.{args.set}. {suggest(args.set, sets) if sets else ''}".strip())
    if args.abandoned is not None and not abandoned_folder(run.folder, args.abandoned).exists():
        count = len(rollbacks_of(run.folder))
        raise InputError(f"Run {run.id} has rolled back {count} time(s), so there is no --abandoned {args.abandoned}.")
    sections = _sections(run, args)
    if not any(sections.values()):
        if args.prompt or args.step is not None:
            advice = "Try another --prompt or --step"
            if not (args.held_out or args.set):
                advice += ", or --held-out"
            raise InputError(f"Run {run.id} has logged no completion that matches. {advice}.")
        raise InputError(
            f"Run {run.id} has logged no completion. It has yet to sample, or keeps none, as in supervised training "
            f"without a reward or at train.log_prompts=0. To read its answers, try launch chat {run.id}."
        )
    for title, rows in sections.items():
        say(f"== {title}\n")
        for at, row in enumerate(rows):
            is_new_prompt = at == 0 or rows[at - 1]["prompt"] != row["prompt"]
            say(_described(row, with_prompt=is_new_prompt) + "\n")
    return 0


def _sections(run: Run, args: Namespace) -> dict[str, list[Row]]:
    """Select the completions to print, by section title. The default is the best and worst of the last step."""
    if args.prompt and not (args.best or args.worst):
        return {"One prompt over time": _spread_out(list(_of_one_prompt(_rows(run, args, args.step))), args.count)}
    step = args.step
    if step is None and not (args.best or args.worst):
        step = max((row["step"] for row in _rows(run, args, None)), default=None)
    where = "" if step is None else f" of step {step}"
    sections: dict[str, list[Row]] = {}
    if args.best or not args.worst:
        rewarded = (row for row in _rows(run, args, step) if row.get("reward") is not None)
        sections[f"The best{where}"] = heapq.nlargest(
            args.count, rewarded, key=lambda row: (row["reward"], row["step"])
        )
    if args.worst or not args.best:  # rows without a reward come first, since their errors matter most
        sections[f"The worst{where}"] = heapq.nsmallest(args.count, _rows(run, args, step), key=_lowest_and_latest)
    return sections


def _lowest_and_latest(row: Row) -> tuple[float, int]:
    """Sort key that puts rows without a reward first, then the lowest rewards, and among ties the latest step."""
    return -math.inf if row.get("reward") is None else row["reward"], -row["step"]


def _rows(run: Run, args: Namespace, step: int | None) -> Iterator[Row]:
    """Yield the run's logged completions that match `launch show`'s flags, of one step or, if `step` is None, of all.

    `--prompt` is looked for among both the training and the held-out completions.
    """
    folder = abandoned_folder(run.folder, args.abandoned) if args.abandoned else run.folder
    training = folder / COMPLETIONS
    only_held_out = args.held_out or args.set or not (training.exists() and training.stat().st_size)
    if only_held_out:
        names = [EVAL_COMPLETIONS]
    elif args.prompt:
        names = [COMPLETIONS, EVAL_COMPLETIONS]
    else:
        names = [COMPLETIONS]
    for name in names:
        for row in read_rows(folder / name, step):
            is_asked = (
                not args.prompt or args.prompt == row["source"] or args.prompt.casefold() in prompt_of(row).casefold()
            )
            if is_asked and args.set in (None, row.get("set")):
                yield row | {"held_out": name == EVAL_COMPLETIONS}


def _of_one_prompt(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield one completion per step, the first logged, for the first prompt that occurs in the rows."""
    prompt = None
    steps: set[int] = set()
    for row in rows:
        prompt = prompt or (row["source"], row["held_out"], row.get("set"))
        if prompt == (row["source"], row["held_out"], row.get("set")) and row["step"] not in steps:
            steps.add(row["step"])
            yield row


def _spread_out(rows: list[Row], count: int) -> list[Row]:
    """Return up to `count` evenly spaced rows, always including the last."""
    if not rows:
        return []
    gaps = max(count - 1, 1)
    positions = {round((len(rows) - 1) * (1 - n / gaps)) for n in range(count)}
    return [rows[at] for at in sorted(positions)]


def _described(row: Row, *, with_prompt: bool) -> str:
    """Format one logged completion with its step, rewards, length and any error, and optionally its prompt."""
    parts = ", ".join(f"{name} {_number(value)}" for name, value in (row.get("rewards") or {}).items())
    reward = f"reward {_number(row.get('reward'))}"
    if parts:
        reward += f" ({parts})"
    facts = [f"step {row['step']}", reward]
    if row.get("advantage") is not None:
        facts.append(f"advantage {row['advantage']:+.3g}")
    length = f"{row.get('tokens')} tokens"
    if row.get("truncated"):
        length += ", cut off"
    facts.append(length)
    origin = str(row["source"])
    if row["held_out"]:
        origin = f"{row.get('set') or 'held out'}: {origin}"
    lines = []
    if with_prompt:
        lines.append(f"{origin}\n{_quoted(_shortened(prompt_of(row)), '> ')}")
    lines.append("; ".join(facts))
    if row.get("error"):
        lines.append(_quoted(str(row["error"]), "! "))
    turns = [f"[{', '.join(filter(None, [role, note]))}] {text}" for role, text, note in turns_of(row)]
    return "\n".join([*lines, _quoted("\n".join(turns) or row["completion"], "| ")])


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _shortened(prompt: str) -> str:
    """Replace the middle of a long prompt with a count of the lines left out."""
    lines = prompt.split("\n")
    half = PROMPT_LINES // 2
    if len(lines) > PROMPT_LINES + 1:
        lines[half:-half] = [f"[{len(lines) - PROMPT_LINES} more lines]"]
    return "\n".join(lines)


def _quoted(text: str, mark: str) -> str:
    return textwrap.indent(text, mark, lambda _: True) or mark
