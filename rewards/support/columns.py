"""Column names, whatever their case and spacing."""

import functools
import re
from collections.abc import Mapping
from typing import Any


@functools.lru_cache(maxsize=4096)
def normal(name: str) -> str:
    return re.sub(r"\s+", "_", name.strip().lower())


class Columns(dict[str, Any]):
    """`columns["Gold Answer"]` finds gold_answer, and the other way round."""

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if normal(key) == normal(name):
                return value
        raise KeyError(name)


def first_of(columns: Mapping[str, Any], names: tuple[str, ...], kind: Any = object) -> Any:
    """The first value of this kind in these columns, or None."""
    for name in map(normal, names):
        for key, value in columns.items():
            if value is not None and normal(key) == name and isinstance(value, kind):
                return value
    return None
