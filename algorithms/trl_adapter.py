"""Stock TRL's GRPOTrainer, from the same settings and into the same run folder.

TRL generates and updates. Scoring, evaluation, the record and the choice of when to save stay ours, so that its runs
compare with the built-in loop's. TRL counts updates where we count rollouts.
"""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from transformers import PrinterCallback, TrainerCallback

from algorithms.config.algo import GRPOConfig
from algorithms.config.job import Job
from algorithms.control import Control, Stopped
from algorithms.grpo import GRPO
from algorithms.models.loading import switch_dropout_off
from algorithms.rollout.samples import Completion, Sample, rewards_by_group
from algorithms.training.metrics import Metrics, Stopwatch, average
from algorithms.training.optimizer import optimizer_class
from algorithms.training.ranks import Ranks
from algorithms.training.session import Session

SAME_NAME = {
    "algo": "num_generations num_iterations beta mask_truncated_completions loss_type scale_rewards epsilon "
    "epsilon_high importance_sampling_level use_bias_correction_kl",
    "rollout": "max_completion_length temperature top_k top_p",
    "train": "learning_rate lr_scheduler_type lr_scheduler_kwargs weight_decay max_grad_norm gradient_checkpointing",
}
FROM_TRL_LOG = ("loss", "grad_norm", "learning_rate", "kl", "entropy", "clip_ratio/")
TRL_FOLDER = "trl"  # inside a checkpoint of ours


class _NoStepsLeft(Exception):
    """The last step was saved already. TRL has loaded it, and must not take another."""


@dataclass
class StockGRPO:
    config: GRPOConfig

    def train(self, job: Job, ranks: Ranks, control: Control) -> None:
        with Session(job, ranks, control) as session:
            checkpoint = session.restore()
            bridge = Bridge(session, GRPO(self.config))
            # Rows are passed by number: Arrow would want one type per column, and rewards get the originals.
            rows = [{"prompt": example.prompt, "row": row} for row, example in enumerate(session.data.train)]
            trainer = trl.GRPOTrainer(
                model=session.policy.model,
                processing_class=session.tokenizer,
                reward_funcs=bridge.reward,
                args=trl_config(session),
                train_dataset=datasets.Dataset.from_list(rows),
                callbacks=[bridge],
            )
            trainer.optimizer_cls_and_kwargs = optimizer_class(job.recipe.train)
            trainer.remove_callback(PrinterCallback)
            try:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint / TRL_FOLDER))
            except _NoStepsLeft:
                pass
            finally:
                shutil.rmtree(trainer.args.output_dir, ignore_errors=True)
            session.save_final_model()


def trl_config(session: Session) -> Any:
    job, recipe, ranks = session.job, session.job.recipe, session.ranks
    per_rank = recipe.completions_per_step // ranks.size
    row_tokens = max(len(example.prompt_ids) for example in session.data.train) + recipe.rollout.max_completion_length
    most_rows = max(1, job.sizes.micro_batch_tokens // row_tokens)
    micro_batch = max(rows for rows in range(1, most_rows + 1) if per_rank % rows == 0)
    deepspeed = None
    if job.uses_zero(ranks.size):
        from algorithms.training.zero import zero_config

        batch_keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        deepspeed = zero_config(session.policy, job) | dict.fromkeys(batch_keys, "auto")
    return trl.GRPOConfig(
        **{name: getattr(getattr(recipe, group), name) for group, names in SAME_NAME.items() for name in names.split()},
        output_dir=str(job.folder / ".trl.partial"),
        seed=recipe.seed,
        max_steps=job.sizes.max_steps * recipe.algo.num_iterations,
        warmup_steps=recipe.train.warmup(job.sizes.max_steps) * recipe.algo.num_iterations,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=per_rank // micro_batch,
        min_p=recipe.rollout.min_p or None,
        disable_dropout=True,
        use_cpu=not job.on_gpu,
        bf16=recipe.model.precision(job.on_gpu) == "bfloat16",
        deepspeed=deepspeed,
        trust_remote_code=recipe.model.trust_remote_code,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


class Bridge(TrainerCallback):
    """Tells the session of each step, and TRL when to save."""

    def __init__(self, session: Session, grpo: GRPO) -> None:
        self.session = session
        self.grpo = grpo
        self.samples: list[Sample] = []
        self.logs: list[Metrics] = []
        self.watch = session.begin_step()
        self.stopping = False

    def reward(self, completion_ids: list[list[int]], row: list[int], **_: Any) -> list[float | None]:
        session, examples = self.session, self.session.data.train
        stop_ids = session.collector.engine.referee.stop_ids
        completions = [Completion(ids, [True] * len(ids), truncated=ids[-1] not in stop_ids) for ids in completion_ids]
        with self.watch.phase("reward"):
            results = session.collector.score([examples[index] for index in row], completions, session.state)
        all_rows = [index for share in session.ranks.gather(row) for index in share]
        self.samples = session.collector.gather([examples[index] for index in all_rows], results)
        session.check_grader(self.samples)
        return [sample.score.reward for sample in session.ranks.shares(self.samples)[session.ranks.rank]]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._evaluate()
        if self.session.step == self.session.job.sizes.max_steps:
            raise _NoStepsLeft

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.session.control.beat()

    def on_log(self, args: Any, state: Any, control: Any, logs: Metrics, **_: Any) -> None:
        session = self.session
        if "loss" not in logs:
            return
        self.logs.append({k: v for k, v in logs.items() if k.startswith(FROM_TRL_LOG) and math.isfinite(v)})
        if len(self.logs) < args.num_iterations:
            return
        advantages = self.grpo.advantages(rewards_by_group(self.samples, args.num_generations)).flatten().tolist()
        session.finish_step(
            self.samples, advantages, average(self.logs) | self.watch.metrics() | {"updates": len(self.logs)}
        )
        self.logs.clear()
        try:
            self._evaluate()
            session.control.stop_if_any_rank_is_asked(session.ranks.gather)
        except Stopped:
            self.stopping = True
        control.should_save = session.is_save_due() or self.stopping

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        def adopt(checkpoint: Path) -> None:
            self.session.ranks.barrier()
            if self.session.ranks.is_main:
                Path(args.output_dir, f"checkpoint-{state.global_step}").rename(checkpoint / TRL_FOLDER)

        self.session.save(adopt)
        if self.stopping:
            raise Stopped

    def _evaluate(self) -> None:
        model = self.session.policy.model
        switch_dropout_off(model)
        with torch.random.fork_rng():  # TRL samples from the global generator, and saves its state
            self.session.evaluate_if_due()
        model.train()
        self.watch = Stopwatch(self.session.ranks.device)
