"""A pack's process: it runs the pack's queue of runs in its slots, and starts the next as one ends.

It is SLURM's only task in the job, or a child of a local launch, and runs from the snapshot. SLURM's job steps would
start each run in a new Python, which imports the libraries again.
"""

import contextlib
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from launcher.execution import requeue
from launcher.execution.endings import record_ending
from launcher.execution.packs.preloading import preload
from launcher.execution.packs.slots import RunInSlot, slots_of
from launcher.execution.worker import EXIT_STOPPED, STOP_SIGNALS
from launcher.runs.pack_folder import PackFolder, Ticket
from launcher.runs.run import Run
from launcher.runs.search_record import Search
from launcher.runs.store import Store
from rewards.errors import InputError

LOOK_SECONDS = 0.05
QUEUE_SECONDS = 1.0  # between looks at the queue while nothing ends, to spare a shared file system
TRIAL_SECONDS = 90  # that an idle job waits for its search's next trial
RECORDING_SECONDS = 120  # within which the launch that has queued a run records its attempt, unless it has died
ECHO_SECONDS = 0.25  # within which a second signal is the first again, as a wrapper passes it on


def run_pack(folder: str) -> NoReturn:
    """Carry out the pack in this folder, and exit. submitit calls this in the job's task."""
    code = PackRunner(PackFolder(Path(folder).resolve())).run()
    sys.stdout.flush()
    os._exit(code)


class PackRunner:
    """Starts and watches the runs of one pack. A run that fails, hangs or is cancelled only frees its slot."""

    def __init__(self, pack: PackFolder) -> None:
        self.signals: list[int] = []
        self.signalled_at = -math.inf
        for number in STOP_SIGNALS:  # first of all, and in place of submitit's handlers
            signal.signal(number, self._note_signal)
        self.pack = pack
        self.record = pack.record()
        self.parent = os.getppid()
        self.free = slots_of(self.record)
        self.running: dict[Ticket, RunInSlot] = {}
        self.leaving: list[RunInSlot] = []  # the runs that have ended, and whose processes have yet to
        self.first_seen: dict[Ticket, float] = {}
        self.busy_at = time.monotonic()
        self.looked_at = -math.inf
        self.can_fork = True

    def _note_signal(self, number: int, _: object) -> None:
        if number not in self.signals or time.monotonic() > self.signalled_at + ECHO_SECONDS:
            self.signals.append(number)
        self.signalled_at = time.monotonic()

    def run(self) -> int:
        """Run the queue until it is empty or the pack is asked to stop, and return the process's exit code."""
        is_local = self.record.executor == "local"
        os.environ.setdefault("OMP_NUM_THREADS", str(self.record.threads))
        self._correct_the_states()
        self.can_fork = preload(on_gpu=self.record.on_gpu)
        if not self.can_fork:
            print("A library has started CUDA as it was imported, so each run imports the libraries again.", flush=True)
        while not (self.signals or (is_local and os.getppid() != self.parent)):
            if self._release_ended_runs() or time.monotonic() > self.looked_at + QUEUE_SECONDS:
                self._start_waiting_runs()
                if not (self.running or self._awaits_a_trial()) and self.pack.close():
                    return 0
            time.sleep(LOOK_SECONDS)
        return self._stop()

    def _correct_the_states(self) -> None:
        """After a job was killed, its runs still say that they run. Some of them may now have to wait for a slot."""
        for ticket in self.pack.tickets():
            with contextlib.suppress(OSError, InputError):
                run = Run(ticket.run_folder)
                outcome = run.outcome()
                is_its_turn = run.attempt and run.attempt.number == ticket.attempt == outcome.attempt
                if run.attempt and is_its_turn and outcome.state == "running":
                    run.say(run.attempt, "interrupted", "its job was killed")

    def _start_waiting_runs(self) -> None:
        """Fill the free slots from the queue, and drop the runs that were cancelled or launched again meanwhile."""
        self.looked_at = time.monotonic()
        for ticket in self.pack.tickets() if self.free else ():
            if ticket in self.running or not self.free:
                continue
            try:
                self._start_or_drop(ticket)
            except InputError:  # its folder is gone
                ticket.file.unlink(missing_ok=True)
            except OSError as error:
                print(f"Run {ticket.run_folder.name} cannot start: {error}", flush=True)
                with contextlib.suppress(OSError):
                    ticket.file.unlink(missing_ok=True)
                    Run(ticket.run_folder).record_failure(ticket.attempt, f"its pack could not start it: {error}")

    def _start_or_drop(self, ticket: Ticket) -> None:
        run = Run(ticket.run_folder)
        attempt = run.attempt
        if attempt is None or attempt.number < ticket.attempt:  # its launch has yet to record it
            if time.monotonic() > self.first_seen.setdefault(ticket, time.monotonic()) + RECORDING_SECONDS:
                ticket.file.unlink(missing_ok=True)
            return
        outcome = run.outcome()
        is_finished = (outcome.attempt, outcome.state) == (ticket.attempt, "completed")
        if Path(attempt.ticket or "").name != ticket.file.name or attempt.cancelled or is_finished:
            ticket.file.unlink(missing_ok=True)
            return
        one = RunInSlot(run, attempt, self.free.pop(0))
        try:
            one.start(can_fork=self.can_fork)
        except OSError:
            one.kill()
            self.leaving.append(one)
            raise
        self.running[ticket] = one

    def _release_ended_runs(self) -> bool:
        """Free the slots of the runs that have ended, and take those out of the queue. Returns whether any had."""
        ended = [ticket for ticket, one in self.running.items() if one.has_ended()]
        if any(any(self.running[ticket].codes.values()) for ticket in ended):
            time.sleep(0.5)  # the signal that stopped it may be on its way to this process too
        if self.signals:
            return False
        for ticket in ended:
            self._release(ticket)
            ticket.file.unlink(missing_ok=True)
        left = [one for one in self.leaving if one.has_left_its_slot()]
        self.leaving = [one for one in self.leaving if one.dying]
        self.free += [one.slot for one in left]
        if self.running or ended:
            self.busy_at = time.monotonic()
        return bool(ended or left)

    def _release(self, ticket: Ticket) -> RunInSlot:
        one = self.running.pop(ticket)
        one.kill()
        self.leaving.append(one)
        with contextlib.suppress(OSError):  # a full disk, or a folder that has moved
            record_ending(one.run, one.attempt, [*one.codes.values()], was_asked_to_stop=bool(self.signals))
        return one

    def _awaits_a_trial(self) -> bool:
        """Whether the pack, which is idle, stays for a further trial of its search."""
        if not (self.record.search and self.pack.queue.exists()):
            return False
        search = Search.with_id(Store(self.pack.folder.parents[2]), self.record.search)
        is_going = search.exists and search.outcome().state in ("", "running") and not search.record.cancelled
        return is_going and time.monotonic() < self.busy_at + TRIAL_SECONDS

    def _stop(self) -> int:
        """Have every run save and stop. The unfinished ones stay in the queue, for when the job is requeued."""
        cause = self.signals[0] if self.signals else signal.SIGTERM
        is_at_the_limit = cause == signal.SIGUSR2 and self.record.executor == "slurm"
        warnings = [one.attempt.warning_seconds or 0 for one in self.running.values()]
        deadline = time.monotonic() + requeue.seconds_to_save(max(warnings, default=0)) if is_at_the_limit else math.inf
        for one in self.running.values():
            one.send(cause)
        while [one for one in self.running.values() if not one.has_ended()]:
            if time.monotonic() > deadline or self.signals.count(signal.SIGINT) > 1:
                break
            time.sleep(LOOK_SECONDS)
        is_at_the_limit = is_at_the_limit and signal.SIGTERM not in self.signals and not requeue.is_preempted()
        for ticket in [*self.running]:
            one = self._release(ticket)
            with contextlib.suppress(OSError, InputError):  # one run's trouble must not cost the others their requeue
                is_done = set(one.codes.values()) == {0} or Run(ticket.run_folder).record.attempts[-1].cancelled
                if is_done or (is_at_the_limit and not requeue.count_a_requeue(one.run, one.attempt)):
                    ticket.file.unlink(missing_ok=True)
        if self.pack.close():
            return 0
        if is_at_the_limit:
            requeue.ask_the_batch_script(self.pack.folder.parents[1] / "slurm" / os.environ["SLURM_JOB_NAME"])
        return EXIT_STOPPED


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a local launch passes it on as SIGTERM
    run_pack(sys.argv[1])
