"""Diagnose a run's health from its metric history. Each finding gives the evidence and a setting to try.

docs/results.md lists the thresholds.
"""

from collections.abc import Iterator

import numpy as np

from algorithms.health.trends import figure
from launcher.results.finding import COLLAPSED, HELD_OUT_FELL, ROSE, Finding
from launcher.results.history import History, Series
from launcher.results.trends import collapse, held_out_collapse, held_out_trend, trend

MIN_STEPS = 10  # steps needed before reward or loss may be called flat
SHORT_RUN = 50  # with fewer steps, a rising reward excuses low entropy, high KL and groups without variance


def diagnose(history: History, *, fixed_length: bool = False) -> list[Finding]:
    """Return the findings about a run's health that its metrics support.

    `fixed_length` says that completions are meant to reach the length limit, so truncation is not reported.
    """
    with np.errstate(all="ignore"):  # a run that diverged may log 1e308
        findings = list(_reward(history) if history.get("reward") else _loss(history))
        if heavy := _heavy_penalty(history):  # replaces "reward flat", whose advice may be to raise algo.beta
            findings = [finding for finding in findings if not finding.label.startswith("reward flat")] + [heavy]
        # A model that is mastering its task moves far, grows sure of itself, and gets every answer of a group right.
        only_rose = [finding.label for finding in findings] == [ROSE]
        mastering = only_rose and (history.step < SHORT_RUN or _is_solved(history))
        if history.get("reward") and not mastering:
            findings += [*_flat_groups(history), *_entropy(history), *_kl(history)]
        if not fixed_length:
            findings += _truncation(history)
        return [*findings, *_length(history), *_repetition(history), *_not_finite(history), *_grader(history)]


def _is_solved(history: History) -> bool:
    """Whether the task is solved, judged by an accuracy, or else by a reward that stays between 0 and 1."""
    names = [name for name in history.series if "accuracy" in name and not name.endswith(("/std", "/ci_high"))]
    shares = [history.series[name] for name in names or ["reward"]]
    return any(series.recent() >= 0.9 and 0 <= series.values.min() <= series.values.max() <= 1 for series in shares)


def _heavy_penalty(history: History) -> Finding | None:
    """Return a finding if PPO's KL penalty outweighs the reward, and otherwise None.

    PPO subtracts the penalty from the reward, so a policy stays put if moving costs more than it has gained.
    """
    weight, kl, reward = map(history.get, ("kl_coef", "kl_per_completion", "reward"))
    if not (weight and kl and reward) or history.step < MIN_STEPS or _is_solved(history):
        return None
    penalty = weight.recent(0.25) * kl.recent(0.25)
    start = reward.values[: max(1, len(reward.values) // 4)].mean()
    if penalty <= max(reward.recent(0.25) - start, 0.25 * abs(reward.recent(0.25)), 1e-3):
        return None
    return Finding(
        "KL penalty outweighs reward",
        f"The KL penalty outweighs the reward: it costs {figure(penalty)} a completion, while reward went from "
        f"{figure(start)} to {figure(reward.recent(0.25))}.",
        f"Try a lower algo.beta, such as algo.beta={weight.recent(0.25) / 20:.1g}.",
    )


def _reward(history: History) -> Iterator[Finding]:
    """Yield findings on whether the training and held-out rewards collapsed, rose, fell or stayed flat."""
    lost = {"in training": collapse(history, "reward"), "on held-out prompts": held_out_collapse(history, "reward")}
    if falls := [f"{found} {where}" for where, found in lost.items() if found]:
        advice = "Try a lower train.learning_rate or a higher algo.beta. --checkpoint best names its best model."
        yield Finding(COLLAPSED, f"Reward collapsed {', and '.join(falls)}.", advice)
        return
    training = trend(history, "reward")
    held_out = held_out_trend(history, "reward")
    seen = {where: found for where, found in (("in training", training), ("on held-out prompts", held_out)) if found}
    if rises := [f"{found} {where}" for where, found in seen.items() if found.rose]:
        yield Finding(ROSE, f"Reward rose {', and '.join(rises)}.")
    if falls := [f"{found} {where}" for where, found in seen.items() if found.fell]:
        advice = "Try more varied prompts or a higher algo.beta." if rises else "Try a lower train.learning_rate."
        yield Finding(HELD_OUT_FELL if rises else "reward fell", f"Reward fell {', and '.join(falls)}.", advice)
    if rises or falls or training is None or history.step < MIN_STEPS:
        return
    flat = f"reward went {training}, which is within its noise of ±{training.noise:.2g}"
    kl = trend(history, "kl")
    if kl and kl.rose and kl.end >= max(0.01, 3 * kl.start):
        yield Finding(
            "reward flat while KL grows",
            f"Reward is flat while KL grows: {flat}, and KL {kl}.",
            "The model changes without gaining. Check that the reward tells good completions from bad ones, and try "
            "a larger algo.num_generations or train.prompts_per_step, or a higher algo.beta.",
        )
    elif kl and kl.end < 0.01:
        evidence = f"Reward is flat: {flat}. With KL at {figure(kl.end)}, the model has hardly moved."
        yield Finding("reward flat", evidence, "Try a higher train.learning_rate.")
    else:
        advice = "Try another train.learning_rate, or a larger train.prompts_per_step for less noise."
        yield Finding("reward flat", f"Reward is flat: {flat}.", advice)


def _loss(history: History) -> Iterator[Finding]:
    """Yield findings on a supervised run's loss trend and overfitting. In RL the loss says nothing of progress."""
    training = trend(history, "loss")
    held_out = history.get("eval_loss")
    if training and training.fell:
        yield Finding("loss fell", f"Loss fell {training}.")
    elif training and training.rose:
        yield Finding("loss rose", f"Loss rose {training}.", "Try a lower train.learning_rate.")
    elif training and history.step >= MIN_STEPS:
        evidence = f"Loss is flat: it went {training}, which is within its noise of ±{training.noise:.2g}."
        yield Finding("loss flat", evidence, "Try a higher train.learning_rate.")
    if training and training.fell and held_out and held_out.last > 1.1 * held_out.values.min() > 0:
        best = held_out.values.argmin()
        yield Finding(
            "overfitting",
            f"Held-out loss was {figure(held_out.values[best])} at step {held_out.steps[best]:.0f}, "
            f"and is back at {figure(held_out.last)}.",
            "Try a lower train.num_train_epochs, or take the best checkpoint, with --checkpoint best.",
        )


def _flat_groups(history: History) -> Iterator[Finding]:
    """Yield a finding if at least 80% of recent groups gave all their completions the same reward."""
    flat = history.get("frac_reward_zero_std")
    spread = history.get("reward_std")
    if flat:
        share = flat.recent(0.25)
    elif spread and spread.recent(0.25) < 1e-6:
        share = 1.0
    else:
        share = 0.0
    if not flat and history.get("teacher_kl"):  # distillation does not train on the reward
        return
    kept = history.get("dynamic_sampling/kept_groups")
    if share >= 0.8 and history.step >= 5:
        yield Finding(
            "groups without variance",
            f"{share:.0%} of recent groups have no variance: all their completions got one reward, and teach nothing.",
            "Dynamic sampling drops them, which wastes generation. Try algo.difficulty_sampling=true."
            if kept
            else "Try a reward with partial credit, a higher rollout.temperature, a larger algo.num_generations or "
            "algo.dynamic_sampling=true.",
        )


def _entropy(history: History) -> Iterator[Finding]:
    if (entropy := trend(history, "entropy")) and entropy.fell and entropy.end < min(0.2, entropy.start / 4):
        yield Finding(
            "entropy collapse",
            f"Entropy has collapsed {entropy} a token, so the model hardly explores.",
            "Try a lower train.learning_rate, a higher rollout.temperature or a higher algo.beta.",
        )


def _kl(history: History) -> Iterator[Finding]:
    kl = history.get("kl")
    if kl is None or len(kl.values) < 4:
        return
    early = np.median(kl.values[: len(kl.values) // 2])
    now = np.median(kl.values[-max(3, len(kl.values) // 10) :])
    if now > 2 or now > max(0.5, 2 * early):
        yield Finding(
            "KL runs away",
            f"KL is running away: {figure(now)} a token now, against {figure(early)} in the first half.",
            "Try a higher algo.beta or a lower train.learning_rate.",
        )


def _truncation(history: History) -> Iterator[Finding]:
    """Yield a finding if over 20% of recent completions hit the length limit. Running out of turns does not count."""
    clipped = history.get("completions/clipped_ratio")
    out_of_turns = history.get("env/out_of_turns_ratio")
    if clipped and out_of_turns and len(clipped.values) == len(out_of_turns.values):
        clipped = Series(clipped.steps, clipped.values - out_of_turns.values)
    if clipped and (recent := clipped.recent(0.25)) > 0.2:
        overall = clipped.values.mean()
        longest = history.get("completions/max_length")
        yield Finding(
            f"{overall if overall > 0.2 else recent:.0%} cut off",
            f"About {overall:.0%} of completions are cut off at the length limit"
            + (f" of {longest.values.max():,.0f} tokens" if longest else "")
            + (f", and lately {recent:.0%}." if abs(recent - overall) > 0.1 else "."),
            "Try a higher rollout.max_completion_length.",
        )


def _length(history: History) -> Iterator[Finding]:
    length = trend(history, "completions/mean_length")
    if length and length.rose and length.end >= max(2 * length.start, length.start + 20):
        yield Finding(
            "length explodes",
            f"Completion length is exploding, {length} tokens.",
            "Read some in launch report. If they are padded, add a length penalty to reward.components.",
        )


def _repetition(history: History) -> Iterator[Finding]:
    for series in filter(None, map(history.get, ("repetition", "eval_repetition"))):
        start = series.values[: max(1, len(series.values) // 10)].mean()
        now = series.recent()
        if now - start > 0.2:
            yield Finding(
                "repetition explodes",
                f"Repetition is exploding: {now:.0%} of token trigrams are repeats, up from {start:.0%}.",
                "Try a higher algo.beta or a repetition penalty. eval.max_repetition_rise stops such a run.",
            )
            return


def _not_finite(history: History) -> Iterator[Finding]:
    skipped = history.get("skipped_updates")
    steps = sorted({step for name in ("grad_norm", "loss", "kl") for step in history.not_finite.get(name, [])})
    if not steps and skipped:
        steps = skipped.steps[skipped.values > 0].tolist()
    if steps:
        yield Finding(
            "non-finite gradients",
            f"Non-finite gradients (NaN or infinite) at step {steps[0]:.0f}"
            + (f" and {len(steps) - 1:,} more logged steps." if steps[1:] else "."),
            "If it recurs, try a lower train.learning_rate or model.dtype=float32.",
        )
    elif steps := history.not_finite.get("eval_loss", []):
        yield Finding(
            "non-finite loss", f"Held-out loss was not finite at step {steps[0]}.", "Try model.dtype=float32."
        )


def _grader(history: History) -> Iterator[Finding]:
    """Yield a finding if the grader often fails, often gives no reward, or has given a non-finite reward."""
    errors = history.get("frac_grader_errors")
    unscored = history.get("frac_unscorable")
    if errors and (share := max(errors.values.mean(), errors.recent())) >= 0.01:
        yield Finding(
            "grader fails",
            f"The grader is failing: it crashed or timed out on {share:.0%} of completions.",
            "Read their errors in launch report, and mend the reward or raise reward.timeout_seconds.",
        )
    elif unscored and unscored.values.mean() >= 0.2:
        evidence = f"The grader gave no reward to {unscored.values.mean():.0%} of completions."
        yield Finding("grader fails", evidence, "Check the dataset's gold answers with launch score.")
    elif steps := history.not_finite.get("reward"):
        evidence = f"The grader is failing: reward was not finite at {len(steps):,} logged steps, first at {steps[0]}."
        yield Finding("grader fails", evidence, "Try the reward with launch score.")
