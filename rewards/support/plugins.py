"""Find the function or class that a setting names: `package.module.name`, or `file.py:name` for a user's own."""

import functools
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rewards.support.errors import InputError, describe, suggest
from rewards.support.files import digest

frozen_copies: dict[Path, Path] = {}
"""Filled in by a job: for each of the user's files, the copy made at submission, which runs in its place."""


def source_file(target: str) -> Path | None:
    """The file of a `file.py:name` target, or None for an import path."""
    file = target.rpartition(":")[0]
    return Path(file).expanduser().absolute() if file.endswith(".py") else None


def short_name(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[2]


def load(target: str) -> Any:
    file = source_file(target)
    if file is None:
        if target.endswith(".py"):
            raise InputError(f"{target} names a file but nothing in it. Write {target}:NAME.")
        try:
            return pkgutil.resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Cannot import {target} ({error}). For your own code, write file.py:name.") from error
    module, name = run_file(file), short_name(target)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{file} defines no {name}. {suggest(name, defined) if defined else 'Add it.'}")
    return getattr(module, name)


@functools.cache
def run_file(file: Path) -> ModuleType:
    source = frozen_copies.get(file, file)
    if not source.is_file():
        raise InputError(f"{file} does not exist. Give the path of your Python file, as file.py:name.")
    # A name of its own, because users call their file rewards.py too.
    module = ModuleType(f"user_{file.stem}_{digest(file)[:8]}")
    module.__file__ = str(file)  # data files beside the original stay within reach
    sys.modules[module.__name__] = module
    sys.path.append(str(source.parent))  # last, so that its neighbours import but shadow nothing
    if source != file:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FrozenNeighbours(file.parent, source.parent))
    try:
        exec(compile(source.read_bytes(), source, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{file} fails when it is imported: {describe(error)}") from error
    return module


@dataclass
class _FrozenNeighbours:
    """Imports a frozen module from its copy even if the original folder is on the path, as scripts often put it."""

    original: Path
    copy: Path

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Modules inside a package come here too: one without __init__.py looks its folders up anew each time."""
        frozen = self.copy.joinpath(*name.split("."))
        if not (frozen.is_dir() or frozen.with_suffix(".py").exists()):
            return None
        folders = [Path(folder).resolve() for folder in (sys.path if path is None else path)]
        original = self.original / frozen.parent.relative_to(self.copy)
        return PathFinder.find_spec(name, [str(frozen.parent if f == original else f) for f in folders])
