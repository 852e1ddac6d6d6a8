"""Connect a trainer of TRL's to a run. TRL updates the weights, while evaluation, the record and saving stay ours.

So its runs compare with the built-in loop's. TRL counts updates where we count steps.
"""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

from algorithms.config.algo import PreferenceConfig
from algorithms.models.loading import switch_dropout_off
from algorithms.models.sharding import stop_tracing
from algorithms.reporting.metrics import Metrics, average
from algorithms.rollout.batches import Batch
from algorithms.runtime.bookkeeper import Bookkeeper
from algorithms.runtime.failures import AGREED_ENDINGS
from algorithms.runtime.process import FOR_A_STEP, Runtime
from algorithms.stock_trl.options import SAME_NAME
from algorithms.stock_trl.patches import restore_token_count, save_checkpoint_now
from algorithms.system.checkpoints import MAKE_ROOM, why_unwritable
from algorithms.system.stopwatch import Stopwatch
from algorithms.training.optimizer import optimizer_class
from rewards.errors import RunError

TRL_FOLDER = "trl"  # inside a checkpoint of ours


class _NoStepsLeft(Exception):
    """The last step was saved already. TRL has loaded it, and must not take another."""


def common_options(runtime: Runtime) -> dict[str, Any]:
    """The options that every trainer of TRL's gets from the job's settings and sizes."""
    job = runtime.job
    recipe = job.recipe
    ranks = runtime.ranks
    per_rank = recipe.completions_per_step // ranks.size
    row_tokens = runtime.statistics.longest_prompt + recipe.rollout.max_completion_length
    if isinstance(recipe.algo, PreferenceConfig):  # a row has a chosen and a rejected completion
        row_tokens *= 2
    most_rows = max(1, job.sizes.micro_batch_tokens // row_tokens)
    micro_batch = max(rows for rows in range(1, most_rows + 1) if per_rank % rows == 0)
    deepspeed = None
    if (settings := job.optimization(ranks.size)).zero_stage:
        from algorithms.training.zero import zero_config

        batch_keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        deepspeed = zero_config(runtime.actor.policy, settings) | dict.fromkeys(batch_keys, "auto")
    return {name: getattr(recipe.train, name) for name in SAME_NAME} | {
        "output_dir": str(job.folder / ".trl.partial"),
        "seed": recipe.seed,
        "max_steps": job.sizes.max_steps * recipe.algo.num_iterations,
        "warmup_steps": recipe.train.warmup(job.sizes.max_steps) * recipe.algo.num_iterations,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": per_rank // micro_batch,
        "gradient_checkpointing": job.sizes.gradient_checkpointing,
        "use_cpu": not job.on_gpu,
        "bf16": recipe.model.dtype == "bfloat16",
        "deepspeed": deepspeed,
        "trust_remote_code": recipe.model.trust_remote_code,
        "router_aux_loss_coef": recipe.algo.router_aux_loss_coef,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class Bridge(TrainerCallback):
    """A callback that has a TRL trainer's steps logged and evaluated like our own, and tells TRL when to save."""

    def __init__(self, books: Bookkeeper) -> None:
        self.books = books
        self.runtime = books.runtime
        self.checkpoint = books.resumed_from
        self.logs: list[Metrics] = []  # of the current step's updates
        self.runtime.seed_user_code(books.state.step, FOR_A_STEP)
        self.watch = Stopwatch(self.runtime.ranks.device)
        self.ending: BaseException | None = None  # to be raised once TRL has saved

    def train(self, trainer: Any) -> None:
        """Run TRL's trainer from the last checkpoint to the end, and save the final model."""
        self.trainer = trainer
        trainer.optimizer_cls_and_kwargs = optimizer_class(self.runtime.job.recipe.train)
        if getattr(trainer.args, "disable_dropout", False):  # TRL only finds dropout that is a layer of its own
            for module in self.runtime.actor.policy.modules():
                if isinstance(getattr(module, "attention_dropout", None), float):
                    module.attention_dropout = 0.0  # type: ignore[assignment]
        if trainer.is_deepspeed_enabled:  # it resumes from DeepSpeed's files, and the checkpointer saves the model
            trainer.save_model = lambda *_, **__: None
        if self.checkpoint:
            restore_token_count(trainer, self.checkpoint / TRL_FOLDER)
        trainer.add_callback(self)
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train(resume_from_checkpoint=self.checkpoint and str(self.checkpoint / TRL_FOLDER))
            self.runtime.ranks.barrier()  # each rank lists TRL's output folder last of all, so none removes it earlier
        except _NoStepsLeft:
            pass
        except Exception as error:
            if refusal := why_unwritable(self.runtime.job.folder):
                raise RunError(f"Could not write a checkpoint: {refusal}. {MAKE_ROOM}") from error
            raise
        finally:
            shutil.rmtree(trainer.args.output_dir, ignore_errors=True)
        self.books.checkpointer.save_final_model()

    def save_now(self) -> None:
        """Have TRL write a checkpoint of the last finished step, unless it is saved. Call this between two steps."""
        if self.books.state.step != self.books.checkpointer.saved_step:
            save_checkpoint_now(self.trainer)
            self.on_save(self.trainer.args, self.trainer.state)

    def finish_step(self, metrics: Metrics) -> None:
        """Record a step that TRL has finished, with TRL's metrics of it."""
        self.books.finish_step(Batch([], []), [], metrics)

    def on_train_begin(self, *_: Any, lr_scheduler: Any, **__: Any) -> None:
        if self.runtime.job.shards_weights:
            stop_tracing(self.trainer.model_wrapped)
        if self.checkpoint:  # it holds the next step's rate under the schedule of then, and the run may be longer now
            schedule = getattr(lr_scheduler, "scheduler", lr_scheduler)
            schedule.base_lrs = [self.trainer.args.learning_rate] * len(schedule.base_lrs)  # a branch may change it
            schedule.last_epoch -= 1
            schedule.step()
        self._evaluate()
        if self.books.state.step == self.runtime.job.sizes.max_steps:
            raise _NoStepsLeft

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.runtime.control.heartbeat()

    def on_log(self, args: Any, state: Any, control: Any, logs: Metrics, **_: Any) -> None:
        if "loss" not in logs:
            return
        if not all(math.isfinite(logs.get(name, 0.0)) for name in ("loss", "grad_norm")):  # and TRL has applied it
            raise RunError(
                f"The gradient of step {self.books.state.step + 1} was not finite. No checkpoint holds its effect. "
                "Try a lower train.learning_rate."
            )
        self.logs.append({name: value for name, value in logs.items() if value is not None and math.isfinite(value)})
        if len(self.logs) < self.runtime.job.recipe.algo.num_iterations:
            return
        self.finish_step(average(self.logs) | self.watch.metrics() | {"updates": float(len(self.logs))})
        self.logs.clear()
        try:
            self._evaluate()
            self.runtime.passes.stop_if_asked()
        except AGREED_ENDINGS as ending:
            self.ending = ending
        control.should_save = self.books.checkpointer.is_due() or self.ending is not None

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        def adopt(checkpoint: Path) -> None:
            self.runtime.ranks.barrier()
            if self.runtime.ranks.is_main:
                Path(args.output_dir, f"checkpoint-{state.global_step}").rename(checkpoint / TRL_FOLDER)

        self.books.checkpointer.save(adopt)
        if self.ending:
            raise self.ending

    def _evaluate(self) -> None:
        """Evaluate if that is due, without dropout, and leave TRL's random generators as they were."""
        model = self.runtime.actor.policy.model
        switch_dropout_off(model)
        device = self.runtime.ranks.device
        on_cpu = torch.get_rng_state()
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

        def restore_rng() -> None:
            """Put torch's global generators back, since TRL samples from them and saves their state."""
            torch.set_rng_state(on_cpu)
            if on_gpu is not None:
                torch.cuda.set_rng_state(on_gpu, device)

        def save() -> None:
            restore_rng()
            self.save_now()

        try:
            self.books.evaluate_if_due(save)
        finally:
            restore_rng()
        model.train()
        self.watch = Stopwatch(self.runtime.ranks.device)
