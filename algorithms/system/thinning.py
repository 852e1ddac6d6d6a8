"""Choose which old checkpoints to keep, so that the history is denser towards the present."""

from collections.abc import Container, Sequence


def steps_to_discard(steps: Sequence[int], protected: Container[int | None], history: int) -> list[int]:
    """Return those of the ascending checkpoint `steps` that must go, so that only `history` unprotected ones stay.

    The next to go is always the one that leaves the smallest gap for its age. The last step must be protected.
    """
    kept = [0, *steps]

    def gap_for_its_age(at: int) -> float:
        return (kept[at + 1] - kept[at - 1]) / (kept[-1] - kept[at])

    while len(loose := [at for at in range(1, len(kept)) if kept[at] not in protected]) > history:
        del kept[min(loose, key=gap_for_its_age)]
    return [step for step in steps if step not in kept]
