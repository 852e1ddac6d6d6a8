"""Decide whether each planned run is new, resumed or skipped, and start the runs that need it."""

import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from algorithms.system.rollbacks import rollbacks_of
from algorithms.system.run_folder import MANIFEST, CollapseRecord, checkpoints_in, loss_of_finished_work, saved_step
from launcher.execution import pilot, slurm
from launcher.execution.dependencies import after_parents, settle_parents
from launcher.execution.freezing import Freezer
from launcher.execution.local import ThisMachine
from launcher.execution.packs.grouping import Allocation, Member, allocations_for
from launcher.execution.summary import evaluations_of
from launcher.planning.inputs import hub
from launcher.planning.plan import Plan
from launcher.planning.planner import Planner
from launcher.runs import migrations, snapshot
from launcher.runs.attempt_history import code_changes
from launcher.runs.follow_moved_run import followed
from launcher.runs.matching import Catalogue
from launcher.runs.run import Attempt, Run
from launcher.runs.status import Status, statuses
from launcher.runs.store import Store
from launcher.terminal import say
from rewards.atomic_files import read_json
from rewards.errors import InputError

MAX_LINES = 60
STOPPING_SECONDS = 120


class Entry(NamedTuple):
    """A launch command's decision on one run, such as to resume or skip it, with what is needed to start it."""

    run: Run
    verdict: str  # the decision, as printed for the user
    member: Member | None = None  # set if the run is to start

    @property
    def attempt(self) -> Attempt | None:
        return self.member.attempt if self.member else None


class TrialLink(NamedTuple):
    """Ties a run that is being launched to the trial of a hyperparameter search that it carries out."""

    search: str
    number: int
    on_run: Callable[[Run], None]  # called once the run has a folder, and before it starts


@dataclass
class Dispatcher:
    """Creates, resumes or skips the run of each plan, and starts it on this machine or submits it to SLURM."""

    store: Store
    planner: Planner
    fresh: bool = False  # start new runs beside any that exist
    new_code: bool = False  # resume with the current source rather than the run's snapshot
    pilot: bool = False  # take only the first few steps
    sweep: str | None = None
    trial: TrialLink | None = None  # set if the single plan is a search's trial
    machine: ThisMachine | None = None  # if given, local runs are only handed to it
    was_signalled: bool = False  # whether this process received a signal while local runs went on

    def start(self, plans: Sequence[Plan]) -> tuple[list[Run], list[Run]]:
        """Start the plans' runs that have work left, and return all the runs and those that ran on this machine.

        Local runs have ended by then, unless there is a `machine`. SLURM jobs are only submitted.
        """
        fetch_weights(plans)
        awaited = settle_parents([plan for plan in plans if not plan.notes.blockers])
        with ThisMachine(self.store.shared) as own:
            machine = self.machine or own
            with self.store.lock():
                entries = self._prepare(plans, awaited)
                members = [entry.member for entry in entries if entry.member]
                allocations = allocations_for(members, self.store)
                machine.take([one for one in allocations if not one.request])
                _submit(allocations)
            self._report(entries)
            own.work()
            self.was_signalled = bool(own.signals)
        return [entry.run for entry in entries], [one.run for one in members if not one.request]

    def _prepare(self, plans: Sequence[Plan], awaited: dict[str, Status]) -> list[Entry]:
        """Create or update each plan's run folder, and return whether and how each run is to start.

        `awaited` has the statuses of unfinished runs whose models the plans need. Call under the run store's lock.
        """
        catalogue = self.planner.catalogue(self.store)
        if any(plan.identity for plan in plans):
            catalogue.refresh()  # another launch may have added a run since these were planned
        known = self._settled_statuses(plans, catalogue)
        decisions = [self._decide(plan, known.get(plan.id)) for plan in plans]  # any refusal comes before any change
        freezer = Freezer(self.store, self.new_code)
        entries = []
        for number, (plan, (verdict, todo)) in enumerate(zip(plans, decisions, strict=True)):
            if plan.id in known:
                run = known[plan.id].run
                if todo:
                    run = followed(run) if run.config_file.exists() else run
                    freezer.update(run, todo)
                if plan.point.name not in (None, run.record.point):
                    run.amend(point=plan.point.name)
                if plan.config.name not in (None, run.record.name) and plan.identity and not self.sweep:
                    verdict += f"; renamed from {run.record.name}"
                    run.rename(str(plan.config.name))
            else:
                suffix = f"-{number}" if len(plans) > 1 and plan.config.name in (None, self.sweep) else ""
                run = freezer.create(plan, catalogue.free_id(plan.id), suffix, self.sweep)
            if self.trial:
                self.trial.on_run(run)
            if todo:
                todo = pilot.with_a_short_limit(todo, saved_step(run.folder)) if self.pilot else todo
                attempt = freezer.attempt(run, todo)
                attempt.pause_at = pilot.pause_step(run, todo) if self.pilot else None
                if self.trial:
                    attempt.search, attempt.trial = self.trial.search, self.trial.number
                hours = todo.forecast.hours(todo.forecast.steps_done) if todo.pack else 0.0
                member = Member(run, attempt, after_parents(todo, attempt, awaited), todo.pack, hours or 0.0)
                entries.append(Entry(run, verdict, member))
            else:
                entries.append(Entry(run, verdict))
        if self.sweep:
            self.store.add_to_sweep(self.sweep, [entry.run.id for entry in entries])
        return entries

    def _settled_statuses(self, plans: Sequence[Plan], catalogue: Catalogue) -> dict[str, Status]:
        """Return the status of each plan's existing run, by plan id.

        A run that was just cancelled is given up to STOPPING_SECONDS to save and exit.
        """
        if self.fresh:
            return {}
        located = {
            plan.id: catalogue.find(plan.identity) if plan.identity else Run(self.store.folder / plan.id)
            for plan in plans
        }
        runs = {id: run for id, run in located.items() if run}
        deadline = time.monotonic() + STOPPING_SECONDS
        while True:
            found = dict(zip(runs, statuses(list(runs.values())), strict=True))
            if time.monotonic() > deadline or not any(s.busy and s.state == "cancelled" for s in found.values()):
                return found
            time.sleep(2)

    def _decide(self, plan: Plan, status: Status | None) -> tuple[str, Plan | None]:
        """Return the verdict to print for a plan's run, and the plan if the run is to start, or else None.

        `status` is None for a new run. Raises InputError if the run cannot start or continue as planned.
        """
        if status is None and plan.branch_point:
            _check_resharding(plan.branch_point.checkpoint, plan)
            return f"new, from step {plan.branch_point.step} of run {plan.branch_point.branch.parent}", ready(plan)
        if status is None:
            return "new", ready(plan)
        run = status.run
        step = saved_step(run.folder)
        if status.busy:
            state = "stopping" if status.state == "cancelled" else status.state
            as_pilot = " as a pilot" if run.attempt and run.attempt.pause_at else ""
            return f"already {state}{as_pilot}, left alone", None
        if status.state == "completed" and (plan.max_steps or 0) <= (status.max_steps or 0):
            if status.progress.step < (plan.config.train.max_steps or 0) and not run.config().train.max_steps:
                raise InputError(
                    f"Run {run.id} used up its epochs at step {status.progress.step} of {status.max_steps}. To go on, "
                    f"raise train.num_train_epochs, or set train.max_steps above {status.max_steps}."
                )
            return "already completed, skipped", None
        if problem := loss_of_finished_work(run.folder):
            raise InputError(problem)
        if (plan.max_steps or 0) < step:
            raise InputError(f"Run {run.id} has saved step {step} already. Set train.max_steps={step} or more.")
        if status.state == "failed" and plan.config.eval.limits:
            latest = next((found for found in evaluations_of(run) if found["step"] == step), {})
            if problem := plan.config.eval.breach(latest):
                return f"not resumed, because {problem}", None
        if status.state == "failed" and (way_back := _way_back_if_it_would_stop_again(run, plan)):
            return f"not resumed, because its reward has collapsed. To go back to before that: {way_back}", None
        if self.pilot and pilot.is_done(plan):
            return "already measured on this hardware, skipped; launch it without --pilot to go on", None
        for checkpoint in checkpoints_in(run.folder)[-1:]:
            _check_resharding(checkpoint, plan)
        action = f"resuming from step {step}" if step else "starting again"
        verdict = f"{status.state}, {action}"
        if step and run.attempt and run.attempt.sizes.engine != ready(plan).sizes.engine:
            verdict += f" with rollout.engine={plan.sizes.engine}, where it had {run.attempt.sizes.engine}"
        return verdict, ready(plan)

    def _report(self, entries: list[Entry]) -> None:
        """Print what was done with each run, and which code the resumed runs use."""
        for run, verdict, member in entries[:MAX_LINES]:
            if member:
                _, attempt, request, *_ = member
                if attempt.pause_at:
                    limit = f" within {request.minutes} minutes" if request else ""
                    verdict += f", a pilot up to step {attempt.pause_at}{limit}"
                verdict += f", submitted as job {attempt.job_id}" if attempt.job_id else ", runs here"
                verdict += "".join(f", after run {Path(folder).name}" for folder in attempt.waits_for)
            elif run.attempt and run.attempt.job_id:
                verdict += f" (job {run.attempt.job_id})"
            say(f"Run {run.id} ({run.record.name}): {verdict}")
        runs = [entry.run for entry in entries]
        if self.sweep and not self.trial:
            started = sum(entry.attempt is not None for entry in entries)
            hint = shlex.join(["launch", "status", self.sweep])
            say(f"Sweep {self.sweep}: {len(runs):,} runs, {started:,} started. See: {hint}")
        for entry in entries[:MAX_LINES]:
            if entry.attempt and entry.attempt.number > 1:
                _say_which_code_goes_on(entry.run, entry.attempt, self.new_code)
        outdated = [run.id for run in runs if run.attempt and _keeps_an_older_snapshot(run.attempt)]
        if outdated:
            say(
                f"rl-launch's source has changed since {outdated[0]}"
                + (f" and {len(outdated) - 1} more were" if len(outdated) > 1 else " was")
                + " frozen, and a run keeps its snapshot. Add --fresh for a new run with today's code, "
                "or --new-code to resume with it."
            )


def _keeps_an_older_snapshot(attempt: Attempt) -> bool:
    """Whether this launch of a run uses a stored copy of rl-launch's code that differs from the current source.

    Only a copy with the current config schema counts.
    """
    schema = snapshot.schema_digest(migrations.FORMAT_VERSION)
    return attempt.schema == schema and attempt.code != snapshot.product_code().name


def _say_which_code_goes_on(run: Run, attempt: Attempt, is_asked_for: bool) -> None:
    """Tell the user if a resumed run cannot keep its stored copy of rl-launch, or now mixes two versions of its reward.

    `is_asked_for` says that the user asked for the current code, so the first message is left out.
    """
    if run.record.attempts[-2].schema != attempt.schema and not is_asked_for:
        say(f"Run {run.id} began with an earlier rl-launch. It goes on with today's code, under its stored settings.")
    if changes := code_changes(run):
        say(f"In run {run.id}, {' and '.join(map(str, changes))}. No launch command finds it: use launch resume.")


def fetch_weights(plans: Sequence[Plan]) -> None:
    """Download the model weights that the plans lack. Call outside the store's lock, since this can take an hour."""
    for source in dict.fromkeys(source for plan in plans for source in plan.sources.all):
        if not source.has_weights:
            say(f"Fetching the weights of {source.name}.")
            hub.fetch_weights(source)


def ready(plan: Plan) -> Plan:
    """Return a run's plan if planning found no problem that blocks its start, or else raise InputError listing them."""
    if plan.notes.blockers:
        raise InputError("\n".join(plan.notes.blockers))
    return plan


def _way_back_if_it_would_stop_again(run: Run, plan: Plan) -> str | None:
    """The command that branches from before a run's collapse, if the run stopped at one and would do so again."""
    train = plan.config.train
    collapse = CollapseRecord.read(run.folder)
    may_roll_back = train.rolls_back and len(rollbacks_of(run.folder)) < train.max_rollbacks
    if not collapse or collapse.step != saved_step(run.folder) or train.on_collapse == "continue" or may_roll_back:
        return None
    return collapse.way_back(run.id)


def _check_resharding(checkpoint: Path, plan: Plan) -> None:
    """Raise InputError if the plan changes the rank count or ZeRO stage of a checkpoint that cannot be resharded."""
    manifest = read_json(checkpoint / MANIFEST)
    config = plan.config
    if not manifest or config.can_reshard:
        return
    ranks = manifest["ranks"]
    stage = migrations.zero_stage(manifest)
    if (ranks, stage) != (plan.placement.ranks, plan.workload.zero_stage):
        culprit = config.algo.runner.name if config.uses_stock_trl else f"train.optim={config.train.optim}"
        involves_zero3 = 3 in (stage, plan.workload.zero_stage)
        before = f" under ZeRO-{stage or 2}" if involves_zero3 else ""
        now = f" under ZeRO-{config.hardware.zero_stage}" if involves_zero3 else ""
        setting = "gpus_per_node" if plan.placement.gpus_per_node else "processes"
        raise InputError(
            f"Run {checkpoint.parent.name} was saved on {ranks} ranks{before}, and the state of {culprit} cannot be "
            f"resharded for these {plan.placement.ranks}{now}. Resume on the same hardware, on one node as "
            f"hardware.{setting}={ranks} hardware.runs_per_job=1, or add --fresh to start again."
        )


def _submit(allocations: list[Allocation]) -> None:
    """Submit the allocations that go to SLURM, in job arrays of those with the same request and code snapshot."""
    arrays = defaultdict(list)
    for one in allocations:
        if one.request:
            arrays[one.request, one.members[0].attempt.code, one.pack is None].append(one)
    for (request, *_), alike in arrays.items():
        slurm.submit(request, alike)
