"""A run's identity: the settings that it uses, and the content of its inputs. No path is part of it.

The identity is computed for the run that is being planned, and then says which values to look up in each stored run. A
stored run with the same values uses the same settings, so none of its code has to be imported.
"""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algorithms.config.auxiliary_models import REWARD_MODELS, frozen_models
from launcher.config.schema import TYPED_ENTRIES, RunConfig, to_plain
from launcher.config.settings import is_operational, marks_by_field
from rewards import plugins
from rewards.commands import with_scripts_changed
from rewards.disk_cache import digest
from rewards.rubric import declared, needs_of
from rewards.setting_marks import CODE, COMMAND, FILE, LABEL, ON_REQUEST, RESUMABLE, SELECTS_CONTENT, Automatic, UsedIf

ABSENT = "not a setting"


@dataclass(frozen=True, eq=False)  # `_aspect` makes each only once, and a sweep compares them a million times
class Aspect:
    """One setting that is compared to tell whether two configs are the same run, and how its values are normalised."""

    path: tuple[str, ...]
    is_code: bool = False
    is_command: bool = False
    automatic: Automatic | None = None

    @functools.cached_property
    def key(self) -> str:
        return ".".join(self.path)

    def value_in(self, values: dict[str, Any]) -> Any:
        """This setting's value in a config given as nested dicts, normalised for comparison, or ABSENT if it has none.

        A `file.py:name` target loses its file path, and a value that was chosen to suit the hardware becomes a
        placeholder.
        """
        value: Any = values
        for name in self.path:
            if not isinstance(value, dict) or name not in value:
                return ABSENT
            value = value[name]
        if self.automatic and not self.automatic.follows and self.key in values["derived"]:
            return "whatever suits the hardware"
        if self.is_command and value:
            return with_scripts_changed(value, lambda script: f"script{Path(script).suffix}")
        if self.is_code and value:
            return list(map(_without_its_file, value)) if isinstance(value, list) else _without_its_file(value)
        return sorted(value) if f"{self.key}." in TYPED_ENTRIES else value


@dataclass(frozen=True)
class Identity:
    """Everything that decides the result of a planned run."""

    settings: dict[Aspect, Any]
    inputs: dict[str, str]  # digests of the models, the tokenizer and the examples
    user_code: dict[str, str]  # a digest of the user's files that each of the settings names
    revisions: dict[str, int]  # the revisions of the built-in rewards that have been corrected
    swept: dict[str, str]  # swept operational settings, since a sweep over hardware gives a run for each value

    @classmethod
    def of(
        cls,
        config: RunConfig,
        inputs: dict[str, str],
        user_code: dict[str, str],
        revisions: dict[str, int],
        swept: dict[str, str],
    ) -> "Identity":
        """Build a run's identity, which is all that decides its result, from the settings that its config uses.

        `inputs` and `user_code` hold digests of its models, examples and Python files. `revisions` holds the revision
        numbers of corrected built-in rewards, and `swept` the run's values of the keys that its sweep varies.
        """
        values = to_plain(config)
        settings = {aspect: aspect.value_in(values) for aspect in _Rule(config).aspects(config)}
        used_code = {aspect.key: user_code[aspect.key] for aspect in settings if aspect.key in user_code}
        return cls(settings, inputs, used_code, revisions, operational(swept))

    def tuned(self, values: dict[str, Any], swept: dict[str, str]) -> "Identity":
        """The identity of a run that differs only in the plain settings `values`, by key, and in its swept values."""
        settings = self.settings | {aspect: values[aspect.key] for aspect in self.settings if aspect.key in values}
        return dataclasses.replace(self, settings=settings, swept=operational(swept))

    @functools.cached_property
    def name(self) -> str:
        """A short digest of the identity, which is the id of a new run. It is never used to compare runs.

        Two equal launches at the same moment arrive at the same id.
        """
        settings = {aspect.key: value for aspect, value in self.settings.items()}
        return digest([settings, self.inputs, self.user_code, self.revisions, self.swept])[:10]


def operational(swept: dict[str, str]) -> dict[str, str]:
    """Keep those of a run's swept settings that only say where or how it executes, such as hardware.

    Such settings tell two runs apart only when they are swept.
    """
    return {key: value for key, value in swept.items() if is_operational(key)}


class _Rule:
    """Finds the settings that decide a run's result, from annotations such as RESUMABLE on the config's fields."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.model_keys = {model.key for model in frozen_models(config).values()}
        self.reward_sections = set(_requested_sections(config))

    def aspects(self, section: Any, path: tuple[str, ...] = (), selects_content: bool = False) -> Iterator[Aspect]:
        """Yield each setting under this config section that is compared to tell whether two configs are the same run.

        `path` is the section's key. `selects_content` says that the section only chooses an input, such as a dataset,
        whose digest is compared instead.
        """
        for name, marks in marks_by_field(type(section)).items():
            condition = next((mark for mark in marks if isinstance(mark, UsedIf)), None)
            if RESUMABLE in marks or LABEL in marks or FILE in marks or (condition and not condition.test(self.config)):
                continue
            if ON_REQUEST in marks and self.reward_sections.isdisjoint([name, ""]):
                continue
            value = getattr(section, name)
            here = (*path, name)
            is_indirect = (selects_content or SELECTS_CONTENT in marks) and not condition
            if dataclasses.is_dataclass(value):
                yield from self.aspects(value, here, is_indirect)
                continue
            automatic = next((mark for mark in marks if isinstance(mark, Automatic)), None)
            aspect = _aspect(here, CODE in marks, COMMAND in marks, automatic)
            if not is_indirect and aspect.key not in self.model_keys:
                yield aspect
            if f"{aspect.key}." in TYPED_ENTRIES:
                for entry in sorted(value):
                    yield from self.aspects(value[entry], (*here, entry), is_indirect)


_aspect = functools.cache(Aspect)  # cached, since the points of a sweep have the same aspects


def _requested_sections(config: RunConfig) -> Iterator[str]:
    """Yield the names of the `reward` config's sections that the run's rewards and environment read. "" means all."""
    for component in config.all_rewards.all_components().values():
        if isinstance(section := declared(component, "section", None), str):
            yield from declared(component, "reads", [section])
        for need in REWARD_MODELS.keys() & needs_of(component):
            yield REWARD_MODELS[need].key.split(".")[1]
    for factory in filter(None, (env.factory for env in config.envs)):
        if isinstance(section := getattr(plugins.load(factory), "section", None), str):
            yield section.removeprefix("reward.")


def _without_its_file(target: str) -> str:
    file, _, name = target.rpartition(":")
    return f"file.py:{name}" if file.endswith(".py") else target
