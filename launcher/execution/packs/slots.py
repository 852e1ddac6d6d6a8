"""A slot is the GPUs and cores of one run in a pack. Its ranks are forks of the pack's process."""

import contextlib
import os
import signal
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from launcher.execution import descendants
from launcher.execution.endings import has_failed
from launcher.execution.worker import STOP_SIGNALS, Worker, become_a_rank
from launcher.runs.pack_folder import PackRecord
from launcher.runs.run import Attempt, Run


class Slot(NamedTuple):
    """The part of an allocation that one run may use."""

    gpus: str  # as in CUDA_VISIBLE_DEVICES
    cores: list[int]  # empty if there are too few to divide


def slots_of(pack: PackRecord) -> list[Slot]:
    """Divide the GPUs and the cores that this process was given among a pack's slots."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [*map(str, range(pack.slots * pack.gpus))]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    each = len(cores) // pack.slots
    return [
        Slot(",".join(gpus[number // pack.runs_per_gpu * pack.gpus :][: pack.gpus]), cores[number * each :][:each])
        for number in range(pack.slots)
    ]


@dataclass
class RunInSlot:
    """The processes of one run in a pack."""

    run: Run
    attempt: Attempt
    slot: Slot
    codes: dict[int, int | None] = field(default_factory=dict)  # by each rank's process id. None while it runs
    dying: list[psutil.Process] = field(default_factory=list)  # killed, and perhaps still holding the slot's GPUs

    @property
    def _mark(self) -> str:
        return f"{self.attempt.token}-{self.run.id}"

    def start(self, *, can_fork: bool) -> None:
        """Start the run's ranks. Unless they `can_fork`, each is a new Python, which imports the libraries again."""
        for rank in range(self.attempt.ranks):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the rank listens for them
            try:
                if not (process := os.fork()):
                    self._be_a_rank(rank, can_fork)
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            self.codes[process] = None

    def _be_a_rank(self, rank: int, can_fork: bool) -> NoReturn:
        try:
            os.setpgid(0, 0)  # so that whatever the rank forks can be ended with it
            with Path(os.devnull).open() as nothing, self.run.log_file(rank).open("a") as log:
                for number, stream in enumerate((nothing, log, log)):
                    os.dup2(stream.fileno(), number)
            os.environ |= {"CUDA_VISIBLE_DEVICES": self.slot.gpus, descendants.MARK: self._mark}
            if self.slot.cores:
                os.sched_setaffinity(0, self.slot.cores)
            place = rank, "127.0.0.1", f"{self.attempt.number}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
            if not can_fork:
                become_a_rank(dict(os.environ), self.run.folder, self.attempt.number, rank, *place)
            Worker(Run(self.run.folder), self.attempt.number, rank).work(*place)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def has_ended(self) -> bool:
        """Whether all ranks have exited, or one has failed."""
        for process in [process for process, code in self.codes.items() if code is None]:
            if ended := os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # its id stays taken
                self.codes[process] = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        return None not in self.codes.values() or has_failed([*self.codes.values()])

    def send(self, number: int) -> None:
        """Pass a signal on to the ranks."""
        for process in self.codes:
            os.kill(process, number)

    def kill(self) -> None:
        """Kill whatever is left of the run. This does not wait, since a process may be stuck in a driver."""
        for process in self.codes:
            self.dying.append(psutil.Process(process))
            os.kill(process, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process, signal.SIGKILL)
        self.dying += descendants.end_marked(self._mark)

    def has_left_its_slot(self) -> bool:
        """Whether every process that was killed has ended."""
        self.dying = [process for process in self.dying if not _has_ended(process)]
        return not self.dying


def _has_ended(process: psutil.Process) -> bool:
    with contextlib.suppress(ChildProcessError):  # only a rank is this process's own child
        return os.waitpid(process.pid, os.WNOHANG)[0] != 0
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
