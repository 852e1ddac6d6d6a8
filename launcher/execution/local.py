"""Run on this machine: a run with a process for each rank, or a pack of runs side by side."""

import contextlib
import os
import signal
import subprocess
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.execution import descendants, worker
from launcher.execution.endings import has_failed, record_ending
from launcher.execution.environment import local_python
from launcher.execution.following import Follower
from launcher.execution.packs.grouping import Allocation
from launcher.execution.packs.local_pack import LocalPack
from launcher.execution.plain_paths import plain
from launcher.runs import locks
from launcher.runs.run import Attempt, Run
from launcher.runs.status import lock_file
from launcher.terminal import as_overrides, say

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


class ThisMachine(contextlib.ExitStack):
    """Carries out the local runs of a launch command, one allocation after another.

    From its first run until it is closed, it holds the lock that shows these runs to be alive.
    """

    def __init__(self, shared: Path) -> None:
        super().__init__()
        self.lock_file = lock_file(shared, uuid.uuid4().hex)
        self.lock: int | None = None  # its descriptor, which the ranks inherit
        self.signals: list[int] = []
        self.waiting = deque[Allocation]()
        self.pack: LocalPack | None = None  # the one that is under way

    def take(self, allocations: Sequence[Allocation]) -> None:
        """Record that these runs are this command's, and queue them. Call under the store's lock."""
        if allocations and self.lock is None:
            self.lock = self.enter_context(locks.holding(self.lock_file))
            self.callback(self.lock_file.unlink, missing_ok=True)
        for allocation in allocations:
            allocation.record(token=self.lock_file.name)
        self.waiting += allocations

    def work(self, *, until_a_run_ends: bool = False) -> None:
        """Carry out the queued runs, or stop them at a signal. With `until_a_run_ends`, a pack may be left going."""
        count = len(self.waiting)
        with _noting_signals() as signals:
            while (self.pack or self.waiting) and self.lock is not None:
                if self.pack:
                    if self.pack.watch(signals, until_a_run_ends=until_a_run_ends):
                        break
                    self.pack = None
                    continue
                members, _, pack = self.waiting.popleft()
                run, attempt, *_ = members[0]
                if pack and not signals:
                    self.pack = LocalPack(pack, run, self.lock)
                    self.callback(self.pack.end)
                elif not signals and Run(run.folder).attempt == attempt:  # else it was cancelled while it waited
                    if count > 1:
                        say(f"Point {count - len(self.waiting)} of {count}: {run.id} {as_overrides(run.record.swept)}")
                    _run(run, attempt, self.lock, signals)
        self.signals += signals


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    heeded = [number for number in FORWARDED if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run(run: Run, attempt: Attempt, lock: int, signals: list[int]) -> None:
    """Start a local process for each of the run's ranks, show its progress until they end, and record how they did.

    The ranks inherit `lock`, the descriptor of the lock that shows the run to be alive. `signals` collects those that
    the launch receives.
    """
    python = local_python(run, attempt.code)
    command = [*python, "-u", "-m", worker.__name__, str(plain(run.folder)), str(attempt.number)]
    ranks: list[subprocess.Popen[bytes]] = []
    mark = f"{attempt.token}-{run.id}"
    environment = os.environ | {descendants.MARK: mark} | descendants.naming_the_lock(lock)
    with Follower(run) as follower:
        try:
            for rank in range(attempt.ranks):
                with run.log_file(rank).open("a") as log:
                    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                    if attempt.ranks == 1:  # it keeps this launch's own streams for breakpoint()
                        streams = {"stderr": log}
                    ranks.append(subprocess.Popen([*command, str(rank)], env=environment, pass_fds=[lock], **streams))
            _supervise(ranks, follower, signals)
            codes = [process.poll() for process in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.wait()
            descendants.end_marked(mark)
    record_ending(run, attempt, codes, was_asked_to_stop=bool(signals))


def _supervise(ranks: list[subprocess.Popen[bytes]], follower: Follower, signals: list[int]) -> None:
    """Return when all ranks have ended, when one has failed, or at the second Ctrl-C."""
    passed_on = False
    while None in (codes := [process.poll() for process in ranks]):
        if has_failed(codes) or signals.count(signal.SIGINT) > 1:
            return
        if signals and not passed_on:
            passed_on = True
            for process in ranks:
                process.send_signal(signal.SIGINT if signals[0] == signal.SIGINT else signal.SIGTERM)
            follower.note("Stopping: the last finished step is being saved. Ctrl-C again quits without it.")
        follower.refresh()
        time.sleep(0.1)
