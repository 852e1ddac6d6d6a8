"""Record how a run ended, from its ranks' exit codes."""

import signal

from launcher.execution import worker
from launcher.runs.run import Attempt, Run

KILL_HINTS: dict[int, str] = {
    signal.SIGKILL: ", as when the machine is out of memory",
    signal.SIGPROF: ", because it hung in one call for hardware.stall_timeout",
}


def has_failed(codes: list[int | None]) -> bool:
    """Whether any rank has failed, after which the others can only wait. A rank that still runs has the code None."""
    return bool(set(codes) - {None, 0, worker.EXIT_STOPPED})


def record_ending(run: Run, attempt: Attempt, codes: list[int | None], was_asked_to_stop: bool) -> None:
    """Record how the run ended, from its ranks' exit codes, if the ranks themselves could not."""
    outcome = run.outcome()
    if outcome.attempt == attempt.number and outcome.state != "running":
        return
    killed = [(rank, -code) for rank, code in enumerate(codes) if code and code < 0]
    if was_asked_to_stop or set(codes) == {worker.EXIT_STOPPED}:
        run.say(attempt, "interrupted", "stopped before it could save")
    elif killed:
        rank, number = killed[0]
        hint = KILL_HINTS.get(number, "")
        run.failure_file(attempt.number).unlink(missing_ok=True)  # the others only saw it vanish
        run.record_failure(attempt.number, f"rank {rank} was killed by {signal.Signals(number).name}{hint}")
    else:
        rank, code = next(((rank, code) for rank, code in enumerate(codes) if code), (0, 0))
        run.record_failure(attempt.number, f"rank {rank} exited with code {code}: see {run.log_file(rank)}")
