"""Start a pack's process on this machine, and say how its runs get on."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

from launcher.execution import descendants
from launcher.execution.environment import local_python
from launcher.execution.following import Follower
from launcher.execution.packs import runner
from launcher.execution.plain_paths import plain
from launcher.execution.worker import EXIT_STOPPED
from launcher.runs.pack_folder import PackFolder, Ticket
from launcher.runs.run import Run
from launcher.runs.status import statuses
from launcher.terminal import as_overrides, say

LOOK_SECONDS = 0.1


class LocalPack:
    """A pack on this machine. With one slot its current run's log is shown, and else a line for each event."""

    def __init__(self, pack: PackFolder, first: Run, lock: int) -> None:
        """Start the pack's process, under the wrapper of its `first` run. It inherits the `lock` of the launch."""
        self.pack = pack
        self.record = pack.record()
        self.known = pack.tickets()  # every run that it has had
        self.started: set[Ticket] = set()
        self.ended: set[Ticket] = set()
        self.follower: Follower | None = None
        self.following = contextlib.ExitStack()
        command = [*local_python(first, self.record.code), "-u", "-m", runner.__name__, str(plain(pack.folder))]
        with pack.log.open("a") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | descendants.naming_the_lock(lock),
                pass_fds=[lock],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # so that it gets a Ctrl-C once, from here
            )

    def watch(self, signals: list[int], *, until_a_run_ends: bool = False) -> bool:
        """Report on the runs and pass `signals` on, until the pack ends or if asked, a run does.

        Returns whether the pack is still going.
        """
        passed_on = 0
        while self.process.poll() is None:
            for number in signals[passed_on:]:
                self._send(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
                if not passed_on:
                    _say("Stopping: each run saves its last finished step. Ctrl-C again quits without that.")
                passed_on += 1
            if self._report() and until_a_run_ends and not signals:
                return True
            time.sleep(LOOK_SECONDS)
        self._report()
        self.end()
        return False

    def end(self) -> None:
        """Have the pack's process stop if it has not, wait for it, and remove the pack's folder."""
        self.following.close()
        if self.process.poll() is None:
            self._send(signal.SIGTERM)
        if self.process.wait() in (0, EXIT_STOPPED, -signal.SIGINT, -signal.SIGTERM):
            shutil.rmtree(self.pack.folder, ignore_errors=True)
            return
        for ticket in self.pack.tickets():
            cause = f"the process that runs its sweep ended with code {self.process.returncode}: see {self.pack.log}"
            Run(ticket.run_folder).record_failure(ticket.attempt, cause)

    def _send(self, number: int) -> None:
        """Signal the pack's process group, since a wrapper may not pass a signal on."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def _report(self) -> bool:
        """Print which runs have started and ended since the last call, and return whether any has ended."""
        left = self.pack.tickets()
        self.known += [ticket for ticket in left if ticket not in self.known]
        ended = [ticket for ticket in self.known if ticket not in left and ticket not in self.ended]
        for ticket in ended:
            self._note_start(ticket)
            self.following.close()
            self.follower = None
            if self.record.slots > 1 and ticket.run_folder.exists():
                [status] = statuses([Run(ticket.run_folder)])
                _say(": ".join(filter(None, [f"Run {status.run.id} {status.state}", status.detail])))
        self.ended.update(ended)
        for ticket in left[: self.record.slots]:
            self._note_start(ticket)
        if self.follower:
            self.follower.refresh()
        return bool(ended)

    def _note_start(self, ticket: Ticket) -> None:
        run = Run(ticket.run_folder)
        if ticket in self.started or run.outcome().attempt != ticket.attempt:
            return
        self.started.add(ticket)
        if not self.record.search:
            _say(
                f"Point {self.known.index(ticket) + 1} of {len(self.known)}: {run.id} {as_overrides(run.record.swept)}"
            )
        if self.record.slots == 1:
            self.follower = self.following.enter_context(Follower(run))


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not keep the runs from saving
        say(line)
