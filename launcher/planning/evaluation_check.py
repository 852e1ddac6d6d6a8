"""Check the eval settings against the data, before a job finds out at its first evaluation."""

from collections.abc import Collection

from algorithms.config.evaluation import METRICS, PERPLEXITY
from algorithms.data.examples import Example
from launcher.config.schema import RunConfig
from rewards.support.errors import InputError, suggest

MAX_GROUPS = 50
_ALWAYS = ("completions/mean_length", "completions/clipped_ratio")
_OF_HELPERS = {  # what the rewards log that the plan cannot try
    METRICS["bertscore"]: ["bertscore_f1"],
    "rewards.summaries.reconstruction.Reconstruction": ["similarity", "length_ratio"],
}


def check_evaluation(config: RunConfig, held_out: list[Example], logged: Collection[str]) -> None:
    """`logged` names what the rewards logged when they were tried."""
    settings = config.eval
    if settings.group_by and held_out:
        columns = {name for example in held_out for name in example.columns}
        if settings.group_by not in columns:
            raise InputError(f"eval.group_by={settings.group_by} is no column. {suggest(settings.group_by, columns)}")
        if (count := len({str(example.columns.get(settings.group_by)) for example in held_out})) > MAX_GROUPS:
            raise InputError(
                f"eval.group_by={settings.group_by} has {count} values. Choose a column with up to {MAX_GROUPS}."
            )
    if settings.best and not held_out:
        raise InputError("eval.best needs held-out rows. Raise dataset.eval_size, and set train.eval_steps above 0.")
    components = settings.scoring(config.reward).all_components()
    known = {*logged, *(f"rewards/{name}/mean" for name in components)}
    known |= {name for component in components.values() for name in _OF_HELPERS.get(component._target_, ())}
    known |= {*_ALWAYS, *(f"pass@{k}" for k in settings.ks)} if components else set()
    known |= {"reward"} if config.reward.all_components() else set()
    known |= {PERPLEXITY, "loss", "preference_accuracy"} if PERPLEXITY in settings.metrics else set()
    for name in settings.best:
        if name.removeprefix("eval_") not in known and "=" not in name:
            raise InputError(f"eval.best has {name}, which is not evaluated. See eval.metrics. {suggest(name, known)}")
