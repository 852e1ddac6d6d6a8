"""Make the processes that a user's code starts inside a rank obey signals, hold no lock, and end with the run."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Collection, Mapping, MutableMapping

import psutil

MARK = "RL_LAUNCH_RUN"
"""The environment variable that marks a local run's ranks and their descendants, even those in another session."""
LOCK = "RL_LAUNCH_LOCK"
"""The environment variable with the file descriptor and inode of the lock that shows a local run to be alive."""
_PR_SET_PDEATHSIG = 1


def give_forks_a_fresh_start(handled: Collection[signal.Signals]) -> None:
    """Make each process that this rank forks drop the rank's signal handlers and the run's lock.

    With the handlers a fork would survive terminate(), and with the lock it would keep a dead run looking alive.
    """
    lock = _lock_named_in(os.environ)
    rank = os.getpid()
    main_thread = threading.get_ident()
    prctl = getattr(ctypes.CDLL(None), "prctl", None)  # only on Linux
    for descriptor in lock:
        os.set_inheritable(descriptor, False)

    def in_the_fork() -> None:
        for number in handled:  # the rank alone answers Ctrl-C and SLURM's warning, which reach every process
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        # The parent-death signal is sent when the forking thread ends, so it is set only for forks of the main thread.
        if prctl and (os.getppid(), threading.get_ident()) == (rank, main_thread):
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        while lock:
            os.close(lock.pop())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)

    # Block the signals while forking, since Python discards one that reaches a fork before it has its own handlers.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, handled),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, handled),
        after_in_child=in_the_fork,
    )


def naming_the_lock(descriptor: int) -> dict[str, str]:
    """The environment variable by which a child process knows which inherited descriptor is the run's lock."""
    return {LOCK: f"{descriptor}:{os.fstat(descriptor).st_ino}"}


def hand_the_lock_on(environment: Mapping[str, str]) -> None:
    """Keep the run's lock open for the program that replaces this rank, which starts with this `environment`."""
    for descriptor in _lock_named_in(dict(environment)):
        os.set_inheritable(descriptor, True)


def _lock_named_in(environment: MutableMapping[str, str]) -> list[int]:
    """Remove LOCK from an environment, and return the run lock's file descriptor in a list, or [] if there is none.

    The inode is checked, since a wrapper around the rank may have closed the descriptor and its number been reused.
    """
    number, _, inode = environment.pop(LOCK, "").partition(":")
    with contextlib.suppress(OSError, ValueError):
        if os.fstat(int(number)).st_ino == int(inode):
            return [int(number)]
    return []


def end_marked(mark: str) -> list[psutil.Process]:
    """Kill and return a run's leftover processes: every other one whose environment has RL_LAUNCH_RUN set to `mark`."""
    killed = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                process.kill()
                killed.append(process)
    return killed


def end_own() -> None:
    """Kill the descendants of a rank that is about to exit. SLURM or the local launch ends any that have detached."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
