"""A search's Optuna study. Its journal file is all the state that a search has, and jobs on any node append to it."""

import logging
import warnings

import optuna
from optuna import samplers
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from algorithms.run_folder import TRAINER_STATE
from launcher.config.objective import Objective
from launcher.results.history import read_history
from launcher.runs.run import Run
from launcher.search.record import Search

log = logging.getLogger(__name__)

STUDY_NAME = "search"


class Study:
    def __init__(self, search: Search) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self.settings = search.record.settings
        self.objective = Objective.parse(search.record.objective)
        self.storage = JournalStorage(JournalFileBackend(str(search.journal)))
        # Rung k is reported as step factor**k, so that trials of different lengths meet at the same rungs.
        pruner = optuna.pruners.SuccessiveHalvingPruner(
            min_resource=1, reduction_factor=max(2, self.settings.reduction_factor)
        )
        if self.storage.get_all_studies():
            self.optuna = optuna.load_study(study_name=STUDY_NAME, storage=self.storage, pruner=pruner)
        else:
            direction = StudyDirection.MAXIMIZE if self.objective.sign > 0 else StudyDirection.MINIMIZE
            self.optuna = optuna.create_study(
                study_name=STUDY_NAME, storage=self.storage, pruner=pruner, direction=direction
            )

    def trial(self, number: int) -> optuna.Trial:
        """One that another process asked for."""
        study_id = self.storage.get_study_id_from_name(STUDY_NAME)
        return optuna.Trial(self.optuna, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def sampler(self, number: int, *, at_random: bool) -> samplers.BaseSampler:
        """Seeded anew for each trial. A controller that started again would otherwise draw its first values again."""
        settings = self.settings
        seed = (settings.seed * 100_003 + number) % 2**32
        startup = min(10, max(3, (settings.trials or 0) // 3))  # drawn at random, before there is anything to model
        if at_random or settings.sampler == "random":
            return samplers.RandomSampler(seed)
        if settings.sampler == "qmc":  # one sequence, whose position is in the journal
            first = samplers.RandomSampler(seed)
            return samplers.QMCSampler(scramble=True, seed=settings.seed % 2**32, independent_sampler=first)
        return (samplers.GPSampler if settings.sampler == "gp" else samplers.TPESampler)(
            seed=seed, n_startup_trials=startup
        )

    def value_of(self, run: Run) -> float | None:
        return self.objective.value(read_history(run.folder / TRAINER_STATE).level)

    def is_outrun(self, number: int, run: Run, rung: int) -> bool:
        """Successive halving: whether the trial is outside the best share of those that have reached this rung."""
        state = self.optuna.get_trials(deepcopy=False)[number].state
        if state.is_finished():  # it was judged, and then preempted before it had stopped
            return state == TrialState.PRUNED
        if (value := self.value_of(run)) is None:
            log.warning("The search cannot judge this run: %s is not logged.", self.objective.text)
            return False
        trial, resource = self.trial(number), self.settings.reduction_factor**rung
        with warnings.catch_warnings(action="ignore"):  # a resumed run reports its rung again
            trial.report(value, resource)
        if is_weak := trial.should_prune():
            self.optuna.tell(number, state=TrialState.PRUNED)
        return is_weak
