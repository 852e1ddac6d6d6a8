"""Run a search in rounds. Each round compares Optuna's journal with the runs, records results and starts trials.

Nothing that matters is kept in memory between rounds, and a run is found by its settings. So the process may die
at any line, and the next one starts no run twice.
"""

import contextlib
import shlex
from collections import Counter
from dataclasses import replace

from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import PartialFixedSampler
from optuna.trial import FrozenTrial, TrialState

from launcher.execution.dispatch import Dispatcher, TrialLink
from launcher.execution.local import ThisMachine
from launcher.planning.packs.choice import in_pack
from launcher.planning.packs.shape import Pack
from launcher.planning.plan import Plan
from launcher.planning.planner import Planner
from launcher.planning.slurm.request import SlurmRefusal
from launcher.runs.run import RECORD, Run
from launcher.runs.search_record import Search, SearchOutcome
from launcher.runs.status import SLURM_CAUSES, Status, statuses
from launcher.search.space import Space
from launcher.terminal import as_overrides, say
from launcher.trials.study import Study
from rewards.errors import InputError

MAX_STARTS = 4  # the most starts of one trial for one launch command, if SLURM drops it rather than requeue it
MAX_FIRST_FAILURES = 3  # after so many failures and no success, stop drawing: the values are hardly the cause
MAX_VOID_DRAWS = 30  # the most draws in a row that repeat a point or that the planner refuses
RUN, LAUNCH, STARTS, VOID = "run", "launch", "starts", "void"  # a trial's attributes in the journal


class Conductor:
    """Runs a search one round at a time: records finished trials, starts further ones, and writes the outcome."""

    def __init__(self, search: Search, space: Space, planner: Planner, pack: Pack | None) -> None:
        self.search = search
        self.pack = pack  # how the trials share allocations, if they do
        self.machine: ThisMachine | None = None  # on which a local search's trials run
        self.space = space
        self.planner = planner
        self.study = Study(search)
        self.is_local = search.record.job_name is None
        self.busy = 0  # trials that were queued or running in the last round
        self.has_tried = False  # whether the last round tried to start a trial, which may not have taken a slot

    def advance(self, *, may_start: bool = True) -> bool:
        """Record the search's finished trials, start further ones if there is room, and write its outcome.json.

        Returns whether there is more to do. `may_start=False` starts no trial.
        """
        self.search = Search(self.search.folder)  # the user may have cancelled it, or asked for more trials
        self.study.settings = settings = self.search.record.settings
        found = self._collect()
        self.busy = sum(status.busy for status in found.values())
        queue = self._waiting(found)
        if self.machine and self.machine.signals:  # Ctrl-C, or a closed terminal
            return self._publish(more=False, ending="interrupted" if queue else None)
        parallel = settings.parallel
        if self.is_local:
            parallel = self.pack.slots if self.pack else 1
        free_slots = max(0, parallel - self.busy) if may_start else 0
        self.has_tried = bool(queue[:free_slots])
        try:
            for number in queue[:free_slots]:
                if not Search(self.search.folder).record.cancelled:
                    self._start(self.study.optuna.ask().number if number is None else number)
        finally:
            more = self._publish(more=bool(self.busy or queue))
        return more

    # ---- The state of the trials

    @property
    def _wanted(self) -> int:
        """The number of trials to run: search.trials, or the size of the space if that is smaller."""
        return int(min(self.search.record.settings.trials or 0, self.space.size))

    def _run(self, trial: FrozenTrial) -> Run | None:
        folder = self.search.store.folder / trial.user_attrs.get(RUN, "none")
        return Run(folder) if (folder / RECORD).exists() else None

    def _collect(self) -> dict[int, Status]:
        """Report the completed runs to Optuna, and return the status of each run whose trial Optuna had as running.

        The result is keyed by trial number.
        """
        runs = {t.number: run for t in self.study.trials if t.state == TrialState.RUNNING and (run := self._run(t))}
        found = dict(zip(runs, statuses(list(runs.values())), strict=True))
        for number, status in found.items():
            if status.state == "completed":
                self.study.finish(number, status.run)
        return found

    def _waiting(self, found: dict[int, Status]) -> list[int | None]:
        """The queue of trials to start: the numbers of those to restart, then a None for each new one to sample.

        `found` has the status of the unfinished trials' runs. No new trial is queued if the first ones all failed, or
        if too many samples in a row gave no run.
        """
        trials = self.study.trials
        due = [trial.number for trial in trials if self._is_due(trial, found.get(trial.number))]
        failed = sum(status.state == "failed" and number not in due for number, status in found.items())
        is_hopeless = failed >= MAX_FIRST_FAILURES and not any(t.state.is_finished() and self._run(t) for t in trials)
        if is_hopeless or self._void_draws(trials) >= MAX_VOID_DRAWS:
            return [*due]
        undrawn = self._wanted - sum(VOID not in trial.user_attrs for trial in trials)
        return [*due, *[None] * undrawn]

    def _is_due(self, trial: FrozenTrial, status: Status | None) -> bool:
        """Whether an unfinished trial should be started: it has no run, is from an earlier launch, or was interrupted.

        A trial whose run failed or was cancelled stays unfinished in Optuna, and waits for the next launch command.
        """
        if trial.state != TrialState.RUNNING or (status and status.busy):
            return False
        if status is None or trial.user_attrs.get(LAUNCH) != self.search.record.launch:
            return True
        is_blameless = status.state == "interrupted" or status.detail == SLURM_CAUSES["NODE_FAIL"]
        return is_blameless and trial.user_attrs.get(STARTS, 0) < MAX_STARTS

    def _void_draws(self, trials: list[FrozenTrial]) -> int:
        """Count how many of the latest trials in a row gave no run, because their values were a repeat or invalid.

        Only trials of the current launch command count.
        """
        launch = self.search.record.launch
        count = 0
        for trial in trials:
            count = count + 1 if VOID in trial.user_attrs and trial.user_attrs.get(LAUNCH) == launch else 0
        return count

    # ---- Starting a trial

    def _start(self, number: int) -> None:
        """Plan and start the search's trial with this number.

        If its sampled values were tried before or are invalid, it is discarded and does not count as a trial.
        """
        record = self.search.record
        trial = self.study.trial(number)
        before = dict(trial.user_attrs)
        try:
            plan = self._plan(number)
            others = (other.user_attrs.get(RUN, "") for other in self.study.trials if other.number != number)
            if plan.id in others:
                return self._void(number, "they were tried before")
            say(f"Trial {number}: {as_overrides(plan.point.swept)}")
            self._dispatch(number, plan)
        except SlurmRefusal:
            raise
        except InputError as error:
            say(f"Trial {number} is refused: {error}")
            if not self._run(self.study.trials[number]):
                return self._void(number, str(error))
        with contextlib.suppress(UpdateFinishedTrialError):  # the trial may have been pruned already
            earlier_starts = before.get(STARTS, 0) if before.get(LAUNCH) == record.launch else 0
            trial.set_user_attr(STARTS, 1 + earlier_starts)
            trial.set_user_attr(LAUNCH, record.launch)

    def _plan(self, number: int) -> Plan:
        """Sample a trial's hyperparameters and plan its run. Values that Optuna has stored for the trial are kept."""
        record = self.search.record
        study = self.study
        study.optuna.sampler = study.sampler(number, at_random=self._void_draws(study.trials[:number]) > 0)
        if self._wanted == self.space.size:
            taken = [trial.params for trial in study.trials if trial.number != number]
            if left := [params for params in self.space.grid(record.settings.seed) if params not in taken]:
                study.optuna.sampler = PartialFixedSampler(left[0], study.optuna.sampler)
        trial = study.trial(number)
        point = self.space.point({dimension.key: dimension.draw(trial) for dimension in self.space.dimensions})
        point.config = replace(point.config, name=f"{record.name[:110]}-{number}")
        [plan] = self.planner.plan_each([point])
        if not (self.is_local or plan.request):  # hardware=auto would train inside the controller's job
            raise SlurmRefusal("scontrol ping finds no cluster from here. Give the search hardware=slurm.")
        return in_pack(plan, self.pack) if self.pack else plan

    def _dispatch(self, number: int, plan: Plan) -> None:
        """Start or resume a trial's run, unless the run was pruned earlier and still scores too poorly to go on."""
        store = self.search.store
        record = self.search.record
        trial = self.study.trial(number)
        if run := plan.run:  # the run exists already, from another search, a sweep, or an earlier launch
            trial.set_user_attr(RUN, run.id)
            if self.study.catch_up(number, run, record.settings.rungs(plan.sizes.max_steps)):
                return say(f"Run {run.id} was stopped early before, and is still behind.")
        link = TrialLink(self.search.folder.name, number, lambda run: trial.set_user_attr(RUN, run.id))
        Dispatcher(
            store, self.planner, new_code=record.new_code, sweep=record.name, trial=link, machine=self.machine
        ).start([plan])
        self.busy += 1

    def _void(self, number: int, reason: str) -> None:
        """Discard a trial whose sampled values gave no run: record why, and fail it in Optuna.

        It then does not count towards search.trials.
        """
        trial = self.study.trial(number)
        trial.set_user_attr(LAUNCH, self.search.record.launch)
        trial.set_user_attr(VOID, reason)
        self.study.optuna.tell(number, state=TrialState.FAIL)

    # ---- Reporting the search's state

    def _publish(self, *, more: bool, ending: str | None = None) -> bool:
        """Write the search's summary, best run and state to its outcome.json, and return whether to go on.

        `more` says that trials remain. If none do, `ending` overrides the final state.
        """
        record = self.search.record
        draws = self.study.trials
        counts = Counter(trial.state for trial in draws if VOID not in trial.user_attrs)
        words = {
            "completed": counts[TrialState.COMPLETE],
            "stopped early": counts[TrialState.PRUNED],
            "under way" if more else "unfinished": counts[TrialState.RUNNING],
            f"without {record.objective}": counts[TrialState.FAIL],
        }
        tally = ", ".join(f"{count} {word}" for word, count in words.items() if count) or "none has started"
        outcome = SearchOutcome(record.launch, "running", f"{counts.total()} of {self._wanted} trials: {tally}.")
        if counts[TrialState.COMPLETE] and (run := self._run(best := self.study.optuna.best_trial)):
            outcome.summary += f" The best {record.objective} is {best.value:.4g}."
            config_dir = ["--config-dir", record.config_dir] if record.config_dir else []
            outcome.best = run.id
            outcome.command = shlex.join(["launch", *config_dir, *self.space.lines(best.params)])
        if not more:
            outcome.state = ending or ("completed" if outcome.best and not counts[TrialState.RUNNING] else "failed")
            if self._void_draws(draws) >= MAX_VOID_DRAWS:
                outcome.summary += f" No more values were found: {draws[-1].user_attrs[VOID]}"
        with self.search.store.lock():
            latest = Search(self.search.folder).record
            if latest.launch != record.launch:
                return False
            if latest.settings != record.settings and not ending:
                return True
            self.search.save_outcome(outcome)
        return more and not latest.cancelled
