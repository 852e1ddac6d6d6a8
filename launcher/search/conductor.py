"""Keep a search's trials going. Each round compares the journal with the runs, and does whatever is missing.

Nothing is kept in memory between rounds, and a run's id follows from its settings. So the process may die at any line,
and the next one starts no run twice.
"""

import contextlib
import shlex
from collections import Counter
from dataclasses import dataclass, replace

from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import PartialFixedSampler
from optuna.trial import FrozenTrial, TrialState

from launcher.execution.dispatch import Dispatcher, TrialLink
from launcher.planning.plan import Plan
from launcher.planning.planner import Planner
from launcher.planning.slurm_request import SlurmRefusal
from launcher.runs.run import RECORD, Run
from launcher.runs.status import SLURM_CAUSES, Status, statuses
from launcher.search.record import Search, SearchOutcome
from launcher.search.space import Space
from launcher.search.study import Study
from launcher.terminal import say
from rewards.support.errors import InputError

MAX_STARTS = 4  # of one trial for one launch command, if SLURM drops it rather than requeue it
MAX_FIRST_FAILURES = 3  # with no success among them, the fault is hardly in the values
MAX_VOID_DRAWS = 30  # in a row: repeats, and values that the plan refuses
# A trial's attributes in the journal:
RUN, LAUNCH, STARTS, VOID = "run", "launch", "starts", "void"


@dataclass
class Conductor:
    search: Search
    space: Space
    planner: Planner

    def __post_init__(self) -> None:
        self.study = Study(self.search)

    @property
    def is_local(self) -> bool:
        return self.search.record.job_name is None

    def advance(self) -> bool:
        """One round. Returns whether there is more to do."""
        self.search = Search(self.search.folder)  # the user may have cancelled it, or asked for more trials
        record = self.search.record
        self.study.settings = record.settings
        found = self._collect()
        trials = self._trials()
        if self.is_local and any(self._was_interrupted(trials[number], status) for number, status in found.items()):
            return self._publish(False, "interrupted")  # by Ctrl-C, or a closed terminal
        wanted = min(record.settings.trials or 0, self.space.size)
        busy = sum(status.busy for status in found.values())
        due = [trial.number for trial in trials if self._is_due(trial, found.get(trial.number))]
        missing = wanted - sum(VOID not in trial.user_attrs for trial in trials)
        failed = sum(s.state == "failed" and number not in due for number, s in found.items())
        is_hopeless = failed >= MAX_FIRST_FAILURES and not any(t.state.is_finished() and self._run(t) for t in trials)
        if is_hopeless or self._void_draws() >= MAX_VOID_DRAWS:
            missing = 0
        more = bool(busy or due or missing > 0)
        queue: list[int | None] = [*due, *[None] * int(missing)]
        for number in queue[: max(0, (1 if self.is_local else record.settings.parallel) - busy)]:
            if not Search(self.search.folder).record.cancelled:
                self._start(number)
        return self._publish(more)

    def _trials(self) -> list[FrozenTrial]:
        return self.study.optuna.get_trials(deepcopy=False)

    def _run(self, trial: FrozenTrial) -> Run | None:
        folder = self.search.store.folder / trial.user_attrs.get(RUN, "none")
        return Run(folder) if (folder / RECORD).exists() else None

    def is_busy(self) -> bool:
        return any(status.busy for status in self._open_trials().values())

    def _open_trials(self) -> dict[int, Status]:
        runs = {t.number: run for t in self._trials() if t.state == TrialState.RUNNING and (run := self._run(t))}
        return dict(zip(runs, statuses(list(runs.values())), strict=True))

    def _collect(self) -> dict[int, Status]:
        """Tell Optuna of the runs that have completed. Returns how the open trials stood."""
        found = self._open_trials()
        for number, status in found.items():
            if status.state == "completed":
                value = self.study.value_of(status.run)
                state = TrialState.FAIL if value is None else TrialState.COMPLETE
                self.study.optuna.tell(number, value, state, skip_if_finished=True)
        return found

    def _is_due(self, trial: FrozenTrial, status: Status | None) -> bool:
        """A trial that failed or was cancelled stays open, and waits for the next launch command."""
        if trial.state != TrialState.RUNNING or (status and status.busy):
            return False
        if status is None or trial.user_attrs.get(LAUNCH) != self.search.record.launch:
            return True
        return self._was_interrupted(trial, status) and trial.user_attrs.get(STARTS, 0) < MAX_STARTS

    def _was_interrupted(self, trial: FrozenTrial, status: Status) -> bool:
        """Since the latest launch command, and by no fault of its own."""
        is_blameless = status.state == "interrupted" or status.detail == SLURM_CAUSES["NODE_FAIL"]
        is_open = trial.state == TrialState.RUNNING
        return is_open and is_blameless and trial.user_attrs.get(LAUNCH) == self.search.record.launch

    def _void_draws(self) -> int:
        """Since the last one that gave a run, in this launch."""
        launch, count = self.search.record.launch, 0
        for trial in self._trials():
            count = count + 1 if VOID in trial.user_attrs and trial.user_attrs.get(LAUNCH) == launch else 0
        return count

    def _start(self, number: int | None) -> None:
        """This trial, or a new one."""
        if number is None:
            number = self.study.optuna.ask().number
        before = dict(self._trials()[number].user_attrs)
        try:
            plan = self._plan(number)
        except InputError as error:
            if RUN in before or isinstance(error, SlurmRefusal):
                raise
            say(f"Trial {number} is refused: {error}")
            return self._void(number, str(error))
        if any(
            other.user_attrs.get(RUN, "")[: len(plan.id)] == plan.id
            for other in self._trials()
            if other.number != number
        ):
            return self._void(number, "they were tried before")
        record, trial = self.search.record, self.study.trial(number)
        say(f"Trial {number}: " + " ".join(map("=".join, plan.point.swept.items())))

        def note(run: Run) -> None:
            trial.set_user_attr(RUN, run.id)

        link = TrialLink(self.search.folder.name, number, note)
        Dispatcher(self.search.store, self.planner, new_code=record.new_code, sweep=record.name, trial=link).start(
            [plan]
        )
        with contextlib.suppress(UpdateFinishedTrialError):  # it has been stopped at a rung by now
            trial.set_user_attr(STARTS, 1 + (before.get(LAUNCH) == record.launch) * before.get(STARTS, 0))
            trial.set_user_attr(LAUNCH, record.launch)

    def _plan(self, number: int) -> Plan:
        """Values that the journal holds already are kept, and the rest are drawn."""
        record, study = self.search.record, self.study
        study.optuna.sampler = study.sampler(number, at_random=self._void_draws() > 0)
        if self.space.size <= (record.settings.trials or 0):
            taken = [trial.params for trial in self._trials() if trial.number != number]
            if left := [params for params in self.space.grid(record.settings.seed) if params not in taken]:
                study.optuna.sampler = PartialFixedSampler(left[0], study.optuna.sampler)
        trial = study.trial(number)
        point = self.space.point({dimension.key: dimension.draw(trial) for dimension in self.space.dimensions})
        point.config = replace(point.config, name=f"{record.name[:110]}-{number}")
        return self.planner.plan_each([point])[0]

    def _void(self, number: int, reason: str) -> None:
        """The draw does not count as a trial."""
        trial = self.study.trial(number)
        trial.set_user_attr(LAUNCH, self.search.record.launch)
        trial.set_user_attr(VOID, reason)
        self.study.optuna.tell(number, state=TrialState.FAIL)

    def _publish(self, more: bool, ending: str | None = None) -> bool:
        record, trials = self.search.record, [trial for trial in self._trials() if VOID not in trial.user_attrs]
        counts = Counter(trial.state for trial in trials)
        words = {
            "completed": counts[TrialState.COMPLETE],
            "stopped early": counts[TrialState.PRUNED],
            "under way" if more else "unfinished": counts[TrialState.RUNNING],
            f"without {record.objective}": counts[TrialState.FAIL],
        }
        wanted = min(record.settings.trials or 0, self.space.size)
        summary = (
            f"{len(trials)} of {wanted} trials: " + ", ".join(f"{n} {word}" for word, n in words.items() if n) + "."
        )
        if not more and self._void_draws() >= MAX_VOID_DRAWS:
            summary += f" No more values were found: {self._trials()[-1].user_attrs.get(VOID)}"
        outcome = SearchOutcome(record.launch, "running", summary)
        if counts[TrialState.COMPLETE] and (run := self._run(best := self.study.optuna.best_trial)):
            outcome.summary += f" The best {record.objective} is {best.value:.4g}."
            outcome.best, outcome.command = run.id, self._command(best)
        if not more:
            outcome.state = ending or ("completed" if outcome.best and not counts[TrialState.RUNNING] else "failed")
        with self.search.store.lock():
            latest = Search(self.search.folder).record
            if latest.launch != record.launch:
                return False
            if latest.settings != record.settings and not ending:
                return True
            self.search.save_outcome(outcome)
        return more and not latest.cancelled

    def _command(self, trial: FrozenTrial) -> str:
        config_dir = self.search.record.config_dir
        return shlex.join(
            ["launch", *(["--config-dir", config_dir] if config_dir else []), *self.space.lines(trial.params)]
        )
