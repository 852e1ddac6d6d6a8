"""TRL's SFTTrainer and DPOTrainer, which learn from completions that the dataset gives."""

from typing import Any

from algorithms.config.algo import SupervisedConfig
from algorithms.config.job import Job
from algorithms.control import Control
from algorithms.models.loading import load_base_model
from algorithms.stock_trl.bridge import Bridge, common_options
from algorithms.stock_trl.options import build_trainer
from algorithms.training.ranks import Ranks
from algorithms.training.session import Session


class Supervised:
    def __init__(self, config: SupervisedConfig, **_: Any) -> None:
        self.config = config

    def run(self, job: Job, ranks: Ranks, control: Control) -> None:
        with Session(job, ranks, control) as session:
            bridge, player, reference = Bridge(session), session.player, None
            named = job.helper_files.get("reference")
            if self.config.beta and (named or not job.recipe.model.lora.r):
                reference = load_base_model(job.recipe.model, named or job.model_files, ranks.device)
            options = common_options(session)
            bridge.train(
                build_trainer(
                    self.config, options, player.policy.model, reference, player.tokenizer, session.one_epoch()
                )
            )
