"""Check that a new run can go on from another run's checkpoint, and find what it changes."""

import fnmatch
import itertools
from pathlib import Path

from algorithms.config.optimizers import OPTIMIZERS
from algorithms.data.stored import Splits
from algorithms.system.run_folder import step_of
from launcher.config.schema import RunConfig
from launcher.planning.plan import Plan
from launcher.runs import digests
from launcher.runs.branching import BranchPoint, rate_factor_of
from launcher.runs.matching import StoredRun
from launcher.runs.run import Run
from rewards.errors import InputError

OF_THE_WEIGHTS = ("model.lora.r", "model.lora.target_modules", "model.lora.use_dora", "model.vision", "train.optim")
"""The settings that decide which weights and optimiser state a checkpoint holds."""
RATE = "train.learning_rate"
KEPT_BY_TRL = (
    *("train.adam_*", "train.weight_decay", "train.max_grad_norm", "train.prompts_per_step"),
    *("algo.num_generations", "algo.num_iterations"),
)
"""The settings that TRL's trainers restore from a checkpoint, or by which they count its steps."""


def branch_point_of(plan: Plan, parent: Run, checkpoint: Path) -> BranchPoint:
    """Compare a planned run with the `parent` whose checkpoint it goes on from. Raises InputError if it cannot."""
    identity = plan.identity
    assert identity
    stored = StoredRun(parent, parent.config_values(), (0, 0))
    record = stored.digested.record
    theirs = parent.config()
    changes = {
        aspect.key: f"{aspect.key}: {aspect.value_in(stored.values)!s:.60} -> {new!s:.60}"
        for aspect, new in identity.settings.items()
        if stored.differs_in(aspect, new)
    }
    inputs = {name for name, found in identity.inputs.items() if found != record.inputs.get(name)} - {
        digests.CHECKPOINT
    }
    changes |= {name: f"the {name}: other content" for name in sorted(inputs)}
    if attempt := parent.attempt:
        edited = [key for key, found in identity.user_code.items() if attempt.user_digests.get(key) != found]
        changes = {key: f"{key}: other code" for key in edited} | changes
        if attempt.revisions != identity.revisions:
            changes["reward.revisions"] = "a built-in reward: corrected since"

    if (factor := rate_factor_of(checkpoint)) != 1 and plan.point.origin and plan.point.origin.has_own_rate:
        lowered = theirs.train.learning_rate * factor
        changes[RATE] = f"{RATE}: {lowered:g}, after roll-backs -> {plan.config.train.learning_rate:g}"

    def has(*patterns: str) -> list[str]:
        return [key for pattern in patterns for key in fnmatch.filter(changes, pattern)]

    _refuse_other_weights(plan.config, theirs, has(digests.MODEL, digests.TOKENIZER, *OF_THE_WEIGHTS), checkpoint)
    if plan.config.uses_stock_trl and (fixed := has(*KEPT_BY_TRL)):
        raise InputError(f"Stock TRL keeps {fixed[0]} as its checkpoint has it. Leave that out of the branch.")
    if not OPTIMIZERS[theirs.train.optim].can_reshard and has("train.weight_decay"):
        raise InputError(
            f"The state of train.optim={theirs.train.optim} cannot take another weight decay. Leave it out."
        )
    if plan.max_steps is not None and plan.max_steps <= (step := step_of(checkpoint)):
        raise InputError(
            f"The branch would end at step {plan.max_steps}, and it starts at {step}. Steps count from the parent's "
            f"first, so set train.max_steps above {step}."
        )
    for key in has("model.lora.alpha", "model.lora.use_rslora"):
        plan.notes.warnings.append(f"{key} rescales the trained adapters, so the branch starts from another policy.")
    has_new_examples = digests.EXAMPLES in inputs
    return BranchPoint(
        checkpoint,
        tuple(changes.values()),
        has_new_data=has_new_examples and not _trains_on_the_same_rows(plan, parent),
        has_new_reward=bool(has("reward.*", "env.*", "classifier", "judge", "reconstructor")),
        has_new_evaluation=has_new_examples or bool(has("eval.*")),
        has_new_algorithm=bool(has("algo._target_", "algo.args", "algo.beta")),
        has_new_rate=bool(has(RATE)),
        parents_task_step=record.branch.task_step,
    )


def _trains_on_the_same_rows(plan: Plan, parent: Run) -> bool:
    """Whether a planned run has its parent's training examples, in their order, whatever the two hold out."""
    file = parent.shared / parent.record.examples
    if not (plan.data and file.exists()):
        return False
    return all(
        ours == theirs for ours, theirs in itertools.zip_longest(plan.data.splits.train, Splits.read(file).train)
    )


def _refuse_other_weights(config: RunConfig, theirs: RunConfig, changed: list[str], checkpoint: Path) -> None:
    """Refuse a branch that would train other weights than its checkpoint holds. `changed` are keys that say so."""
    ours, before = (
        (one.algo.runner, one.algo.needs.critic, [*one.algo.needs.trained_roles]) for one in (config, theirs)
    )
    if changed or ours != before:
        what = changed[0] if changed else "kind of algorithm"
        raise InputError(
            f"A branch keeps its parent's weights and optimiser, and they do not fit with another {what}. Leave that "
            f"out, or start a new run from the model alone, with model.path={checkpoint.parent.name}/{checkpoint.name}."
        )
