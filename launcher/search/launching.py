"""Start or continue a search. A local search runs in the foreground, and on SLURM a controller job takes over."""

import contextlib
import getpass
import os
import shlex
import time
import uuid
from pathlib import Path

from launcher.execution.dispatch import fetch_weights, ready
from launcher.execution.local import ThisMachine
from launcher.planning.planner import Planner
from launcher.planning.slurm.request import SlurmRefusal
from launcher.runs import locks
from launcher.runs.search_record import Search, SearchRecord
from launcher.search import controller
from launcher.search.conductor import Conductor
from launcher.search.matching import search_for
from launcher.search.planning import SearchPlan
from launcher.terminal import say
from rewards.errors import RunError

WAIT_SECONDS = (2, 30)


def launch_search(plan: SearchPlan, planner: Planner, *, config_dir: str | None, new_code: bool, wait: bool) -> int:
    """Start or continue a search, and return the exit code."""
    fetch_weights([ready(corner) for corner in plan.corners])
    search = search_for(plan, planner)
    # Of two simultaneous commands, the second waits for this lock, and then finds the search running.
    with contextlib.ExitStack() as conducting, contextlib.ExitStack() as launching:
        launching.enter_context(locks.holding(search.folder / "launch.lock"))
        if search.exists and search.state() == "running":
            with search.store.lock():
                search = Search(search.folder)
                search.record.settings = plan.settings
                search.save_record(search.record)
            say(
                "It runs already, and takes only search.trials and search.parallel anew. For the rest, cancel it first."
            )
        if not (search.exists and search.state() == "running"):
            conducting.enter_context(locks.holding(search.lock))
            _record(search, plan, config_dir, new_code)
            conductor = Conductor(search, plan.space, planner, plan.pack)
            if plan.request:
                search.handover.touch()
                conducting.callback(search.handover.unlink, missing_ok=True)
                _hand_over(conductor, plan)
            else:
                launching.close()
                _conduct_here(conductor)
    return _conclude(search.folder, wait)


def _conduct_here(conductor: Conductor) -> None:
    """Run a local search to its end, starting a further trial whenever one has ended."""
    with ThisMachine(conductor.search.store.shared) as conductor.machine:
        while conductor.advance():
            if conductor.has_tried:
                continue
            is_elsewhere = conductor.busy and not (conductor.machine.waiting or conductor.machine.pack)
            time.sleep(2 if is_elsewhere else 0)  # a trial's run may be under way in another terminal
            conductor.machine.work(until_a_run_ends=True)


def _record(search: Search, plan: SearchPlan, config_dir: str | None, new_code: bool) -> None:
    """Write search.json for this launch command. On SLURM, also store a copy of the code for the search's own job."""
    store = search.store
    last = Search(search.folder).record if search.exists else None
    record = SearchRecord(
        name=last.name if last else plan.corners[0].config.name or f"search-{search.folder.name[:6]}",
        words=plan.space.words,
        config_dir=config_dir and str(Path(config_dir).expanduser().absolute()),
        settings=plan.settings,
        objective=plan.objective.text,
        corners=plan.corner_digests,
        user=getpass.getuser(),
        directory=str(Path.cwd()),
        launch=last.launch + 1 if last else 1,
        new_code=new_code,
    )
    with store.lock():
        if plan.request:
            record.job_name = f"rl-search-{search.folder.name}-{uuid.uuid4().hex[:8]}"
            record.flags = plan.request.flags
            record.site_defaults = {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}
            record.code = controller.freeze(plan.space.composer).store(store.shared)
            for file, copy in (pair for corner in plan.corners for pair in corner.user_code.items()):
                record.user_code[str(file)] = f"{copy.store(store.shared)}/{file.name}"
        search.save_record(record)
        store.add_to_sweep(record.name, [])


def _hand_over(conductor: Conductor, plan: SearchPlan) -> None:
    """Submit the controller job that will run the search, and then start the first trials from this process.

    Neither happens if the search has nothing left to do. The controller goes first so that no trial is ever without
    one. It waits for the lock that this process holds.
    """
    assert plan.request is not None
    search = conductor.search
    if conductor.advance(may_start=False):
        controller.write_script(search, plan.request)
        say(f"Its controller is job {controller.submit(search)}. See: launch status {shlex.quote(search.record.name)}")
        try:
            conductor.advance()  # the first trials need not wait for the controller's turn in the queue
        except (SlurmRefusal, RunError) as error:
            say(f"warning: The controller will try again: {str(error).splitlines()[0]}")


def _conclude(folder: Path, wait: bool) -> int:
    """Print the search's state and return the exit code. With `wait`, first report its progress until it ends."""
    pause = WAIT_SECONDS[0]
    said = None
    while (state := (search := Search(folder)).state()) == "running" and wait:
        if (summary := search.outcome().summary) != said:
            say(summary)
            pause = WAIT_SECONDS[0]
            said = summary
        time.sleep(pause)
        pause = min(pause + 1, WAIT_SECONDS[1])
    say("\n" + search.describe(state))
    return int(state not in ("running", "completed"))
