"""TRL's SFTTrainer and DPOTrainer, which learn from completions that the dataset gives."""

from typing import Any

from algorithms.config.algo import PreferenceConfig, SupervisedConfig
from algorithms.runtime.bookkeeper import Bookkeeper
from algorithms.stock_trl.bridge import Bridge, common_options
from algorithms.stock_trl.images import SFTTrainerWithImages
from algorithms.stock_trl.options import build_trainer, with_arguments
from algorithms.stock_trl.patches import divide_by_the_steps_tokens


class Supervised:
    """The algorithm of `algo=sft` and `algo=dpo`, which hands the job to TRL's trainer for it."""

    def __init__(self, config: SupervisedConfig, **_: Any) -> None:
        self.config = config

    def run(self, books: Bookkeeper) -> None:
        """Train on the dataset's completions with TRL, from the last checkpoint to the end."""
        runtime = books.runtime
        job = runtime.job
        actor = runtime.actor
        bridge = Bridge(books)
        reference = None
        named = job.auxiliary_files.get("reference")
        if self.config.beta and (named or not job.recipe.model.lora.r):
            reference = actor.load_frozen(named or job.model_files).model
        options = common_options(runtime)
        examples = [prompt.example for prompt in runtime.one_epoch()]
        if runtime.statistics.images.count:
            trainer = SFTTrainerWithImages(
                actor.policy, examples, with_arguments(options, self.config), actor.tokenizer
            )
        else:
            trainer = build_trainer(self.config, options, actor.policy.model, reference, actor.tokenizer, examples)
        if not isinstance(self.config, PreferenceConfig):
            divide_by_the_steps_tokens(trainer)
        bridge.train(trainer)
