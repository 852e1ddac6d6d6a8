"""Reuse one plan for the points of a sweep that differ only in TUNING settings, such as the seed or the rate."""

from dataclasses import replace

from launcher.config.derivation import is_open
from launcher.config.points import Point, key_of
from launcher.config.schema import value_at, with_values
from launcher.config.settings import tuning_hints
from launcher.planning.defaults.learning_rate import with_learning_rates
from launcher.planning.plan import Notes, Plan

CRITICS_RATE = "algo.value_learning_rate"


def all_but_the_tuning(point: Point) -> object:
    """A key that is equal for points whose plans differ in nothing but their TUNING settings."""
    config = with_values(point.config, dict.fromkeys(tuning_hints()))
    train = point.config.train
    in_use = train.learning_rate > 0, train.weight_decay > 0  # a decay costs some optimisers a copy of the gradients
    return config, in_use, [*map(key_of, point.overrides)], point.options, point.origin


def tuned_for(point: Point, draft: Plan) -> Plan:
    """Return the plan of `point`, from the `draft` of a point that differs from it only in TUNING settings."""
    assert draft.identity
    keys = [*tuning_hints(), CRITICS_RATE] if is_open(point.config, CRITICS_RATE) else tuning_hints()
    own = with_learning_rates(point.config, draft.workload.model.parameters)
    values = {key: value_at(own, key) for key in keys}
    notes = draft.notes
    return replace(
        draft,
        point=replace(point, config=with_values(draft.config, values)),
        identity=draft.identity.tuned(values, point.swept),
        notes=Notes([*notes.warnings], [*notes.deferred], [*notes.blockers]),
    )
