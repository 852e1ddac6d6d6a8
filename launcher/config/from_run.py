"""`launch --from`: build points from an existing run's settings, with overrides applied on top."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from algorithms.config.algo import AlgoConfig
from launcher.config.composition import Composer, quoted
from launcher.config.derivation import reopened
from launcher.config.overriding import read_overrides, revise, revised_key
from launcher.config.points import MAX_POINTS, Point, PointOrigin, choices_of, key_of, with_overrides
from launcher.config.precedence import IDENTIFYING
from launcher.config.schema import RunConfig, algo_schema_name, has_own_schema, with_values
from launcher.config.search import SearchConfig
from rewards.errors import InputError


@dataclass
class Origin:
    """An existing run, named by `--from` or `launch branch`, whose config and overrides new runs start from."""

    run: PointOrigin
    label: str  # from which the new runs' names are made
    config: RunConfig
    overrides: list[str]

    def expand(self, composer: Composer, lines: Sequence[str], *, multirun: bool) -> list[Point]:
        """Return a new run's config for each combination of the values in the overrides `lines`, applied to this run's.

        Several values for one key need `multirun`.
        """
        parsed = composer.parse(lines)
        for key in (override.key_or_group for override in parsed):
            if key == "experiment" or key.startswith("search."):
                raise InputError(f"{key} cannot be combined with another run's settings. Leave it out.")
        axes = [choices_of(composer, override, multirun) for override in parsed]
        if math.prod(map(len, axes)) > MAX_POINTS:
            raise InputError(f"This sweep has more than {MAX_POINTS:,} points, which is the limit. Narrow its ranges.")
        varying = [at for at, axis in enumerate(axes) if len(axis) > 1]
        return [
            Point(
                self._changed(composer, list(chosen)),
                with_overrides([line for line in self.overrides if key_of(line) != "name"], chosen),
                {key_of(chosen[at]): chosen[at].partition("=")[2] for at in varying},
                self.label,
                files=composer.files_read(chosen),
                origin=replace(self.run, has_own_rate="train.learning_rate" in map(key_of, chosen)),
            )
            for chosen in itertools.product(*axes)
        ]

    def _changed(self, composer: Composer, lines: list[str]) -> RunConfig:
        """Return the config of the `--from` run with the overrides `lines` applied.

        `model=` changes only which model is loaded, and `algo=` keeps the algorithm settings that the run had chosen.
        """
        config = replace(self.config, name=None, search=SearchConfig())
        own = self._own_algorithm(composer)
        if any(key_of(line) == "algo" for line in lines):
            new, _ = read_overrides(composer, [line for line in lines if key_of(line) in ("algo", "algo._target_")])
            config = self._with_algorithm(config, read_overrides(composer, own)[0].algo, new)
            own = []
        source, _ = read_overrides(composer, with_overrides(own, lines))
        keys = [key for key in map(revised_key, lines) if key != "algo"]
        if "dataset" in keys and "reward" not in keys and not source.reward.all_components():
            # The new dataset brings no reward, so the run's reward stays.
            kept = {"reward.components": config.reward.components, "reward.function": config.reward.function}
            source = with_values(source, kept)
        if "model" in keys:
            keys = [key for key in keys if key != "model"]
            keys += [f"model.{name}" for name in IDENTIFYING["model"] or ()]
        return revise(config, source, sorted(keys, key=lambda key: "." in key))

    def _own_algorithm(self, composer: Composer) -> list[str]:
        """Return the `algo=` overrides that select the algorithm of the `--from` run, with the defaults that it had."""
        algo = self.config.algo
        options = composer.options("algo")
        typed = [line.partition("=")[2] for line in self.overrides if key_of(line) == "algo"]
        option = next((name for name in (*typed, algo_schema_name(type(algo))) if name in options), "grpo")
        lines = [f"algo={option}"]
        if has_own_schema(algo):
            lines.append(f"algo._target_={quoted(algo._target_)}")
        return lines

    def _with_algorithm(self, config: RunConfig, defaults: AlgoConfig, new: RunConfig) -> RunConfig:
        """Return `config` with the algorithm of `new`, keeping the algorithm settings that the user had changed.

        Those are the ones that differ from `defaults`, the old algorithm's. Values that the planner derived are not
        kept, and nothing is kept across a change between supervised training and RL.
        """
        chosen = {
            f"algo.{name}": value
            for name, value in vars(config.algo).items()
            if name in vars(new.algo).keys() - {"_target_", "args"}
            and value != vars(defaults).get(name)
            and f"algo.{name}" not in config.derived
        }
        if new.is_supervised != config.is_supervised:  # no setting carries over: even beta changes its meaning
            chosen = {}
        reasons = {key: reason for key, reason in config.derived.items() if not key.startswith("algo.")}
        reasons |= {key: reason for key, reason in new.derived.items() if key.startswith("algo.") and key not in chosen}
        return reopened(with_values(replace(config, algo=new.algo, derived=reasons), chosen), ["algo"])
