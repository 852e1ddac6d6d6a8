"""Load all that a rank needs for a job: its data, its models, its rewards and its engine."""

import contextlib
from collections.abc import Callable, Iterator

from algorithms.config.auxiliary_models import REWARD_MODELS
from algorithms.config.job import Job
from algorithms.data.prompt_stream import PromptStream
from algorithms.data.stored import Splits
from algorithms.evaluation.evaluator import Evaluator
from algorithms.images.store import IMAGES, ImageStore
from algorithms.models.actor import Actor
from algorithms.models.kernels import prepare_gpu
from algorithms.models.parent_weights import inherit
from algorithms.reward_models.loading import load_reward_models
from algorithms.rollout.ahead import AheadSampler
from algorithms.rollout.batches import BatchSampler
from algorithms.rollout.scoring import Scorer
from algorithms.rollout.source import RolloutSource
from algorithms.runtime.parts import Parts
from algorithms.runtime.process import Runtime
from algorithms.runtime.tasks import Tasks, create_tasks
from algorithms.system import slow_paths
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from algorithms.system.main_thread import MainThread


@contextlib.contextmanager
def load_runtime(
    job: Job, ranks: DistributedContext, control: Control, parts: Parts, make_tasks: Callable[..., Tasks] = create_tasks
) -> Iterator[Runtime]:
    """Load this rank's models, data, rewards and generation engine, and close the engine when the block ends.

    Every rank calls this. `parts` has the constructors of the engine, the optimiser and the like.
    """
    if ranks.is_main:
        slow_paths.forget_slow_paths(job.folder)
    ranks.barrier()
    with slow_paths.recorded_in(job.folder):
        yield from _load(job, ranks, control, parts, make_tasks)


def _load(
    job: Job, ranks: DistributedContext, control: Control, parts: Parts, make_tasks: Callable[..., Tasks]
) -> Iterator[Runtime]:
    """Yield the loaded runtime once, and then close its engine."""
    recipe = job.recipe
    needs = recipe.algo.needs
    prepare_gpu(ranks.device, recipe.model.dtype)
    data = Splits.read(job.examples_file)
    longest_prompt = max(data.statistics.longest_prompt, job.sizes.prompt_tokens)
    _fetch_parents_weights(job, ranks, control)
    actor = Actor.load(
        recipe,
        job.model_files,
        ranks.device,
        trial_ids=data.everything[0].prompt_ids,
        max_length=longest_prompt + recipe.longest_completion(longest_prompt),
        sharded=job.shards_weights,
        critic=needs.critic,
        max_pass_tokens=job.sizes.micro_batch_tokens,
        images=ImageStore(job.folder / IMAGES, (job.examples_file.with_name(IMAGES),)),
        image_encoder=parts.image_encoder,
    )
    may_drop_a_step = not recipe.uses_stock_trl  # TRL's trainers cannot be stopped in the middle of one
    on_progress = control.stop_if_asked if may_drop_a_step else control.heartbeat
    examples = data.train or data.everything
    reward_models = load_reward_models(
        recipe, job.auxiliary_files, data.corpora, examples, ranks.device, on_progress, parts.builtin_engine
    )
    tasks = make_tasks(
        actor, data, reward_models, longest_prompt, lambda: may_drop_a_step and bool(control.stop_reason)
    )
    passes = parts.passes(ranks, control, job.sizes.micro_batch_tokens)
    mixture = recipe.dataset.weighted(data.statistics.parts)
    stream = PromptStream(recipe.seed, len(tasks.training), mixture, needs.settled_prompt_weight)
    is_ahead = bool(recipe.rollout.max_staleness)
    has_reward_model = not REWARD_MODELS.keys().isdisjoint(job.auxiliary_files)
    with contextlib.closing(parts.start_engine(actor, job, ranks, control)) as engine:
        source = RolloutSource(engine, Scorer(actor.policy, ranks, control, MainThread() if is_ahead else None))
        sampler_class = AheadSampler if is_ahead and job.sizes.engine == "vllm" else BatchSampler
        yield Runtime(
            job=job,
            ranks=ranks,
            control=control,
            parts=parts,
            actors={None: actor} | {role: reward_models[role].actor for role in needs.trained_roles},
            passes=passes,
            sampler=sampler_class(recipe, source, tasks.training, stream, needs.sampling_rounds),
            evaluators={
                name: Evaluator(prompts, config, recipe.seed, source, passes)
                for name, (prompts, config) in tasks.held_out.items()
            },
            statistics=data.statistics,
            rewards_use_the_device=has_reward_model or any(task.rubric.signals for task in tasks.training.tasks),
        )


def _fetch_parents_weights(job: Job, ranks: DistributedContext, control: Control) -> None:
    """Have the main rank write out each model that comes from another run or from adapters, and wait for it."""
    model = job.recipe.model
    for files in (job.model_files, *job.auxiliary_files.values()):
        settings = model if files is job.model_files else model.for_an_auxiliary_model
        if ranks.is_main:
            inherit(files, settings.trust_remote_code)
        control.heartbeat()
    ranks.barrier()
