"""Import a user's file as a module that other processes can import too, as multiprocessing's spawn does.

The module is named rewards.user_code.NAME, since users call their own file rewards.py too. Importing such a
name imports this module first, which then finds the file through an environment variable.
"""

import builtins
import importlib
import json
import os
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from rewards.disk_cache import digest

__path__: list[str] = []  # so that it may have submodules

OUR_PACKAGES = ("algorithms", "conf", "launcher", "rewards")
_NOT_THEIRS = {Path(sys.prefix), Path(os.__file__).parent, *(Path(__file__).parents[1] / name for name in OUR_PACKAGES)}

_folders: set[Path] = set()  # of the files that have been imported
_neighbours: set[str] = set()  # the names of the modules that those files have imported from their folders
_python_import = builtins.__import__


def import_file(file: Path, source: Path) -> ModuleType:
    """Import a user's file. `source` is what runs: the file itself, or a frozen copy of it."""
    return importlib.import_module(_registered("file", file, source))


def forget_imported_files() -> None:
    """Have the next import of a user's file, and of the modules that it brought in from its folder, read them anew."""
    for name in [name for name in sys.modules if name.startswith(f"{__name__}.") or name in _neighbours]:
        del sys.modules[name]
    _neighbours.clear()
    importlib.invalidate_caches()


def _registered(kind: str, file: Path, source: Path) -> str:
    """Give a user's file or folder a module name, and record it in the environment so child processes can import it.

    `source` is what runs: `file` itself, or the copy of it that was made at launch. Returns the module's full name.
    """
    name = f"{kind}_{digest([file, source])[:12]}"
    if _variable(name) not in os.environ:
        os.environ[_variable(name)] = json.dumps([str(file), str(source)])
    return f"{__name__}.{name}"


def place_of(error: BaseException) -> str:
    """The last line of a user's own code in this error's traceback, as " (reward.py line 3)", or else ""."""
    return _last_line_of_theirs(traceback.extract_tb(error.__traceback__))


def place_in_stack(frame: FrameType) -> str:
    """The innermost line of a user's own code on this running frame's stack, as " (reward.py line 3)", or else ""."""
    return _last_line_of_theirs(traceback.extract_stack(frame))


def _last_line_of_theirs(frames: Sequence[traceback.FrameSummary]) -> str:
    """The file and line of the last of these frames that is in a user's own code, in brackets. Empty if none is."""
    for frame in reversed(frames):
        if _users_folder_of(frame.filename):
            return f" ({Path(frame.filename).name} line {frame.lineno})"
    return ""


def _users_folder_of(filename: str) -> Path | None:
    """The user's folder whose own code this file is, if any. That folder may also hold their venv, or this checkout."""
    parents = Path(filename).parents
    if not _NOT_THEIRS.isdisjoint(parents):
        return None
    return next((folder for folder in parents if folder in _folders), None)


def _import_theirs_first(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    """Python's `__import__`, except that in a user's code their own rewards.py wins over this project's package."""
    if not level and name.partition(".")[0] in OUR_PACKAGES:
        folder = _users_folder_of(sys._getframe(1).f_code.co_filename)
        if folder and _has_module(folder, name):
            package = importlib.import_module(_registered("folder", folder, folder))
            return _python_import(name, vars(package), locals, fromlist, 1)
    return _python_import(name, globals, locals, fromlist, level)


def _has_module(folder: Path, name: str) -> bool:
    """Whether a user's folder has this module or package of its own. It may be this checkout, or a copy of it."""
    path = folder.joinpath(*name.split("."))
    is_a_checkout = (folder / "rewards" / Path(__file__).name).exists()
    return not is_a_checkout and (path.with_suffix(".py").is_file() or any(path.rglob("*.py")))


def _variable(name: str) -> str:
    return f"RL_LAUNCH_{name.upper()}"


class _Importer:
    """Finds and loads the modules under rewards.user_code, each of which is a user's file or folder."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if package != __name__ or _variable(last) not in os.environ:
            return None
        return ModuleSpec(name, self, is_package=last.startswith("folder_"))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, so that Python creates an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        file, source = map(Path, json.loads(os.environ[_variable(module.__name__.rpartition(".")[2])]))
        if hasattr(module, "__path__"):
            module.__path__.append(str(source))
            self._note_folder(source)
            return
        module.__file__ = str(file)  # data files beside the original stay within reach
        self._note_folder(source.parent)
        sys.path.append(str(source.parent))  # last, so that its neighbours import but shadow nothing
        if source != file:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _FrozenNeighbours(file.parent, source.parent))
        before = set(sys.modules)
        exec(compile(source.read_bytes(), source, "exec"), vars(module))
        for name in sys.modules.keys() - before:
            spec = getattr(sys.modules[name], "__spec__", None)
            if spec and spec.origin and _users_folder_of(spec.origin):
                _neighbours.add(name)

    def _note_folder(self, folder: Path) -> None:
        """Record that a folder holds a user's code.

        If it has a module named like one of rl-launch's packages, `__import__` is patched so that the user's code gets
        its own module.
        """
        _folders.add(folder)
        if any(_has_module(folder, name) for name in OUR_PACKAGES):
            builtins.__import__ = _import_theirs_first


@dataclass
class _FrozenNeighbours:
    """An import finder that loads a user's modules from the copy made at launch, and not from their original folder.

    That holds even if the original folder is on `sys.path`, where scripts often put it.
    """

    original: Path
    copy: Path

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Find a module in the copy of the user's folder that was made at launch, if the copy has it.

        Submodules come here too, as namespace packages need.
        """
        frozen = self.copy.joinpath(*name.split("."))
        if not (frozen.is_dir() or frozen.with_suffix(".py").exists()):
            return None
        folders = [Path(folder).resolve() for folder in (sys.path if path is None else path)]
        original = self.original / frozen.parent.relative_to(self.copy)
        return PathFinder.find_spec(name, [str(frozen.parent if f == original else f) for f in folders])


sys.meta_path.append(_Importer())
