"""One rank of a run, from its first instruction to its exit. It runs from the snapshot."""

import contextlib
import errno
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from algorithms.config.intervals import parse_duration
from algorithms.config.job import Job, Rungs, uses_zero
from algorithms.control import Control, Stopped
from algorithms.run_folder import saved_step
from launcher import scheduler
from launcher.config.objective import Objective
from launcher.config.schema import RunConfig, to_plain
from launcher.execution import environment
from launcher.execution.watchdog import Watchdog
from launcher.runs.run import DISK_FULL, Attempt, Outcome, Run, Start, now
from launcher.runs.store import Store
from launcher.search.record import Search
from rewards.support import plugins
from rewards.support.errors import InputError, RunError, describe

log = logging.getLogger("launcher")

OUTRUN = "its search"
TIME_IS_UP = "SLURM's warning signal"
STOP_SIGNALS = {signal.SIGUSR2: TIME_IS_UP, signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}
EXIT_STOPPED = 75  # EX_TEMPFAIL: nothing is wrong, but the run is not finished
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def run_slurm_task(folder: str, attempt_number: int) -> NoReturn:
    """What submitit calls in each task."""
    import submitit

    task = submitit.JobEnvironment()
    start = f"{attempt_number}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    Worker(Run(Path(folder)), attempt_number, task.global_rank).work(task.local_rank, task.hostnames[0], start)


class Worker:
    def __init__(self, run: Run, attempt_number: int, rank: int) -> None:
        # First of all, and in place of submitit's handlers, which would requeue without saving.
        self.control = Control()
        self.signals: set[int] = set()
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a local launch passes it on as SIGTERM
        self.run = run
        self.rank = rank
        self.attempt: Attempt = run.record.attempts[attempt_number - 1]

    def _on_signal(self, number: int, _: object) -> None:
        self.signals.add(number)
        self.control.ask_to_stop(STOP_SIGNALS[signal.Signals(number)])

    def work(self, local_rank: int, main_host: str, start: str) -> NoReturn:
        run, attempt = self.run, self.attempt
        if attempt.cancelled or attempt is not run.attempt:  # an old job was requeued by hand
            _exit(EXIT_STOPPED)
        self._log_to_file()
        try:
            config = run.config()
            if self.rank == 0:
                self._record_start(config)
                if attempt.warning_seconds:
                    threading.Thread(target=self._requeue_in_time, args=[attempt.warning_seconds], daemon=True).start()
            environment.prepare_process(attempt, self.rank, local_rank)
            environment.find_main_rank(run, self.rank, main_host, start)
            code = self._train(config)
        except BaseException as error:
            self._record_failure(error)
            code = 1
        _exit(code)

    def _log_to_file(self) -> None:
        with self.run.log_file(self.rank).open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        for name in ("algorithms", "launcher"):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [handler], False
            logger.setLevel(logging.INFO)

    def _record_start(self, config: RunConfig) -> None:
        run, number = self.run, self.attempt.number
        run.failure_file(number).unlink(missing_ok=True)  # left by a rank that outlived the others in a preemption
        starts = run.outcome().starts
        step = saved_step(run.folder)
        idle = sum(start.attempt == number and start.step == step for start in starts)
        run.save_outcome(Outcome(number, "running", None, [*starts, Start(number, now(), socket.gethostname(), step)]))
        if idle > config.hardware.max_idle_requeues:
            raise RunError(
                f"Requeued {idle} times without saving a new step. Raise hardware.time so that a step fits, "
                "or lower train.save_steps."
            )

    def _train(self, config: RunConfig) -> int:
        run, attempt = self.run, self.attempt
        gc.disable()  # importing makes millions of objects that all stay, and looking through them takes a second
        from algorithms import loop
        from algorithms.training.ranks import Ranks

        gc.freeze()
        gc.enable()
        Watchdog(run, attempt, self.rank, self.control, parse_duration(config.hardware.stall_timeout) or 0).start()
        plugins.frozen_copies |= {Path(file): run.shared / copy for file, copy in attempt.user_code.items()}
        rungs = self._heed_the_search() if attempt.search else Rungs()
        job = Job(
            recipe=config,
            sizes=attempt.sizes,
            model_files=run.record.model,
            examples_file=run.shared / run.record.examples,
            folder=run.folder,
            helper_files=run.record.helpers,
            on_gpu=attempt.on_gpu,
            offload_optimizer=config.hardware.offload_optimizer,
            name=run.record.name,
            sweep=run.record.sweep,
            logged_config=to_plain(config),
            rungs=rungs,
        )
        ranks = Ranks.join(on_gpu=attempt.on_gpu, with_group=uses_zero(config.model, attempt.ranks, attempt.on_gpu))
        algorithm = plugins.load(config.algo._target_)(config.algo, **config.algo.args)
        try:
            if config.algo.runs_stock_trl or not config.algo.trains:
                algorithm.run(job, ranks, self.control)
            else:
                loop.train(algorithm, job, ranks, self.control)
        except Stopped:
            # Any rank's exit ends the others, so none leaves before rank 0 has had its say.
            return ranks.from_main(self._stop() if ranks.is_main else EXIT_STOPPED)
        if ranks.is_main:
            self._say("completed")
        ranks.barrier()
        return 0

    def _heed_the_search(self) -> Rungs:
        """The verdict is reached here, in the job, so that a trial neither waits for it nor trains on in vain."""
        from launcher.search.study import Study

        search = Search.with_id(Store(self.run.folder.parent), self.attempt.search or "")
        steps = search.record.settings.rungs(self.attempt.sizes.max_steps)

        def judge(step: int) -> None:
            if Study(search).is_outrun(self.attempt.trial, self.run, steps.index(step)):
                self.control.stop_reason = OUTRUN

        is_held_out = any(name.startswith("eval_") for name in Objective.parse(search.record.objective).metrics)
        return Rungs(tuple(steps), is_held_out, judge)

    def _stop(self) -> int:
        reason = self.control.stop_reason
        log.info("Stopped by %s. Step %d is saved.", reason, saved_step(self.run.folder))
        if reason == OUTRUN:
            self._say("pruned", "stopped early: other trials of its search did better")
            return 0
        self._say("interrupted", f"stopped by {reason}")
        if reason == TIME_IS_UP and self.attempt.executor == "slurm":
            self._requeue()
        return EXIT_STOPPED

    def _requeue_in_time(self, warning_seconds: int) -> None:
        """A slow reward or a second update cannot be dropped. Better to lose them than to run into the limit."""
        while self.control.stop_reason != TIME_IS_UP:
            time.sleep(1)
        time.sleep(max(warning_seconds - 15, warning_seconds / 2))
        log.warning("No time is left to save. The run goes on from step %d.", saved_step(self.run.folder))
        self._requeue()

    def _requeue(self) -> None:
        if signal.SIGTERM in self.signals or Run(self.run.folder).record.attempts[-1].cancelled:
            return  # cancelled meanwhile, or preempted, in which case SLURM requeues
        limit = self.run.config().hardware.max_requeues
        if sum(start.attempt == self.attempt.number for start in self.run.outcome().starts) > limit:
            self._say("interrupted", f"its time was up, and hardware.max_requeues={limit} allows no more")
            return
        try:
            scheduler.call("scontrol", "requeue", _own_job_id())
            self._say("requeued", f"stopped by {TIME_IS_UP}")
        except scheduler.SchedulerError as error:
            self._say("interrupted", f"its time was up, and SLURM would not requeue it: {error}")

    def _say(self, state: str, reason: str | None = None) -> None:
        self.run.save_outcome(Outcome(self.attempt.number, state, reason, self.run.outcome().starts))

    def _record_failure(self, error: BaseException) -> None:
        cause, details = f"rank {self.rank}: {describe(error)}", "".join(traceback.format_exception(error))
        if isinstance(error, RunError | InputError):
            cause, details = " ".join(str(error).split()), ""
        elif isinstance(error, MemoryError) or any(
            words in str(error) for words in ("out of memory", "can't allocate")
        ):
            sizes = self.attempt.sizes
            cause = (
                f"out of memory on rank {self.rank}: resume with train.micro_batch_tokens below "
                f"{sizes.micro_batch_tokens}, rollout.batch_size below {sizes.generation_batch}, "
                "or train.gradient_checkpointing=true"
            )
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause, details = DISK_FULL, ""
        elif any(words in str(error) for words in _LOST_PEER):
            cause = f"rank {self.rank} lost contact with another rank, which was killed or lost its node"
        self.run.record_failure(self.attempt.number, f"{cause}\n{details}".strip())
        with contextlib.suppress(OSError):
            log.error("Failed: %s", cause)


def _own_job_id() -> str:
    """The last point of an array has the array's own id, and requeueing that would requeue every point."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _exit(code: int) -> NoReturn:
    """At once. An orderly shutdown waits for the other ranks, who may be waiting for this one."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


if __name__ == "__main__":
    folder, attempt_number, rank = sys.argv[1:]
    Worker(Run(Path(folder)), int(attempt_number), int(rank)).work(int(rank), "127.0.0.1", attempt_number)
