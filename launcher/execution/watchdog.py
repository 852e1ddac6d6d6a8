"""A thread in each rank that notices a hang, a cancellation, or the death of the launch that started it.

A rank that waits for a slow one is not hung, however long it waits. So every rank that makes progress says so in one
shared file, and the run is hung when that file stands still.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from typing import NoReturn

import psutil

from algorithms.system.control import Control
from launcher.execution.descendants import end_own
from launcher.runs.run import Attempt, Run
from launcher.terminal import duration
from rewards import debugging
from rewards.errors import InputError
from rewards.user_code import place_in_stack


@dataclass
class Watchdog:
    """A rank's background thread that ends the rank if the run hangs, and asks it to stop if the run is cancelled.

    A local rank is also asked to stop when its launch command has died.
    """

    run: Run
    attempt: Attempt
    rank: int
    control: Control
    patience: float  # seconds without progress after which the run counts as hung

    def start(self) -> None:
        """Start the watching thread, and have crashes and timeouts write Python's stack to the log."""
        faulthandler.enable()  # a crash in compiled code then leaves its Python lines in the log
        faulthandler.register(signal.SIGPROF, chain=True)
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def _watch(self, parent: int) -> NoReturn:
        is_local = self.attempt.executor == "local"
        has_a_supervisor = is_local or self.attempt.ticket  # and not SLURM, which would signal a cancellation
        pause = min(1 if has_a_supervisor else 15, self.patience / 4)
        work = (-1, -1)  # this rank's heartbeats and blocks of I/O at the last look
        seen = ""  # the text of the shared heartbeat file at the last look
        moved_at = time.monotonic()
        while True:
            # A loop that holds the interpreter's lock, such as a runaway regular expression, stops this thread too.
            # This timer then kills the process. It counts CPU time, so a suspended job is safe from it.
            signal.setitimer(signal.ITIMER_PROF, self.patience + 2 * pause * (os.cpu_count() or 1))
            with contextlib.suppress(OSError, InputError):  # a file system's hiccup is no reason to stop watching
                if (done := (self.control.heartbeats, _blocks_moved())) != work:
                    work = done
                    moved_at = time.monotonic()
                    self.run.heartbeat.write_text(f"{self.rank} {time.time()}")
                elif (latest := self.run.heartbeat.read_text()) != seen:
                    seen = latest
                    moved_at = time.monotonic()
                self._heed_the_record()
            if has_a_supervisor and os.getppid() != parent:
                self.control.ask_to_stop("the end of its launch command" if is_local else "the end of its job")
            if time.monotonic() - moved_at > self.patience and not debugging.is_attended.is_set():
                self._give_up()
            before = time.monotonic()
            time.sleep(pause)
            if time.monotonic() - before > pause + self.patience / 2:  # the whole job was suspended
                moved_at = time.monotonic()

    def _heed_the_record(self) -> None:
        """Exit if the run's record shows a newer launch of it, or ask this rank to stop if it shows a cancellation."""
        latest = Run(self.run.folder).record.attempts[-1]
        if latest.number != self.attempt.number:
            # The run was taken for dead and launched again, and two attempts must not write to one folder.
            os._exit(1)
        if latest.cancelled:
            self.control.ask_to_stop("launch cancel")

    def _give_up(self) -> NoReturn:
        """Record in the run's folder that it hung, log every thread's stack, and end this rank and its children."""
        place = place_in_stack(sys._current_frames()[threading.main_thread().ident or 0])
        # Only the first recorded failure is kept, so a rank that is stuck in the user's code reports first.
        time.sleep(0 if place else min(15, self.patience / 4))
        self.run.record_failure(
            self.attempt.number,
            f"hung{place}: no rank made progress for {duration(self.patience)} (hardware.stall_timeout). "
            "The ranks' logs show where they stood",
        )
        faulthandler.dump_traceback()
        time.sleep(min(15, self.patience / 4))  # let the other ranks log their stacks before this exit ends them
        end_own()
        os._exit(1)


def _blocks_moved() -> int:
    """Return how much this process has read and written, in units of 64 MB, or 0 if the system keeps no count.

    I/O counts as progress, since loading or saving a large model is one long call.
    """
    try:
        counters = psutil.Process().io_counters()
    except (AttributeError, OSError, ValueError, psutil.Error):  # macOS and some containers keep no count
        return 0
    return int(counters.read_bytes + counters.read_chars + counters.write_chars) >> 26
