"""Carry out a job, with the runner that its algorithm's settings declare."""

from algorithms.config.job import Job
from algorithms.runtime.bookkeeper import Bookkeeper
from algorithms.runtime.loading import load_runtime
from algorithms.runtime.parts import Parts
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from rewards import plugins


def run(job: Job, ranks: DistributedContext, control: Control, parts: Parts | None = None) -> None:
    """Carry a job on from its last checkpoint to its end. If asked to stop, save and raise Stopped.

    After RolledBack, the job is to be run again in new processes.
    """
    algo = job.recipe.algo
    algorithm = plugins.load(algo._target_)(algo, **algo.args)
    with load_runtime(job, ranks, control, parts or Parts()) as runtime, Bookkeeper(runtime) as books:
        runtime.sampler.run(lambda: plugins.load(algo.runner.entry)(algorithm, books))


def evaluate(_: object, books: Bookkeeper) -> None:
    """The runner of `launch eval`: it takes no step, and evaluates the model that it starts from."""
    books.evaluate_if_due(save=lambda: None)
