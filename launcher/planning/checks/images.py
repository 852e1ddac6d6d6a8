"""Refuse what cannot be done with images."""

from algorithms.config.runners import TRL_GRPO
from launcher.planning.plan import Plan
from rewards.errors import InputError


def check_images(plan: Plan) -> None:
    """Check that the run's trainer and frozen models can take its images, and that its image settings have a use."""
    config = plan.config
    model = config.model
    if not model.sees:
        if model.image_processor_kwargs:
            plan.notes.warnings.append("model.image_processor_kwargs is set, but the run has no images.")
        return
    _check_the_frozen_models(plan)
    if plan.data is None:
        return
    if not (plan.data.splits.statistics.images.count or config.envs):
        if model.vision == "trained" and config.trains:
            raise InputError("model.vision=trained, but the data has no images to train the tower on. Leave it out.")
        return
    if config.algo.runner is TRL_GRPO or config.algo.needs.rejected:
        raise InputError(
            "algo=dpo and algo=trl_grpo do not take images here. Choose algo=sft, algo=grpo or another of its family."
        )
    for option in ("packing", "padding_free"):
        if config.is_supervised and config.algo.args.get(option):
            raise InputError(f"algo.args.{option} cannot be used with images. Remove it.")


def _check_the_frozen_models(plan: Plan) -> None:
    """Refuse a reference or a teacher that would not read the policy's image tokens as the same image."""
    ours = plan.workload.model.tower
    for name, size in plan.workload.auxiliary.items():
        if ours and size.scorer and (size.scorer.tower and size.scorer.tower.geometry) != ours.geometry:
            raise InputError(
                f"{name} is {size.description}, which does not read images as {plan.config.model.path} does. Name a "
                "vision-language model of the same family."
            )
