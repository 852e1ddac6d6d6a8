"""The parts of a trainer that touch the world, which a rehearsal or a test may replace with its own."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from algorithms.config.job import Job, Optimization
from algorithms.engines.builtin.engine import BuiltinEngine
from algorithms.engines.builtin.sharded import ShardedEngine
from algorithms.engines.engine import Engine
from algorithms.engines.vllm import start
from algorithms.engines.vllm.backend import Backend
from algorithms.engines.vllm.engine import VllmEngine
from algorithms.models.actor import Actor, EncoderMaker
from algorithms.models.policy import Policy
from algorithms.models.vision.encoder import ImageEncoder
from algorithms.system.checkpoints import Checkpoints
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from algorithms.training import learner
from algorithms.training.passes import Passes


@dataclass(frozen=True)
class Parts:
    """The constructors of a trainer's generation engines, optimiser, micro-batch runner and checkpoints.

    The defaults are the real ones. A run on a simulated GPU replaces them.
    """

    builtin_engine: Callable[..., BuiltinEngine] = BuiltinEngine
    start_vllm: Callable[[Actor, Job, DistributedContext, Control], Backend] = start.start_vllm
    create_learner: Callable[[Policy, Optimization, DistributedContext], learner.Learner] = learner.create_learner
    passes: Callable[[DistributedContext, Control, int], Passes] = Passes
    checkpoints: Callable[[Path, DistributedContext, Control, int, int, int], Checkpoints] = Checkpoints
    image_encoder: EncoderMaker = ImageEncoder
    background: Callable[[], Executor] = ThreadPoolExecutor  # for the early reference pass

    def start_engine(self, actor: Actor, job: Job, ranks: DistributedContext, control: Control) -> Engine:
        """Start the generation engine that samples from the policy: vLLM or the built-in one, as the job says."""
        sizes = job.sizes
        if sizes.engine == "vllm":
            return VllmEngine(self.start_vllm(actor, job, ranks, control), actor.policy.inputs.unsampled_ids)
        engine = self.builtin_engine(actor.policy, sizes.generation_batch, sizes.folds)
        return ShardedEngine(engine, ranks, gathers=sizes.gathers) if job.shards_weights else engine
