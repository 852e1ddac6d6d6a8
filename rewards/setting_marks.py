"""Marks that say how a setting counts toward a run's identity. They go in the `Annotated` metadata of its field.

A setting without a mark decides a run's result, and so is part of the run's identity. A mark on a section holds for
all of its settings.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Role(enum.Enum):
    """Marks how a config setting counts towards a run's identity, and whether it may change when the run resumes.

    The identity is what decides whether two launches are the same run.
    """

    FILE = "a file, a folder, a Hub name or a run: only its content counts, and a local path is made absolute"
    CODE = "an import path, or file.py:name, of which only the file's content and the name count"
    COMMAND = "a command line, of which the scripts count by their content, and the other words as they are"
    SELECTS_CONTENT = "it chooses or reads an input, so it counts only through that input's digest"
    RESUMABLE = "it says where work runs, how it is cut or what is logged, and may change between attempts"
    EXTENDABLE = "it is part of the identity, yet `launch resume` may change it"
    LABEL = "it names or files the run, and has no bearing on the result"
    ON_REQUEST = "a section of `reward` that is used only if a reward or an environment declares it"
    TUNING = "it changes a run's result, but not its data, memory or time, so a sweep over it is planned once"


FILE = Role.FILE
CODE = Role.CODE
COMMAND = Role.COMMAND
SELECTS_CONTENT = Role.SELECTS_CONTENT
RESUMABLE = Role.RESUMABLE
EXTENDABLE = Role.EXTENDABLE
LABEL = Role.LABEL
ON_REQUEST = Role.ON_REQUEST
TUNING = Role.TUNING


@dataclass(frozen=True)
class UsedIf:
    """Marks a setting that tells one run from another exactly if `test` holds for the run's whole config."""

    test: Callable[[Any], object]


@dataclass(frozen=True)
class Derived:
    """Marks a setting that the launcher works out when it plans a run, unless the command or a config file sets it.

    The field's default only stands in until then. `follows` are patterns of config keys: a run that is based on another
    and changes one of them has the value worked out again.
    """

    follows: tuple[str, ...]


@dataclass(frozen=True)
class Automatic:
    """Marks a setting whose default, `auto` or null, lets the launcher choose. The run stores what was chosen.

    `follows` are patterns of config keys: a run that is based on another and changes one of them gets a new choice.
    Without any, the choice follows the hardware, and is made anew each time the run is launched or resumed.
    """

    follows: tuple[str, ...] = ()
