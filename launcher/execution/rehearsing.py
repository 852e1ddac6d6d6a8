"""`launch plan --rehearse`: check a GPU job's memory by running its steps in a subprocess without a GPU."""

import os
import pickle
import subprocess
import tempfile
from pathlib import Path

from algorithms.config.auxiliary_models import auxiliary_models, frozen_models, trained_reward_models
from algorithms.config.job import ModelFiles
from algorithms.rehearsal.records import ANSWER, ORDER, Order, RehearsalResult
from launcher import ROOT
from launcher.execution.environment import python_command
from launcher.planning.plan import Plan
from launcher.planning.sizing.rehearsal import Rehearsal
from launcher.terminal import warn

WITHOUT_GPU_OR_NETWORK = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def rehearse(plan: Plan) -> Rehearsal:
    """Estimate a planned GPU job's memory by running its steps in a subprocess without a GPU (`--rehearse`).

    Returns the findings or why there are none, and what was not covered.
    """
    absent = auxiliary_models(plan.config).keys() - plan.sources.auxiliary.keys() - frozen_models(plan.config).keys()
    unseen = [f"the {role} model, whose files are out of reach" for role in sorted(absent)]
    if plan.workload.uses_vllm:
        unseen.append("vLLM, for which the plan's figure stands in")
    if plan.workload.tower:
        unseen.append("the vision tower's own activations, for which the plan's figure stands in")
    is_layer_by_layer = plan.workload.sharded and not (plan.workload.gathers or plan.workload.uses_vllm)
    if is_layer_by_layer:
        unseen.append("most of the traffic of generating, which gathers the model for each token")
    answer = _obstacle(plan) or _run(plan)
    if isinstance(answer, str):
        return Rehearsal(plan.workload, unseen, problem=answer)
    return Rehearsal(plan.workload, unseen, findings=answer)


def _run(plan: Plan) -> RehearsalResult | str:
    """Simulate the plan's GPU steps in a subprocess without a GPU, and return the result or why that failed."""
    warn(f"Rehearsing {plan.id}. A large model takes up to a minute or two.")
    with tempfile.TemporaryDirectory(prefix="rehearsal-") as scratch:
        Path(scratch, ORDER).write_bytes(pickle.dumps(_order(plan, Path(scratch))))
        done = subprocess.run(
            [*python_command(ROOT), "-m", "algorithms.rehearsal", scratch],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | WITHOUT_GPU_OR_NETWORK,
        )
        if not Path(scratch, ANSWER).exists():
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return f"its process ended with code {done.returncode} ({last:.200})"
        answer: RehearsalResult | str = pickle.loads(Path(scratch, ANSWER).read_bytes())
    return answer


def _obstacle(plan: Plan) -> str | None:
    """Return why `--rehearse` cannot simulate this plan's steps without a GPU, or None if it can."""
    config = plan.config
    work = plan.workload
    absent = set(trained_reward_models(config)) - plan.sources.auxiliary.keys()
    obstacles = {
        "it trains on CPUs, and a rehearsal plays a GPU, such as that of hardware=h100x1": not plan.placement.on_gpu,
        f"{config.algo.runner.name} chooses its own device": config.uses_stock_trl,
        "bitsandbytes cannot quantise weights that have no values": config.model.quantization,
        f"{plan.obstacle_to_sharing}, so transformers generates, which needs the tokens' values": (
            plan.obstacle_to_sharing and not work.uses_vllm
        ),
        f"the files of the {' and '.join(absent)} are out of reach": absent,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _order(plan: Plan, scratch: Path) -> Order:
    """Build the input of the `--rehearse` subprocess, which simulates the plan's steps without a GPU.

    For a model whose files are out of reach, a config that gives its shape is written into the folder `scratch`.
    """
    work = plan.workload
    model = plan.sources.model
    if model is None:
        work.model.config.save_pretrained(scratch / "model")
    # The folder of a model that another run trains shows only its shape, which is all that is read.
    auxiliary = {
        role: ModelFiles(str(source.folder), source.files().tokenizer, None)
        for role, source in plan.sources.auxiliary.items()
    }
    folder = str(model.folder if model else scratch / "model")
    for role in frozen_models(plan.config).keys() - auxiliary.keys():  # models whose files are out of reach
        shape = (role in work.auxiliary and work.auxiliary[role].scorer) or work.model
        shape.config.save_pretrained(scratch / role)
        auxiliary[role] = ModelFiles(str(scratch / role), folder, None)
    return Order(
        recipe=plan.config,
        sizes=work.sizes(plan.max_steps or 0),
        model_folder=folder,
        prompt_tokens=work.prompt,
        held_out=work.held_out,
        ranks=plan.placement.ranks,
        device_bytes=work.device_bytes - work.runtime_bytes,
        offload_optimizer=work.offloads,
        shards_weights=work.sharded,
        auxiliary_files=auxiliary,
        image_tokens=max(0, min(work.images.most_tokens, work.prompt - 2)),
        tower_bytes=work.tower.passing_bytes if work.tower else 0,
        kept_tower_bytes=work.tower.training_bytes(1, work.checkpoints) if work.tower else 0,
    )
