"""Walk a config key by key, with each key's bounds, its marks and its line of help."""

import ast
import dataclasses
import functools
import inspect
import itertools
import types
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from launcher.config.bounds import choices_of
from launcher.config.schema import RunConfig, bare, hints
from rewards.setting_marks import LABEL, RESUMABLE, TUNING, Role

Mark = typing.TypeVar("Mark")


class Setting(NamedTuple):
    """One key of a config with its value, and access to its field's type, default, marks and help text."""

    key: str
    value: Any
    owner: type  # the config class that has the field
    name: str  # the field's name, which is the last part of the dotted key
    marks: tuple[Any, ...] = ()  # the `Annotated` metadata of the enclosing sections, and then of the field

    @property
    def hint(self) -> Any:
        """The field's type annotation, including its `Annotated` metadata."""
        return hints(self.owner)[self.name]

    @property
    def kinds(self) -> set[Any]:
        """The types that the setting's value may have besides None, such as {list} or {int, str}."""
        hint = bare(self.hint)
        members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
        return {typing.get_origin(member) or member for member in members} - {types.NoneType}

    @property
    def default(self) -> Any:
        return getattr(self.owner, self.name)

    def mark(self, kind: type[Mark]) -> Mark | None:
        """Return the object of class `kind`, such as `Derived`, in the setting's `Annotated` metadata, or None."""
        return next((mark for mark in self.marks if isinstance(mark, kind)), None)

    @property
    def choices(self) -> tuple[str, ...]:
        return choices_of(self.hint)

    @property
    def description(self) -> str:
        """The setting's help text, followed by its choices if it has any."""
        choices = f" One of: {', '.join(map(str, self.choices))}." if self.choices else ""
        return _docstrings(self.owner).get(self.name, "") + choices


def settings_of(config: Any, prefix: str = "", marks: tuple[Any, ...] = ()) -> Iterator[Setting]:
    """Yield every setting of a config or section, nested ones included. A dictionary counts as one setting."""
    for name, own_marks in marks_by_field(type(config)).items():
        value = getattr(config, name)
        if dataclasses.is_dataclass(value):
            yield from settings_of(value, f"{prefix}{name}.", marks + own_marks)
        else:
            yield Setting(prefix + name, value, type(config), name, marks + own_marks)


def settings_and_entries_of(config: Any, prefix: str = "") -> Iterator[tuple[Any, Setting]]:
    """Yield (section, setting) for every setting, including those in entries of dictionaries such as `eval.sets`."""
    for name, marks in marks_by_field(type(config)).items():
        value = getattr(config, name)
        if dataclasses.is_dataclass(value):
            yield from settings_and_entries_of(value, f"{prefix}{name}.")
            continue
        yield config, Setting(prefix + name, value, type(config), name, marks)
        for entry_name, entry in value.items() if isinstance(value, dict) else ():
            if dataclasses.is_dataclass(entry):
                yield from settings_and_entries_of(entry, f"{prefix}{name}.{entry_name}.")


def marks_by_field(section: Any) -> dict[str, tuple[Any, ...]]:
    """Return the `Annotated` metadata of each field of a config class, except `derived`, which is not a setting."""
    return {name: getattr(hint, "__metadata__", ()) for name, hint in hints(section).items() if name != "derived"}


@functools.cache
def is_operational(key: str) -> bool:
    """Whether a setting is marked RESUMABLE or LABEL, itself or by its section, and so not part of a run's identity.

    Such a setting says only where a run executes, how its work is split, what is logged or what the run is called.
    """
    section: Any = RunConfig
    for name in key.split("."):
        if not dataclasses.is_dataclass(section) or name not in hints(section):
            return False
        hint = hints(section)[name]
        if any(mark in (RESUMABLE, LABEL) for mark in getattr(hint, "__metadata__", ())):
            return True
        section = bare(hint)
    return False


def keys_marked(role: Role, section: Any = RunConfig, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of the settings, and of whole sections, whose `Annotated` metadata holds this `Role`.

    A role says what a value stands for or when it may change, such as Role.FILE or Role.RESUMABLE.
    """
    for name, marks in marks_by_field(section).items():
        if role in marks:
            yield prefix + name
        elif dataclasses.is_dataclass(inner := bare(hints(section)[name])):
            yield from keys_marked(role, inner, f"{prefix}{name}.")


@functools.cache
def tuning_hints() -> dict[str, Any]:
    """The type annotation of each setting that is marked TUNING, by its key."""
    return {one.key: one.hint for one in settings_of(RunConfig()) if TUNING in one.marks}


@functools.cache
def _docstrings(cls: type) -> dict[str, str]:
    """Return each field's help string by field name. Python does not keep these, so they are read from the source."""
    found = {}
    for base in reversed(cls.__mro__[:-1]):
        definition = ast.parse(inspect.getsource(base)).body[0]
        assert isinstance(definition, ast.ClassDef)
        for first, second in itertools.pairwise(definition.body):
            if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr):
                found[ast.unparse(first.target)] = ast.literal_eval(second.value)
    return found
