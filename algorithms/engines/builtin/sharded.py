"""Generate with a policy whose weights are sharded among the ranks (ZeRO-3)."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager

from algorithms.engines.builtin.engine import BuiltinEngine
from algorithms.engines.engine import Generation, Sampling
from algorithms.model_input import ModelInput
from algorithms.models.sharding import gathered, in_lockstep
from algorithms.system.distributed import DistributedContext


class ShardedEngine:
    """The built-in engine under ZeRO-3, where every rank must help to put the weights together, even an idle one."""

    def __init__(self, engine: BuiltinEngine, ranks: DistributedContext, *, gathers: bool) -> None:
        """With `gathers`, each rank holds the whole model while it generates.

        Otherwise the ranks gather every layer again for every token, which is many times slower.
        """
        self.engine = engine
        self.ranks = ranks
        self.gathers = gathers
        engine.decoder.is_ours &= gathers  # our decoder reads all layers' weights at once

    @contextlib.contextmanager
    def serving(self, episodes: int, policy_version: int | None, on_progress: Callable[[], None]) -> Iterator[None]:
        with self._readable_weights(), self.engine.serving(episodes, policy_version, on_progress):
            yield

    def submit(self, model_input: ModelInput, sampling: Sampling, episode: int) -> Future[Generation]:
        return self.engine.submit(model_input, sampling, episode)

    def release(self, episode: int) -> None:
        self.engine.release(episode)

    def advance(self) -> bool:
        return self.engine.advance()

    def close(self) -> None:
        self.engine.close()

    def _readable_weights(self) -> AbstractContextManager[None]:
        """A block in which this rank may run any number of forward passes under ZeRO-3, whatever the others do.

        Either the whole model is gathered, or ranks that are done run dummy passes until all are.
        """
        policy = self.engine.policy
        policy.before_a_pass()  # while the ranks are still in step
        if self.gathers:
            return gathered(policy.parameters())
        return in_lockstep(policy.language_model.get_decoder(), lambda: policy.run_through([0]), self.ranks)
