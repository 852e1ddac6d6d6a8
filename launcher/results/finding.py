"""What a diagnosis says of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One observation about a run's health, with its evidence and, for a problem, advice on what to try."""

    label: str  # a few words for a table cell
    evidence: str
    advice: str | None = None  # None for good news

    def __str__(self) -> str:
        return f"{self.evidence} {self.advice or ''}".strip()


ROSE = "reward rose"
COLLAPSED = "reward collapsed"
HELD_OUT_FELL = "held-out reward fell"
