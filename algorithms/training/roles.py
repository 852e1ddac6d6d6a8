"""The models that a run trains: the policy, and in a game perhaps the other player."""

from pathlib import Path

from algorithms.algorithm import Algorithm
from algorithms.models.reference import load_reference
from algorithms.training.learner import create_learner
from algorithms.training.session import Session
from algorithms.training.update import Updater


def create_updaters(algorithm: Algorithm, session: Session) -> list[Updater]:
    """The policy's comes first."""
    job, updaters = session.job, []
    for role, player in session.players.items():
        session.control.beat()
        learner = create_learner(player.policy, job, session.ranks)
        session.control.beat()
        reference = load_reference(player, job.helper_files.get(f"{role}_reference" if role else "reference"))
        updaters.append(Updater(algorithm, learner, reference, job.recipe, session.passes, role))
    return updaters


def save_learners(updaters: list[Updater], checkpoint: Path) -> None:
    for updater in updaters:
        folder = checkpoint / (updater.role or "")
        folder.mkdir(exist_ok=True)
        updater.learner.save(folder)


def load_learners(updaters: list[Updater], checkpoint: Path) -> None:
    for updater in updaters:
        updater.learner.load(checkpoint / (updater.role or ""))
