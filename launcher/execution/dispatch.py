"""Decide what launching means for each planned run, freeze those that need to run, and start them."""

import contextlib
import datetime
import getpass
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from algorithms.config.optimizers import OPTIMIZERS
from algorithms.data.prepare import Prepared
from algorithms.run_folder import MANIFEST, checkpoints_in, saved_step
from launcher.config.schema import value_at
from launcher.execution import local, slurm
from launcher.planning import hub
from launcher.planning.plan import Plan
from launcher.planning.planner import Planner
from launcher.planning.slurm_request import Request
from launcher.runs import identity, locks, snapshot
from launcher.runs.run import Attempt, Record, Run
from launcher.runs.status import Status, lock_file, statuses
from launcher.runs.store import Store, with_generation
from launcher.terminal import say
from rewards.support.errors import InputError
from rewards.support.files import read_json

MAX_LINES = 60
STOPPING_SECONDS = 120


@dataclass
class Dispatcher:
    store: Store
    planner: Planner
    fresh: bool = False  # start new runs beside any that exist
    new_code: bool = False  # resume with today's code rather than the snapshot
    resuming: bool = False  # the plans are for runs that exist, and carry their exact ids
    sweep: str | None = None
    _examples: dict[int, str] = field(default_factory=dict)

    def start(self, plans: Sequence[Plan]) -> tuple[list[Run], list[Run]]:
        """All the plans' runs, and those of them that ran here. Jobs are only submitted."""
        self._fetch_weights(plans)
        token = uuid.uuid4().hex
        with contextlib.ExitStack() as stack:
            with self.store.lock():
                generations = self.store.generations()
                known = self._settled_statuses(plans, generations)
                # Every refusal comes before anything is created.
                decided = [self._decide(plan, known.get(plan.id)) for plan in plans]
                runs, lines, to_start = [], [], []
                for number, (plan, (line, todo)) in enumerate(zip(plans, decided, strict=True)):
                    run = (
                        known[plan.id].run
                        if plan.id in known
                        else self._create(plan, generations.get(plan.id, 0) + 1, number, len(plans))
                    )
                    runs.append(run)
                    lines.append(line)
                    if todo:
                        to_start.append((run, self._freeze(run, todo, is_new=plan.id not in known), todo.request))
                if self.sweep:
                    self.store.add_to_sweep(self.sweep, [run.id for run in runs])
                here = [(run, attempt) for run, attempt, request in to_start if request is None]
                if here:
                    alive = stack.enter_context(locks.holding(lock_file(self.store.shared, token)))
                    stack.callback(lock_file(self.store.shared, token).unlink, missing_ok=True)
                for run, attempt in here:
                    attempt.token = token
                    run.record.attempts.append(attempt)
                    run.save_record()
                _submit([(run, attempt, request) for run, attempt, request in to_start if request])
            self._report(runs, lines, {run.id for run, _, _ in to_start})
            if here:
                local.run_in_turn(here, alive)
        return runs, [run for run, _ in here]

    def _fetch_weights(self, plans: Sequence[Plan]) -> None:
        """Outside the lock, since it can take an hour."""
        for source in dict.fromkeys(plan.source for plan in plans):
            if source and not source.has_weights:
                say(f"Fetching the weights of {source.name}.")
                hub.fetch_weights(source)

    def _settled_statuses(self, plans: Sequence[Plan], generations: dict[str, int]) -> dict[str, Status]:
        """By plan id. A run that was cancelled a moment ago is given the time to save and go."""
        if self.fresh:
            return {}
        if self.resuming:
            generations = {plan.id: 1 for plan in plans}
        ids = [plan.id for plan in plans if plan.id in generations]
        runs = {id: Run(self.store.folder / with_generation(id, generations[id])) for id in ids}
        deadline = time.monotonic() + STOPPING_SECONDS
        while True:
            found = dict(zip(runs, statuses(list(runs.values())), strict=True))
            if time.monotonic() > deadline or not any(s.busy and s.state == "cancelled" for s in found.values()):
                return found
            time.sleep(2)

    def _decide(self, plan: Plan, status: Status | None) -> tuple[str, Plan | None]:
        """What to say of this run, and the plan to start, if any."""
        if status is None:
            return "new", _ready(plan)
        run, step = status.run, saved_step(status.run.folder)
        if status.busy:
            return f"already {'stopping' if status.state == 'cancelled' else status.state}, left alone", None
        if not self.resuming and (run.folder / "config.yaml").exists():
            stored = run.config()
            if any(value_at(stored, key) != value_at(plan.config, key) for key in identity.LENGTH):  # it was extended
                plan = self.planner.replan(run, identity.with_operational_settings(stored, plan.config))
        if status.state == "completed" and (plan.max_steps or 0) <= (status.max_steps or 0):
            return "already completed, skipped", None
        if (plan.max_steps or 0) < step:
            raise InputError(f"Run {run.id} has saved step {step} already. Set train.max_steps={step} or more.")
        _check_resharding(run, plan)
        return f"{status.state}, {f'resuming from step {step}' if step else 'starting again'}", _ready(plan)

    def _create(self, plan: Plan, generation: int, number: int, points: int) -> Run:
        name = plan.config.name or plan.point.label
        record = Record(
            id=with_generation(plan.id, generation),
            name=f"{name}-{number}" if points > 1 and plan.config.name in (None, self.sweep) else name,
            created=_now(),
            overrides=plan.point.overrides,
            sweep=self.sweep,
            swept=plan.point.swept,
            model=plan.model_files,
            examples=self._store_examples(plan.data),
        )
        return self.store.create(record, plan.config)

    def _store_examples(self, data: Prepared | None) -> str:
        assert data is not None
        if id(data) not in self._examples:
            examples = snapshot.Snapshot("data", {"examples.jsonl": data.splits.to_jsonl().encode()})
            self._examples[id(data)] = f"{examples.store(self.store.shared)}/examples.jsonl"
        return self._examples[id(data)]

    def _freeze(self, run: Run, plan: Plan, is_new: bool) -> Attempt:
        shared, last = self.store.shared, run.attempt
        if not is_new:
            run.record.model = plan.model_files
            if not (shared / run.record.examples).exists():
                run.record.examples = self._store_examples(plan.data)
            run.logs.mkdir(exist_ok=True)
            run.save_config(plan.config)
        if (
            last
            and not self.new_code
            and all((shared / name).exists() for name in (last.code, *last.user_code.values()))
        ):
            code, user_code = last.code, last.user_code
        else:
            code = snapshot.product_code().store(shared)
            user_code = {
                str(file): f"{copy.store(shared)}/{file.name}"
                for file, copy in self.planner.user_code(plan.config).items()
            }
        return Attempt(
            number=len(run.record.attempts) + 1,
            submitted=_now(),
            executor=plan.placement.executor,
            user=getpass.getuser(),
            directory=str(Path.cwd()),
            nodes=plan.placement.nodes,
            ranks_per_node=plan.placement.ranks_per_node,
            on_gpu=plan.placement.on_gpu,
            sizes=plan.sizes,
            code=code,
            user_code=user_code,
            versions=snapshot.library_versions(),
            warning_seconds=plan.request.warning_seconds if plan.request else None,
        )

    def _report(self, runs: list[Run], lines: list[str], started: set[str]) -> None:
        for run, line in list(zip(runs, lines, strict=True))[:MAX_LINES]:
            job_id = run.attempt and run.attempt.job_id
            if run.id in started:
                line += f", submitted as job {job_id}" if job_id else ", runs here"
            elif job_id and "left alone" in line:
                line += f" (job {job_id})"
            say(f"Run {run.id} ({run.record.name}): {line}")
        if self.sweep:
            say(f"Sweep {self.sweep}: {len(runs):,} runs, {len(started):,} started. See: launch status {self.sweep}")
        outdated = [run.id for run in runs if run.attempt and run.attempt.code != snapshot.product_code().name]
        if outdated:
            say(
                f"rl-launch's source has changed since {outdated[0]}"
                + (f" and {len(outdated) - 1} more were" if len(outdated) > 1 else " was")
                + " frozen, and a run keeps its snapshot. Add --fresh for a new run with today's code, "
                "or --new-code to resume with it."
            )


def _ready(plan: Plan) -> Plan:
    if plan.notes.blockers:
        raise InputError("\n".join(plan.notes.blockers))
    return plan


def _check_resharding(run: Run, plan: Plan) -> None:
    saved = [manifest for checkpoint in checkpoints_in(run.folder) if (manifest := read_json(checkpoint / MANIFEST))]
    config = plan.config
    if not saved or (OPTIMIZERS[config.train.optim].can_reshard and not config.algo.runs_stock_trl):
        return
    if (saved[-1]["ranks"], saved[-1]["zero"]) != (plan.placement.ranks, plan.workload.zero):
        culprit = "algo=trl_grpo" if config.algo.runs_stock_trl else f"train.optim={config.train.optim}"
        raise InputError(
            f"Run {run.id} was saved on {saved[-1]['ranks']} ranks, and the state of {culprit} cannot be resharded "
            f"for these {plan.placement.ranks}. Resume on the same hardware, or add --fresh to start again."
        )


def _submit(pending: list[tuple[Run, Attempt, Request]]) -> None:
    arrays: dict[tuple[Request, str], list[slurm.Pending]] = defaultdict(list)
    for run, attempt, request in pending:
        arrays[request, attempt.code].append((run, attempt))
    for (request, _), members in arrays.items():
        slurm.submit(request, members)


def _now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")
