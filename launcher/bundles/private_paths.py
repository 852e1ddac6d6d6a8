"""Keep the paths of the user's own folders, and their secrets, out of a bundle."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launcher.bundles.archive import HOME
from launcher.runs import LEFT_OUT_OF_A_BUNDLE
from rewards.errors import InputError
from rewards.secrets import redacted, secrets_in_environment

LEFT_OUT = HOME / LEFT_OUT_OF_A_BUNDLE  # stands in for a private folder
NOBODYS = (str(HOME), "/bin", "/dev", "/etc", "/usr")
TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".py", ".sh", ".js", ".jinja")


class PrivatePaths:
    """Finds and hides the paths of the user's home folder, and of the folders that a run has worked in."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = list(folders)
        own = {str(folder) for folder in self.folders if len(folder.parts) > 2}  # /tmp says nothing about anyone
        own |= {str(Path.home())} - {"/"}
        longest_first = "|".join(map(re.escape, sorted(own, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?<![\w.-])(?:{longest_first})(?![\w-])")

    def with_those_in(self, values: Iterable[Any]) -> "PrivatePaths":
        """These private paths, and each absolute path among settings' `values` that is not the system's own."""
        texts = (item for value in values for item in (value if isinstance(value, list) else [value]))
        paths = [Path(text) for text in texts if isinstance(text, str) and re.fullmatch(r"/[\w.-]+/\S+", text)]
        own = [path for path in paths if not any(map(path.is_relative_to, NOBODYS))]
        return PrivatePaths([*self.folders, *own])

    def occur_in(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    def hidden(self, text: str) -> str:
        return self._pattern.sub(str(LEFT_OUT), text)

    def refuse_leaks(self, folder: Path, *, allows_paths: bool) -> None:
        """Raise InputError if a text file in this folder holds a secret of the environment's, or a private path."""
        secrets = secrets_in_environment()
        for file in sorted(file for file in folder.rglob("*") if file.suffix in TEXT_SUFFIXES):
            with file.open(encoding="utf-8", errors="replace") as lines:
                for number, line in enumerate(lines, 1):
                    if redacted(line, secrets) != line:
                        raise InputError(
                            f"The run's {file.name} holds one of your tokens or keys in line {number}, so it is not "
                            "bundled. Remove the secret from your code or data, and launch the run again."
                        )
                    if not allows_paths and (found := self._pattern.search(line)):
                        raise InputError(
                            f"The run's {file.name} holds the private path {found[0]} in line {number}, and no file "
                            "that it names is bundled. To hand it over all the same, add --force."
                        )
