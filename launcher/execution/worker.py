"""One rank of a run, from its first instruction to its exit. It runs from the snapshot."""

import contextlib
import errno
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from algorithms.config.intervals import parse_duration
from algorithms.config.job import Job
from algorithms.system.control import Control, Stopped
from algorithms.system.importing import importing_libraries
from algorithms.system.offline import import_bitsandbytes
from algorithms.system.rollbacks import RolledBack
from algorithms.system.run_folder import saved_step
from launcher.config.own_settings import with_own_settings
from launcher.config.schema import RunConfig, to_plain
from launcher.execution import descendants, environment, requeue
from launcher.execution.plain_paths import plain
from launcher.execution.requeue import TIME_IS_UP
from launcher.execution.watchdog import Watchdog
from launcher.runs.gpu_use import keep_noting_gpu_use
from launcher.runs.inputs import refuse_if_changed
from launcher.runs.privacy import keep_new_files_as_private_as
from launcher.runs.run import DISK_FULL, PILOT_IS_DONE, Attempt, Outcome, Run, Start, now
from launcher.trials.rungs import OUTRUN, rungs_of
from rewards import debugging, plugins
from rewards.errors import InputError, RunError, describe
from rewards.secrets import redact_standard_streams
from rewards.user_code import place_of

log = logging.getLogger("launcher")

STOP_SIGNALS = {signal.SIGUSR2: TIME_IS_UP, signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}
EXIT_STOPPED = 75  # EX_TEMPFAIL: nothing is wrong, but the run is not finished
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def run_slurm_task(folder: str, attempt_number: int) -> NoReturn:
    """Be one rank of a run on SLURM. submitit calls this in each task of the job."""
    import submitit

    task = submitit.JobEnvironment()
    start = f"{attempt_number}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    Worker(Run(Path(folder)), attempt_number, task.global_rank).work(task.local_rank, task.hostnames[0], start)


def become_a_rank(variables: dict[str, str], folder: Path, *arguments: object) -> NoReturn:
    """Replace this process with a new Python that is one rank of the run in `folder`, with these variables.

    `arguments` are the attempt's number and the rank, followed by those of `Worker.work`.
    """
    words = [str(plain(folder)), *map(str, arguments)]
    os.execve(sys.executable, [sys.executable, "-P", "-u", "-m", "launcher.execution.worker", *words], variables)


def import_the_trainer() -> ModuleType:
    """Import the module that carries out a job, and with it torch and the other libraries."""
    with importing_libraries():
        import_bitsandbytes()
        from algorithms import runners
    return runners


class Worker:
    """One rank's process: it listens for signals, runs the trainer, and records how the run ended."""

    def __init__(self, run: Run, attempt_number: int, rank: int) -> None:
        # First of all, and in place of submitit's handlers, which would requeue without saving.
        self.control = Control()
        self.first_environment = dict(os.environ)
        self.signals: set[int] = set()
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a rank that starts again has held them back
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a local launch passes it on as SIGTERM
        descendants.give_forks_a_fresh_start(STOP_SIGNALS)
        self.run = run
        self.rank = rank
        self.attempt: Attempt = run.record.attempts[attempt_number - 1]
        self.control.pause_at = self.attempt.pause_at

    def _on_signal(self, number: int, _: object) -> None:
        self.signals.add(number)
        self.control.ask_to_stop(STOP_SIGNALS[signal.Signals(number)])

    def work(self, local_rank: int, main_host: str, start: str) -> NoReturn:
        """Connect to the other ranks through rank 0 on `main_host`, train, and exit the process.

        `start` is a label that differs each time a requeued job starts, so that an old address of rank 0 is not used.
        """
        run = self.run
        attempt = self.attempt
        if attempt.cancelled or attempt is not run.attempt:  # an old job was requeued by hand
            _exit(EXIT_STOPPED)
        keep_new_files_as_private_as(run.folder)
        self._set_up_debugging()
        self._log_to_file()
        try:
            config = run.config()
            if self.rank == 0:
                self._record_start(config)
                if attempt.warning_seconds and not attempt.ticket:  # a pack requeues as a whole
                    threading.Thread(
                        target=requeue.before_the_limit, args=[run, attempt, self.control, self.signals], daemon=True
                    ).start()
            environment.prepare_process(attempt, self.rank, local_rank)
            if attempt.on_gpu and local_rank == 0:
                threading.Thread(target=keep_noting_gpu_use, args=[run.logs, self.rank], daemon=True).start()
            environment.find_main_rank(run, self.rank, main_host, start)
            code = self._train(config)
        except RolledBack:
            self._start_again(local_rank, main_host, f"{start}-again")
        except BaseException as error:
            self._record_failure(error)
            code = 1
        _exit(code)

    def _start_again(self, *place: object) -> NoReturn:
        """Replace this process with a new rank of the same job. `place` holds its arguments for `work`.

        A roll-back thus takes the path of any resumed run, and no library has to be set up twice in one process.
        """
        _flush_and_end_descendants()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        for number in self.signals:  # they stay pending until the new rank listens
            signal.raise_signal(number)
        descendants.hand_the_lock_on(self.first_environment)
        become_a_rank(self.first_environment, self.run.folder, self.attempt.number, self.rank, *place)

    def _set_up_debugging(self) -> None:
        """Keep the launch's own input and output for `breakpoint()`, if this is the only rank of a local run."""
        if self.attempt.executor != "local" or self.attempt.ranks > 1 or self.attempt.ticket:
            debugging.debug_on(None, None)
            return
        debugging.debug_on(os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1))
        with Path(os.devnull).open() as nothing:  # no other code is to read what the user types
            os.dup2(nothing.fileno(), 0)

    def _log_to_file(self) -> None:
        """Send all further output of this process to the rank's log, without any secrets in it."""
        with self.run.log_file(self.rank).open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
        redact_standard_streams()
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        for name in ("algorithms", "launcher"):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [handler], False
            logger.setLevel(logging.INFO)

    def _record_start(self, config: RunConfig) -> None:
        run = self.run
        number = self.attempt.number
        run.failure_file(number).unlink(missing_ok=True)  # left by a rank that outlived the others in a preemption
        before = run.outcome()
        was_requeued = (before.attempt, before.state) == (number, "requeued")
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        start = Start(number, now(), socket.gethostname(), saved_step(run.folder), was_requeued, gpus)
        run.save_outcome(Outcome(number, "running", None, [*before.starts, start]))
        requeue.refuse_if_idle(run, number, config.hardware.max_idle_requeues)

    def _train(self, config: RunConfig) -> int:
        """Run the trainer on this rank, and return the process's exit code."""
        run = self.run
        attempt = self.attempt
        runners = import_the_trainer()
        from algorithms.system.distributed import DistributedContext

        Watchdog(run, attempt, self.rank, self.control, parse_duration(config.hardware.stall_timeout) or 0).start()
        plugins.frozen_copies |= {Path(file): run.shared / copy for file, copy in attempt.user_code.items()}
        if self.rank == 0:  # also after a requeue, which no launch command precedes
            refuse_if_changed(run)
        job = Job(
            recipe=with_own_settings(config),
            sizes=attempt.sizes,
            model_files=run.record.model,
            examples_file=run.shared / run.record.examples,
            folder=run.folder,
            auxiliary_files=run.record.helpers,
            on_gpu=attempt.on_gpu,
            offload_optimizer=config.hardware.offload_optimizer,
            name=run.record.name,
            sweep=run.record.sweep,
            logged_config=to_plain(config),
            rungs=rungs_of(run, attempt, self.control),
            first_folder=Path(run.record.first_folder),
            timings_file=run.timings_file(attempt.number),
            shards_weights=config.hardware.shards_weights,
            branch_step=run.record.branch.step,
        )
        with_group = bool(job.optimization(attempt.ranks).zero_stage)
        ranks = DistributedContext.join(on_gpu=attempt.on_gpu, with_group=with_group)
        try:
            runners.run(job, ranks, self.control)
        except Stopped:
            # Any rank's exit ends the others, so none leaves before rank 0 has had its say.
            return ranks.from_main(self._stop() if ranks.is_main else EXIT_STOPPED)
        if ranks.is_main:
            self.run.say(self.attempt, "completed")
        ranks.barrier()
        return 0

    def _stop(self) -> int:
        """Record why the run has stopped, requeue it if its time was up, and return the exit code."""
        reason = self.control.stop_reason
        log.info("Stopped by %s. Step %d is saved.", reason, saved_step(self.run.folder))
        if reason == OUTRUN:
            self.run.say(self.attempt, "pruned", "stopped early: other trials of its search did better")
            return 0
        if self.attempt.pause_at and saved_step(self.run.folder) >= self.attempt.pause_at:
            self.run.say(self.attempt, "interrupted", PILOT_IS_DONE)
            return 0
        self.run.say(self.attempt, "interrupted", f"stopped by {reason}")
        if reason == TIME_IS_UP and self.attempt.executor == "slurm" and not self.attempt.ticket:
            requeue.requeue(self.run, self.attempt, self.signals)
        return EXIT_STOPPED

    def _record_failure(self, error: BaseException) -> None:
        """Write the cause of a failure into the run folder, with advice for the usual ones in place of a traceback."""
        cause = f"rank {self.rank}: {describe(error)}{place_of(error)}"
        details = "".join(traceback.format_exception(error))
        if not self.run.config_file.exists():
            cause = f"{self.run.folder} was moved or removed while the run went on. Resume it where it is now"
            moved = Run(Path("/proc/self/fd/1").resolve().parent.parent)  # the open log has moved with it
            self.run = moved if moved.config_file.exists() else self.run
        elif isinstance(error, RunError | InputError):
            cause = " ".join(str(error).split())
            details = ""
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
            cause = DISK_FULL
            details = ""
        elif any(words in str(error) for words in _LOST_PEER):
            cause = f"rank {self.rank} lost contact with another rank, which was killed or lost its node"
        self.run.record_failure(self.attempt.number, f"{cause}\n{details}".strip())
        with contextlib.suppress(OSError):
            log.error("Failed: %s", cause)


def _exit(code: int) -> NoReturn:
    """Exit at once. An orderly shutdown waits for the other ranks, who may be waiting for this one."""
    _flush_and_end_descendants()
    os._exit(code)


def _flush_and_end_descendants() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    descendants.end_own()


if __name__ == "__main__":
    folder, attempt_number, rank, *place = sys.argv[1:]
    local_rank, main_host, start = place or (rank, "127.0.0.1", attempt_number)
    Worker(Run(Path(folder)), int(attempt_number), int(rank)).work(int(local_rank), main_host, start)
