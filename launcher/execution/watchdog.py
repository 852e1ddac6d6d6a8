"""A thread in each rank that notices a hang, a cancellation, or the death of the launch that started it.

A rank that waits for a slow one is not hung, however long it waits. So every rank that makes progress says so in one
shared file, and the run is hung when that file stands still.
"""

import contextlib
import faulthandler
import os
import threading
import time
from dataclasses import dataclass
from typing import NoReturn

from algorithms.control import Control
from launcher.runs.run import Attempt, Run
from launcher.terminal import duration
from rewards.support.errors import InputError


@dataclass
class Watchdog:
    run: Run
    attempt: Attempt
    rank: int
    control: Control
    patience: float  # seconds

    def start(self) -> None:
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def _watch(self, parent: int) -> NoReturn:
        heartbeat = self.run.logs / ".heartbeat"
        is_local = self.attempt.executor == "local"
        pause = min(1 if is_local else 15, self.patience / 4)
        beats, seen, moved_at = -1, "", time.monotonic()
        while True:
            # For a hang that holds the interpreter's lock, and so stops this thread too.
            faulthandler.dump_traceback_later(2 * self.patience, exit=True)
            with contextlib.suppress(OSError, InputError):  # a file system's hiccup is no reason to stop watching
                if self.control.beats != beats:
                    beats, moved_at = self.control.beats, time.monotonic()
                    heartbeat.write_text(f"{self.rank} {time.time()}")
                elif (latest := heartbeat.read_text()) != seen:
                    seen, moved_at = latest, time.monotonic()
                if is_local and os.getppid() != parent:
                    self.control.ask_to_stop("the end of its launch command")
                if is_local and Run(self.run.folder).record.attempts[self.attempt.number - 1].cancelled:
                    self.control.ask_to_stop("launch cancel")
            if time.monotonic() - moved_at > self.patience:
                self._give_up()
            before = time.monotonic()
            time.sleep(pause)
            if time.monotonic() - before > pause + self.patience / 2:  # the whole job was suspended
                moved_at = time.monotonic()

    def _give_up(self) -> NoReturn:
        self.run.record_failure(
            self.attempt.number,
            f"hung: no rank made progress for {duration(self.patience)} (hardware.stall_timeout). "
            "The ranks' logs show where they stood",
        )
        faulthandler.dump_traceback()
        time.sleep(min(15, self.patience / 4))  # the others get to show theirs before this exit ends them
        os._exit(1)
