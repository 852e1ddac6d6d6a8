"""Expand a command line into its points: one, or with -m one per combination of the swept values."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from hydra.core.override_parser.types import Glob, Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.bounds import parse
from launcher.config.composition import Composer
from launcher.config.precedence import prefer_typed_options
from launcher.config.schema import GROUPS, RunConfig, with_values
from launcher.config.settings import tuning_hints
from rewards.errors import InputError

MAX_POINTS = 10_000


@dataclass(frozen=True)
class PointOrigin:
    """The existing run that a new one takes its settings from, and what else it takes."""

    folder: Path
    keeps_examples: bool = False  # whether it takes the run's stored examples even if the data's files are at hand
    checkpoint: Path | None = None  # the checkpoint that a branch goes on from
    has_own_rate: bool = False  # whether the new run's overrides give train.learning_rate


@dataclass
class Point:
    """One run's config, and the overrides that produced it. A sweep has a point for each combination of values."""

    config: RunConfig
    overrides: list[str]
    swept: dict[str, str]  # this point's value of each key that varies
    label: str  # "ALGO-MODEL-DATASET", from which the default run name is made
    options: dict[str, str] = field(default_factory=dict)  # the option chosen in each config group
    # For each option typed on the command line, the keys in which the experiment's file still overrides it.
    overridden: dict[str, list[str]] = field(default_factory=dict)
    # The user's config files that were read, and those that a file of the same name shadows.
    files: tuple[Sequence[Path], Sequence[Path]] = ((), ())
    name: str | None = None  # the point's name in a `--points` file, shared by all its seeds
    run_name: str | None = None  # the run's name, in place of one made from the label
    origin: PointOrigin | None = None


def key_of(line: str) -> str:
    """Return an override's key, without any `+` or `~` prefix."""
    return line.lstrip("+~").partition("=")[0]


def with_overrides(lines: Sequence[str], later: Sequence[str]) -> list[str]:
    """Join two lists of overrides, dropping from `lines` those whose keys `later` also sets."""
    keys = set(map(key_of, later))
    return [*(line for line in lines if key_of(line) not in keys), *later]


def is_search(composer: Composer, lines: Sequence[str]) -> bool:
    """Whether a sweep is a hyperparameter search: the overrides or an experiment's file set `search.trials`."""
    parsed = composer.parse(lines)
    if given := [override for override in parsed if override.key_or_group == "search.trials"]:
        return given[-1].value() is not None
    groups = [override for override in parsed if override.key_or_group in GROUPS]
    return composer.compose([choices_of(composer, group, True)[0] for group in groups]).search.trials is not None


def expand(composer: Composer, lines: Sequence[str], *, multirun: bool, searching: bool = False) -> list[Point]:
    """Compose and validate one run's config for each combination of the values in the Hydra overrides `lines`.

    Swept values need `multirun`, and `search.*` overrides need `searching`.
    """
    parsed = composer.parse(lines)
    for override in parsed:
        if not searching and override.key_or_group.startswith("search.") and override.value() is not None:
            raise InputError(f"{override.key_or_group} is for a search, which needs launch -m and search.trials.")
    axes = [choices_of(composer, override, multirun) for override in parsed]
    if math.prod(map(len, axes)) > MAX_POINTS:
        raise InputError(f"This sweep has more than {MAX_POINTS:,} points, which is the limit. Narrow its ranges.")
    keys = [override.key_or_group for override in parsed]
    varying = [index for index, axis in enumerate(axes) if len(axis) > 1]
    # Composing takes a tenth of a second. Setting a plain value in a config that exists takes far less.
    plain = {index: _plain_values(composer, axes[index], keys) for index in varying}
    settable = {index: values for index, values in plain.items() if values is not None}
    composed: dict[tuple[str, ...], tuple[DictConfig, dict[str, str], dict[str, list[str]]]] = {}
    points = []
    finished_alike: dict[tuple[str, ...], RunConfig] = {}  # by all the lines but those that only tune
    tuning = [index for index in settable if keys[index] in tuning_hints()]
    files_read = functools.cache(composer.files_read)
    preset_path = functools.cache(composer.path_of_model)
    for combination in itertools.product(*axes):
        shape = tuple(line for index, line in enumerate(combination) if index not in settable)
        if shape not in composed:
            config = composer.compose(combination)
            options = {group: str(config.hydra.runtime.choices.get(group)) for group in GROUPS}
            composed[shape] = config, options, prefer_typed_options(composer, config, combination)
        config, options, overridden = composed[shape]
        for index, values in settable.items():
            try:
                OmegaConf.update(config, keys[index], values[combination[index]], merge=True)
            except OmegaConfBaseException as error:
                raise InputError(composer.explain(error)) from error
        swept = {keys[index]: combination[index].partition("=")[2] for index in varying}
        others = tuple(line for index, line in enumerate(combination) if index not in tuning)
        if others in finished_alike:
            finished = _tuned(finished_alike[others], config, [keys[index] for index in tuning])
        else:
            finished = composer.finish(config)
            if tuning and not _has_references(config):
                finished_alike[others] = finished
        model = options["model"]
        if finished.model.path != preset_path(model):
            model = PurePath(finished.model.path).name
        label = f"{options['algo']}-{model}-{options['dataset']}"
        points.append(Point(finished, list(combination), swept, label, options, overridden, files_read(shape)))
    return points


def _tuned(finished: RunConfig, composed: DictConfig, keys: list[str]) -> RunConfig:
    """Return a finished config with the values that `composed` has for these TUNING settings, which are checked."""
    values = {key: OmegaConf.select(composed, key) for key in keys}
    if problems := [problem for key in keys for problem in parse(key, tuning_hints()[key], values[key])[1]]:
        raise InputError("\n".join(problems))
    return with_values(finished, values)


def _has_references(composed: DictConfig) -> bool:
    """Whether any setting refers to another, as with ${seed}."""
    return "${" in str(OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]))


def choices_of(composer: Composer, override: Override, multirun: bool) -> list[str]:
    """Return one override line for each value that an override sweeps, or just its own line if it sweeps none."""
    line = override.input_line or ""
    if not override.is_sweep_override():
        return [line]
    if not multirun:
        raise InputError(f"{line} lists several values. Add -m to sweep them, or quote the value: \"key='a,b'\".")
    if not override.is_discrete_sweep():
        raise InputError(f"{line} is continuous. Add search.trials=12 to search it, or sweep a list or range().")
    sweep = override.value()
    key = override.get_key_element()
    if getattr(sweep, "shuffle", False) and hasattr(sweep, "range"):
        sweep.shuffle = False  # type: ignore[union-attr]  # Hydra would list all of an endless range first
    try:
        found = sweep.filter(composer.options(key)) if isinstance(sweep, Glob) else override.sweep_string_iterator()
        values = list(dict.fromkeys(itertools.islice(found, MAX_POINTS + 1)))
    except ValueError as error:
        raise InputError(f"Cannot sweep {line}: {error}.") from error
    if not values:
        raise InputError(f"{line} has no values. Check its bounds or pattern.")
    return [f"{key}={value}" for value in values]


def _plain_values(composer: Composer, axis: list[str], all_keys: list[str]) -> dict[str, object] | None:
    """Map each override of one swept key (`axis`) to its value, if the values can be set without composing again.

    They can if all are scalars, for a plain setting that no other override in `all_keys` touches. Otherwise returns
    None.
    """
    overrides = composer.parse(axis)
    key = overrides[0].key_or_group
    related = [other for other in all_keys if f"{key}.".startswith(f"{other}.") and other not in GROUPS]
    values = [override.value() for override in overrides]
    # The algorithm's class decides the schema, and the model decides which dataset is implied.
    is_group = key in (*GROUPS, "algo._target_", "model.path") or bool(composer.options(key))
    if is_group or len(related) > 1 or overrides[0].is_delete() or any(isinstance(v, dict | list) for v in values):
        return None
    return dict(zip(axis, values, strict=True))
