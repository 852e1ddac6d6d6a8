"""How often something happens: every so many steps, every share of the run, or every so much time."""

import math
import re
from dataclasses import dataclass

_NUMBER = r"\d{1,15}(?:\.\d{1,15})?"
_DURATION = re.compile(
    rf"(?:(?P<d>{_NUMBER})d)?(?:(?P<h>{_NUMBER})h)?(?:(?P<m>{_NUMBER})m(?:in)?)?(?:(?P<s>{_NUMBER})s)?"
)
_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}

Every = int | float | str
"""An interval as the user writes it."""


def parse_duration(text: str) -> float | None:
    """The seconds in `90s`, `5m`, `1h30m` or `2d`. None for anything else."""
    match = _DURATION.fullmatch(text.replace(" ", "").lower())
    if not match or not match[0]:
        return None
    return sum(float(amount) * _SECONDS[unit] for unit, amount in match.groupdict().items() if amount)


@dataclass(frozen=True)
class Interval:
    steps: int = 0
    seconds: float = 0.0

    @classmethod
    def parse(cls, value: Every, max_steps: int) -> "Interval":
        text = str(value).strip()
        if (seconds := parse_duration(text)) is not None:
            return cls(seconds=seconds)
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            number = math.nan
        share = number / 100 if text.endswith("%") else number if number < 1 else None
        if share is not None and 0 <= share <= 1:
            return cls(steps=math.ceil(round(share * max_steps, 9)))
        if share is None and number.is_integer():
            return cls(steps=int(number))
        raise ValueError("write steps (500), a share of the run (0.1 or 10%), a time (5m), or 0 for never")

    def __bool__(self) -> bool:
        return bool(self.steps or self.seconds)

    def is_due(self, step: int, seconds_since_last: float = 0.0) -> bool:
        return step % self.steps == 0 if self.steps else 0 < self.seconds <= seconds_since_last
