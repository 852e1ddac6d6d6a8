"""The controller: a small SLURM job on one CPU that conducts a search, so that the search outlives the terminal.

Each controller first queues a second one under the same name with --dependency=singleton. SLURM starts that standby
when the first has ended, whether by its time limit, a preemption or a kill.
"""

import contextlib
import math
import os
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from algorithms.data import hub_rows
from algorithms.system.offline import import_bitsandbytes
from launcher import ROOT, scheduler
from launcher.config.composition import Composer
from launcher.config.search import SearchConfig
from launcher.execution.environment import python_command
from launcher.execution.plain_paths import plain
from launcher.planning.slurm.request import SITE_DEFAULTS, Request, SlurmRefusal, check_request, outside_any_job
from launcher.runs import locks, snapshot
from launcher.runs.search_record import Search, SearchOutcome
from launcher.terminal import say
from rewards import plugins
from rewards.errors import InputError, RunError

if TYPE_CHECKING:
    from launcher.search.conductor import Conductor

CONFIG_DIR = "config-dir"  # the folder for the user's config files in the controller's snapshot
SCRIPT = "controller.sh"
POLL_SECONDS = (2, 30)  # the pause between rounds: right after a change, and at its longest
MAX_IDLE_STARTS = 5
HANDOVER_SECONDS = 600
RETRY_SECONDS = 180
PATIENCE_SECONDS = 12 * 3600  # how long to go on while no trial is queued and SLURM accepts none


def request_for(settings: SearchConfig, of_trials: Request) -> Request:
    """The SLURM request for the job that runs a search's loop: one CPU, on the trials' account and partition.

    `search.sbatch` overrides its options. Raises InputError if SLURM would refuse it.
    """
    options = {name: value for name, value in of_trials.options if name in (*SITE_DEFAULTS, "time")}
    if "clusters" in dict(of_trials.options):
        raise InputError("A search cannot follow hardware.sbatch.clusters. Export SLURM_CLUSTERS instead.")
    options |= {"nodes": 1, "ntasks": 1, "cpus-per-task": 1, "mem": "3G"}
    options |= {name.replace("_", "-"): value for name, value in settings.sbatch.items()}
    kept = tuple((name, value) for name, value in options.items() if value is not None and value is not False)
    request = Request(kept, of_trials.setup, max_parallel=1, warning_seconds=0)
    try:
        if scheduler.ping() == "up":
            check_request(request)
    except InputError as error:
        raise InputError(
            f"A search needs a small job without a GPU: sbatch {request}\n{str(error).splitlines()[0]}\n"
            "Send it elsewhere, as with +search.sbatch.partition=cpu +search.sbatch.qos=null."
        ) from error
    return request


def freeze(composer: Composer) -> snapshot.Snapshot:
    """Copy into memory the code for a search's controller job, which starts its trials.

    That is rl-launch's source and YAML files, and the user's config files. Unlike a trial, the controller composes
    configs and plans runs, so it needs the YAML files.
    """
    ours = (file for package in ("conf", "launcher") for file in (ROOT / package).rglob("*.yaml"))
    files = {str(file.relative_to(ROOT)): file for file in ours}
    files |= {f"{CONFIG_DIR}/{name}": file for name, file in composer.user_files.items()}
    return snapshot.Snapshot("code", snapshot.product_code().files | {n: f.read_bytes() for n, f in files.items()})


def write_script(search: Search, request: Request) -> None:
    """Write into the search's folder the batch script of its controller, the job that starts its trials."""
    python = python_command(search.store.shared / search.record.code)
    command = shlex.join([*python, "-u", "-m", __name__, str(search.folder), str(search.record.launch)])
    (search.folder / SCRIPT).write_text("\n".join(["#!/bin/bash", *request.setup, f"exec {command}\n"]))


def submit(search: Search) -> str:
    """Submit the search's controller, the SLURM job that starts its trials, and return the job's id.

    It starts once the earlier controllers with its job name have ended.
    """
    record = search.record
    ours = [f"--job-name={record.job_name}", "--dependency=singleton", f"--chdir={record.directory}"]
    output = [f"--output={plain(search.log)}", "--open-mode=append"]
    try:
        with outside_any_job():
            answer = scheduler.call("sbatch", "--parsable", *record.flags, *ours, *output, str(search.folder / SCRIPT))
    except scheduler.SchedulerError as error:
        raise RunError(f"sbatch failed for the search's controller: {error}. The same command tries again.") from error
    return answer.split()[-1].partition(";")[0]


def main(search: Search, launch: int) -> None:
    """Run a search inside its controller job, and at the end cancel the standby job queued to replace this one.

    `launch` numbers the launch command that submitted the job. The job does nothing if a later one has taken over.
    """
    job_id = os.environ["SLURM_JOB_ID"]
    locks.are_optional = True
    hub_rows.only_what_was_fetched = True
    with outside_any_job(), locks.holding(search.lock):
        _await_the_handover(search)
        os.environ |= search.record.site_defaults
        if _is_wanted(search, launch):
            say(f"Controller {job_id} starts.")
            try:
                _conduct(search)
            except (InputError, RunError) as error:
                with search.store.lock():
                    known = search.outcome()
                    search.save_outcome(SearchOutcome(launch, "failed", str(error), known.best, known.command))
            latest = Search(search.folder)
            say(latest.describe(latest.state()))
        with contextlib.suppress(scheduler.SchedulerError):
            if search.record.launch == launch and (standing_by := search.jobs("--states=PENDING")):
                scheduler.call("scancel", *standing_by)


def _await_the_handover(search: Search) -> None:
    """On a node without file locks, wait until the launch command has started the search's first trials.

    The command removes the file `search.handover` when it is done. On other nodes, waiting for the search's lock does
    this.
    """
    deadline = time.monotonic() + HANDOVER_SECONDS
    while locks.have_failed and search.handover in search.folder.iterdir() and time.monotonic() < deadline:
        time.sleep(1)


def _is_wanted(search: Search, launch: int) -> bool:
    return search.record.launch == launch and not search.record.cancelled and search.outcome().state in ("", "running")


def _conduct(search: Search) -> None:
    """Run a search to its end from inside its controller job, with the configs that were copied at launch.

    First queues a standby job to take over if this one dies. Raises RunError if the data or the model has changed, or
    if too many controllers in a row have died.
    """
    record = search.record
    shared = search.store.shared
    with search.store.lock():
        outcome = search.outcome()
        outcome.idle_starts += 1  # reset when this controller's first round is done
        search.save_outcome(outcome)
    if outcome.idle_starts > MAX_IDLE_STARTS:
        raise RunError(
            f"Its controller died {MAX_IDLE_STARTS} times in a row. See {search.log}, and search.sbatch.mem."
        )
    _ensure_standby(search)

    import_bitsandbytes()
    from launcher.planning.packs.choice import pack_for_trials
    from launcher.planning.planner import Planner
    from launcher.search.conductor import Conductor
    from launcher.search.space import Space

    plugins.frozen_copies |= {Path(file): shared / copy for file, copy in record.user_code.items()}
    frozen_dir = ROOT / CONFIG_DIR
    composer = Composer(str(frozen_dir) if frozen_dir.exists() else None, with_site=False)
    space = Space(composer, record.words)
    planner = Planner()
    # Plan without asking SLURM, which may refuse jobs for a while and has no bearing on an id.
    corners = [planner.plan(point, ask_slurm=False) for point in space.corners()]
    if list(dict.fromkeys(plan.identity.name for plan in corners if plan.identity)) != record.corners:
        raise RunError("The data or the model has changed, so its command would begin a new search.")
    _keep_going(Conductor(search, space, planner, pack_for_trials(corners)))


def _keep_going(conductor: "Conductor") -> None:
    """Poll the search's trials and start further ones until it ends, and retry when SLURM refuses a trial.

    SLURM may accept no job for hours, because it is down or the user's other jobs fill the site's limit.
    """
    search = conductor.search
    pause = POLL_SECONDS[0]
    said = ""
    busy_at = checked_at = time.monotonic()
    refused_at = -math.inf
    busy_then = 0
    while True:
        try:
            may_start = conductor.busy < busy_then or time.monotonic() > refused_at + RETRY_SECONDS
            if not conductor.advance(may_start=may_start):
                return
        except (SlurmRefusal, RunError) as error:
            if not conductor.busy and time.monotonic() > busy_at + PATIENCE_SECONDS:
                raise
            say(f"warning: {error}")
            conductor.planner.forget_refusals()
            scheduler.ping.cache_clear()
            refused_at = time.monotonic()
            busy_then = conductor.busy
        if conductor.busy:
            busy_at = time.monotonic()
        if time.monotonic() > checked_at + RETRY_SECONDS:
            _ensure_standby(search)
            checked_at = time.monotonic()
        summary = search.outcome().summary
        pause = POLL_SECONDS[0] if summary != said else min(pause + 1, POLL_SECONDS[1])
        said = summary
        time.sleep(pause)


def _ensure_standby(search: Search) -> None:
    """Queue a standby job that takes over the search if this controller job dies, unless one is pending.

    A failure is only a warning.
    """
    try:
        if not search.jobs("--states=PENDING"):
            submit(search)
    except (scheduler.SchedulerError, RunError) as error:
        say(f"warning: No controller stands by yet: {error}")


if __name__ == "__main__":
    main(Search(Path(sys.argv[1])), int(sys.argv[2]))
