"""Check a search before any of it is queued, and say what it will do."""

from dataclasses import dataclass

from launcher.config.objective import DEFAULTS, Objective
from launcher.config.search import SearchConfig
from launcher.planning.checks.evaluation import logged_metrics
from launcher.planning.packs.choice import pack_for_trials
from launcher.planning.packs.shape import Pack
from launcher.planning.plan import Plan
from launcher.planning.slurm.request import Request
from launcher.search import controller
from launcher.search.space import Space
from rewards.errors import InputError


@dataclass
class SearchPlan:
    """A validated hyperparameter search: its space, its objective, and run plans at its settings' extreme values."""

    space: Space
    corners: list[Plan]
    objective: Objective
    request: Request | None  # the SLURM request for the controller job, if the search needs one
    pack: Pack | None  # how its trials share allocations, if they do

    @property
    def settings(self) -> SearchConfig:
        return self.corners[0].config.search

    @property
    def corner_digests(self) -> list[str]:
        """A digest of the settings, data and model of each run planned at the searched settings' extremes."""
        return [plan.identity.name for plan in self.corners if plan.identity]

    @property
    def rules(self) -> list[object]:
        """The dimensions, objective, and sampling and pruning settings, which tell this search from others.

        Its runs' settings identify it too, but are not here. Trial count and hardware are left out.
        """
        return rules_of(self.space, self.settings, self.objective)

    def lines(self) -> list[str]:
        """Describe the search for the user: its trials, dimensions, early stopping and controller."""
        settings = self.settings
        size = self.space.size
        trials = min(settings.trials or 0, size)
        how = "one for each point" if trials == size else f"drawn by {settings.sampler}"
        goal = "highest" if self.objective.sign > 0 else "lowest"
        lines = [f"{trials} trials, {how}, for the {goal} {self.objective.text}; the lowest values are shown above"]
        lines += map(str, self.space.dimensions)
        if rungs := settings.rungs(self.corners[0].max_steps or 0):
            noun = "steps" if len(rungs) > 1 else "step"
            steps = f"{noun} {', '.join(map(str, rungs))}"
            lines.append(f"at {steps}, the best 1 in {settings.reduction_factor} go on")
        else:
            lines.append("no trial is stopped early")
        if self.pack:
            lines.append(str(self.pack))
        if self.request:
            lines.append(f"{settings.parallel} at a time, started by a controller: sbatch {self.request}")
        return lines


def rules_of(space: Space, settings: SearchConfig, objective: Objective) -> list[object]:
    """The values that identify a search: its dimensions, its objective, and its sampling and pruning settings."""
    drawing = [settings.sampler, settings.seed]
    return [space.dimensions, objective.terms, *drawing, settings.reduction_factor, settings.min_steps]


def plan_search(space: Space, corners: list[Plan]) -> SearchPlan:
    """Build a search's plan from `corners`, the plans of runs at the extreme values of the searched settings.

    Raises InputError unless those runs share one executor and one `search` section, and all log the objective.
    """
    first = corners[0]
    if len({(plan.placement.executor, repr(plan.config.search)) for plan in corners}) > 1:
        raise InputError("A search's trials share one executor and one search section. Search something else.")
    known = set.intersection(*map(logged_metrics, corners))
    default = next(name for name in DEFAULTS if name in known)
    objective = Objective.parse(first.config.search.objective or default)
    for plan in corners:
        if plan.data:
            objective.require(logged_metrics(plan), "search.objective")
    needs_job = first.request and not any(plan.notes.blockers for plan in corners)
    request = controller.request_for(first.config.search, first.request) if first.request and needs_job else None
    return SearchPlan(space, corners, objective, request, pack_for_trials(corners))
