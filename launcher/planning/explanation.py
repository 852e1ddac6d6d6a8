"""Describe a plan to the user, as text or as JSON."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from algorithms.config.job import Recipe
from algorithms.data.examples import as_plain_text
from launcher.config.derivation import as_stored
from launcher.config.schema import value_at
from launcher.planning.packs.alternatives import alternatives_of
from launcher.planning.plan import Plan
from launcher.planning.preview import Preview
from launcher.planning.slurm.placement import GB
from launcher.terminal import amount, as_overrides

PROMPT_LINES = 14
EARLIER_RUNS = 10
SHOWN_ELSEWHERE = ("hardware.executor", "model.dtype", "model.vision", "rollout.engine")


def as_json(plan: Plan) -> dict[str, Any]:
    """The plan as a dictionary that can be written as JSON."""
    work = plan.workload
    return {
        "id": plan.id,
        "config": as_stored(plan.config),
        "earlier_run": plan.notes.earlier_run,
        "shares_prompts": plan.obstacle_to_sharing is None,
        "config_files": list(map(str, _config_files([plan]))),
        "point": plan.point.name,
        "memory": {
            "total_gb": round(work.total / GB, 4),
            "items": {name: round(size / GB, 4) for name, size in work.items.items()},
            "host_gb": round(work.host_bytes / GB, 4),
            "measured_gb": plan.forecast.measured_gb,
        },
        "time": plan.forecast.as_json() | {"billed_gpu_hours": plan.billed_gpu_hours},
        "runs_per_job": plan.pack.slots if plan.pack else 1,
        "examples": list(map(_example_as_json, plan.previews)),
        "warnings": plan.notes.warnings + plan.notes.blockers,
        "blockers": plan.notes.blockers,
        "deferred": plan.notes.deferred,
        "images": asdict(plan.data.splits.statistics.images) if plan.data else None,
        "max_steps": plan.max_steps,
        "micro_batch_tokens": work.micro_batch_tokens,
        "generation_batch": work.generation_batch,
        "gradient_checkpointing": work.checkpoints,
        "engine": work.engine,
        "server_split": plan.server_split,
        "zero_stage": work.zero_stage,
        "precision": work.precision,
        "ranks": plan.placement.ranks,
        "checkpoint_gb": round(work.host_and_disk.checkpoint_bytes / GB, 4),
        "history_checkpoints": plan.history,
        "branch": plan.branch_point and asdict(plan.branch_point.branch) | {"changes": plan.branch_point.changes},
        "disk_gb": round(plan.disk_bytes / GB, 4),
        "slurm": plan.request and plan.request.flags,
    } | ({"rehearsal": plan.rehearsal.as_json()} if plan.rehearsal else {})


def all_as_json(plans: Sequence[Plan]) -> list[dict[str, Any]]:
    """Each of a command's plans as a dictionary, with the other shapes of hardware for all of them together."""
    shapes = {name: one._asdict() for name, one in alternatives_of(plans).items()}
    return [as_json(plan) | {"shapes": shapes} for plan in plans]


def _example_as_json(row: Preview) -> dict[str, Any]:
    trained = {"trained": [text for is_learnt, text in row.turns if is_learnt]} if row.turns else {}
    return {"prompt": row.prompt, "target": row.target} | trained | ({"part": row.part} if row.part else {})


def explain(plans: Sequence[Plan], search: Sequence[str] = ()) -> str:
    """Describe the plans as text: the first in full, then a line for each point of a sweep.

    `search` holds the lines that describe a search among the points. If given, they replace the list of points.
    """
    first = plans[0]
    example = _first_example(first)
    sections = {
        "Run": [f"{first.id}  {first.config.name or first.point.label}"],
        "Branch": _branch(first),
        "Config": map(str, _config_files(plans)),
        "Model": _model(first),
        "Data": _data(first),
        "Prompt": _prompts(first),
        "Target": _target(example),
        "Rejected": _quoted(example.rejected),
        "Env": first.env_trial.lines if first.env_trial else [],
        "Reward": _reward(first),
        "Eval": _evaluation(first),
        "Batch": _batch(first) if first.config.trains else [],
        "Derived": _derived(first),
        "Engine": [] if first.config.uses_stock_trl else _engine(first),
        "Hardware": _hardware(first),
        "Memory": _memory(first),
        "Rehearsal": first.rehearsal.lines() if first.rehearsal else [],
        "Time": _time(first),
        "Shapes": _shapes(plans),
        "Disk": _disk(first) if first.config.trains else [],
        "Sweep": [] if search else _points(plans),
        "Search": search,
        "Earlier": [plan.notes.earlier_run for plan in plans if plan.notes.earlier_run][:EARLIER_RUNS],
        "Deferred": dict.fromkeys(note for plan in plans for note in plan.notes.deferred),
        "Warning": dict.fromkeys([*(note for plan in plans for note in plan.notes.warnings), *_sweep_disk(plans)]),
        "Not ready": dict.fromkeys(note for plan in plans for note in plan.notes.blockers),
    }
    blocks = {title: "\n".join(lines) for title, lines in sections.items()}
    return "\n".join(f"{title:<10}{textwrap.indent(text, ' ' * 10)[10:]}" for title, text in blocks.items() if text)


def _config_files(plans: Sequence[Plan]) -> list[Path]:
    return [*dict.fromkeys(file for plan in plans for file in plan.point.files[0])]


def _branch(plan: Plan) -> Iterator[str]:
    if point := plan.branch_point:
        yield f"from step {point.step:,} of run {point.branch.parent}, with its optimiser, reference and record"
        yield from point.changes or ["nothing is changed"]


def _count(number: int) -> str:
    """A count to three digits with a suffix, such as 1.54B or 135M."""
    number = int(float(f"{number:.3g}"))  # rounded first, so that 999.9M is 1B
    unit, name = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (0, "")) if number >= pair[0])
    return f"{number / (unit or 1):.3g}{name}"


def _model(plan: Plan) -> Iterator[str]:
    settings = plan.config.model
    model = plan.workload.model
    source = plan.sources.model
    commit = f" at {source.commit[:8]}" if source and source.commit else ""
    precision = ", ".join(filter(None, [plan.workload.precision, settings.quantization]))
    trained = f"LoRA r {settings.lora.r} trains {_count(model.trained)}" if settings.lora.r else "all trained"
    if not plan.config.trains:
        trained = "only evaluated"
    base = f", adapters of {source.base.name}" if source and source.base and not source.from_run else ""
    yield f"{settings.path}{commit}{base}"
    critic = ", and a value head" if plan.config.algo.needs.critic else ""
    yield f"{_count(model.parameters)} parameters in {precision}; {trained}{critic}"
    if model.tower and settings.sees:
        yield f"the vision tower, of {_count(model.tower.parameters)}, is {settings.vision}"
    if model.recurrent_layers:
        yield f"{model.recurrent_layers} of its {model.layers} layers are recurrent"
    if model.expert_layers:
        yield f"{len(model.expert_layers)} layers of {model.experts} experts, {model.active_experts} for each token"
    yield from (f"{name}: {one.description}" for name, one in plan.workload.auxiliary.items())


def _data(plan: Plan) -> Iterator[str]:
    if plan.data is None:
        yield f"{plan.config.dataset.path}, not read"
        return
    splits = plan.data.splits
    if splits.train:
        yield f"{len(splits.train):,} prompts to train on, {len(splits.held_out):,} held out"
    else:
        named = plan.config.dataset.eval_path or plan.config.dataset.eval_split
        hint = "" if named else "; dataset.eval_split or eval_path names others"
        yield f"{len(splits.held_out):,} held-out prompts{hint}"
    statistics = splits.statistics
    mixture = plan.config.dataset.weighted(statistics.parts)
    shares = [weight for _, weight in mixture] or list(statistics.parts.values())
    for (name, size), share in zip(statistics.parts.items(), shares, strict=True):
        if name and size:
            yield f"{name}: {size:,} of them, {share / sum(shares):.0%} of draws"
    if statistics.longest_prompt:
        least = statistics.lengths[0][0]
        note = ", before a reset or an agent adds to them" if plan.config.envs_write_prompts else ""
        yield f"prompt tokens: {least} least, {statistics.median_prompt} median, {statistics.longest_prompt} most{note}"
    if (images := statistics.images).count:
        yield (
            f"{images.count:,} images in {images.examples:,} rows, of {images.tokens / images.count:,.0f} tokens on "
            f"average and {images.largest:,} at most, which the prompt tokens include"
        )


def _first_example(plan: Plan) -> Preview:
    """The first example as text, to show in the plan.

    Without a tokenizer it is the plain prompt, and without data it is empty.
    """
    if plan.previews or plan.data is None:
        return next(iter(plan.previews), Preview(""))
    return Preview(as_plain_text(plan.data.splits.everything[0].prompt))


def _prompts(plan: Plan) -> Iterator[str]:
    """The first prompt as the model reads it, or that of each part of a mixture."""
    for example in [one for one in plan.previews if one.part] or [_first_example(plan)]:
        if example.part:
            yield f"{example.part}:"
        yield from _quoted(example.prompt)


def _target(example: Preview) -> list[str]:
    lines = [line for is_learnt, text in example.turns for line in _quoted(text, "|" if is_learnt else ":")]
    return [*lines, "lines after a colon are read, and not learnt"] if lines else _quoted(example.target)


def _quoted(text: str | None, mark: str = "|") -> list[str]:
    """The lines of a text, each after `mark`. Long lines are cut, and so is the middle of a long text."""
    lines = (text or "").splitlines()
    if len(lines) > PROMPT_LINES + 5:
        lines[PROMPT_LINES:-4] = [f"[{len(lines) - PROMPT_LINES - 4} more lines]"]
    return [f"{mark} {line if len(line) < 300 else line[:300] + ' [...]'}" for line in lines]


def _reward(plan: Plan) -> Iterator[str]:
    if components := plan.config.reward.all_components():
        terms = []
        for name, part in components.items():
            datasets = f" (on {', '.join(part.datasets)})" if part.datasets else ""
            terms.append(f"{part.weight:g} {name}{datasets}")
        line = " + ".join(terms)
        needs = plan.config.algo.needs
        if needs.supervised:
            line += ", only in evaluation"
        if not needs.rewards:
            line += ", only logged and evaluated"
        yield line
        yield plan.reward_check.summary if plan.reward_check else "not tried yet"


def _evaluation(plan: Plan) -> Iterator[str]:
    config = plan.config
    settings = config.eval
    if config.train.evaluates:
        for name, recipe in config.evaluations.items():
            if rows := plan.workload.held_out_sets.get(name, 0 if settings.sets else 1):
                label = f"{name}: " if name else ""
                size = f"{rows:,} prompts; " if name and plan.data else ""
                yield label + size + _measuring(recipe)
        if settings.limits:
            yield "stops if " + " or ".join(f"{name} is over {limit:g}" for name, limit in settings.limits.items())
        if settings.best:
            yield "best checkpoint by " + " + ".join(f"{weight:g} {name}" for name, weight in settings.best.items())


def _measuring(recipe: Recipe) -> str:
    """One line on how a held-out set is decoded and what is measured on it, such as `greedy; reward, pass@1`."""
    settings = recipe.eval
    how = f"{settings.num_samples} at temperature {settings.temperature:g}" if settings.temperature else "greedy"
    measured = ["reward"] if recipe.reward.all_components() else []
    measured += settings.metrics
    measured += [f"pass@{k}" for k in settings.ks]
    return f"{how}; {', '.join(measured)}" + (f"; by {settings.group_by}" if settings.group_by else "")


def _counted(number: int, noun: str, ending: str = "s") -> str:
    """A number and its noun, which gets the plural ending if the number is over 1."""
    return f"{number} {noun}{ending if number > 1 else ''}"


def _batch(plan: Plan) -> Iterator[str]:
    config = plan.config
    work = plan.workload
    prompts = config.train.prompts_per_step
    completions = config.completions_per_step
    updates = config.updates_per_step
    if config.is_supervised:
        yield f"{prompts} rows a step"
    else:
        longest = max(part.rollout.room_after(1) for part in config.parts.values())
        yield (
            f"{prompts} prompts x {config.algo.num_generations} completions = {completions} a step, "
            f"of up to {longest} tokens; {_counted(updates, 'update')} a step"
        )
    if plan.data and plan.max_steps:
        epochs = config.epochs_after(plan.max_steps, len(plan.data.splits.train))
        yield f"{plan.max_steps:,} steps, {amount(epochs)} epochs"
    else:
        yield f"{plan.max_steps} steps" if plan.max_steps else f"{config.train.num_train_epochs:g} epochs"
    if rounds := config.algo.needs.sampling_rounds:
        ending = "" if config.train.max_steps else "; they count towards the epochs, so the run may take fewer steps"
        yield f"zero-variance groups are replaced by more prompts, in up to {rounds} rounds a step{ending}"
    yield f"gradient checkpointing is {'on' if work.checkpoints else 'off'}"
    if config.is_supervised:
        yield f"micro-batches of up to {work.micro_batch_tokens:,} tokens"
        return
    at_once = min(work.generation_batch, work.completions_per_rank)
    passes = math.ceil(work.completions_per_rank / work.micro_batch_size)
    yield (
        f"per rank: {work.completions_per_rank} completions, generated {at_once} at a time, "
        f"trained in {_counted(passes, 'micro-batch', 'es')} of up to {work.micro_batch_tokens:,} tokens"
    )
    obstacle = plan.obstacle_to_sharing
    yield f"ordinary batches, because {obstacle}" if obstacle else "each prompt runs once for all its completions"


def _derived(plan: Plan) -> Iterator[str]:
    for key, reason in plan.config.derived.items():
        if key not in SHOWN_ELSEWHERE:
            yield f"{key}={value_at(plan.config, key)}: {reason}"


def _engine(plan: Plan) -> Iterator[str]:
    work = plan.workload
    rollout = plan.config.rollout
    placement = plan.placement
    if not work.uses_vllm:
        yield f"built in, because {work.reason_against_vllm}"
    elif work.colocates:
        asleep = ", asleep while training" if work.vllm_sleeps else ""
        yield f"vLLM, in {work.vllm_bytes / GB:.0f} GB of each rank's device{asleep}"
    else:
        gpus = f"{rollout.vllm.server_gpus} of each node's {placement.gpus_per_node} GPUs"
        staleness = rollout.max_staleness
        ahead = f", up to {_counted(staleness, 'step')} ahead of the trainer" if staleness else ""
        yield f"vLLM, as a server on {gpus if placement.on_gpu else 'the CPUs'}{ahead}"
    if work.uses_vllm and work.model.expert_layers:
        yield "the update replays its choices of experts"
    if plan.server_split:
        yield plan.server_split


def _hardware(plan: Plan) -> Iterator[str]:
    placement = plan.placement
    ranks = _counted(placement.ranks_per_node, "GPU rank" if placement.on_gpu else "CPU rank")
    where = "this machine" if plan.request is None else f"SLURM, {_counted(placement.nodes, 'node')}"
    yield f"{where} x {ranks}" + (f", DeepSpeed ZeRO-{plan.workload.zero_stage}" if plan.workload.zero else "")
    if plan.pack:
        yield str(plan.pack)
    if plan.request:
        yield f"sbatch {plan.request}"
        yield from plan.request.setup
    if plan.config.hardware.wrapper:
        yield f"each rank under: {plan.config.hardware.wrapper}"


def _memory(plan: Plan) -> Iterator[str]:
    work = plan.workload
    available = plan.placement.device_bytes
    device = "GPU" if plan.placement.on_gpu else "process"
    yield f"{work.total / GB:.1f} GB per {device}" + (f", of {available / GB:.0f} GB" if available else "")
    for name, size in sorted(work.items.items(), key=lambda item: -item[1]):
        yield f"{size / GB:7.2f}  {name}"
    if measured := plan.forecast.memory_line:
        yield measured
    yield f"host: {work.host_bytes / GB:.1f} GB per node"


def _time(plan: Plan) -> Iterator[str]:
    yield from plan.forecast.lines()
    if (billed := plan.billed_gpu_hours) and billed > 1.01 * (plan.forecast.gpu_hours or 0):
        yield f"{amount(billed)} GPU-hours are billed, since its job also holds GPUs that stay idle"


def _shapes(plans: Sequence[Plan]) -> Iterator[str]:
    """The bill and the time of the command's runs on their hardware, and on the cheapest and the quickest."""
    found = alternatives_of(plans)
    for name, one in found.items():
        if name == "asked":
            yield f"as asked: {one}"
        else:
            yield f"{name}: {one}, with {' '.join(one.overrides)}" if one.overrides else f"{name}: as asked"


def _disk(plan: Plan) -> Iterator[str]:
    checkpoint_bytes = plan.workload.host_and_disk.checkpoint_bytes
    yield (
        f"{checkpoint_bytes / GB:.2f} GB a checkpoint, {plan.logged_bytes / GB:.2f} GB of logged completions, "
        f"and {plan.disk_bytes / GB:.2f} GB at most, of {plan.free_disk / GB:.0f} GB free in {plan.config.runs_dir}"
    )
    train = plan.config.train
    kept = f"keeps the last {_counted(train.newest_checkpoints, 'checkpoint')}"
    if train.save_total_limit:
        yield kept
    elif plan.history:
        yield f"{kept}, and a history of up to {plan.history} within {train.history_disk_share:.0%} of the free disk"
    else:
        yield f"{kept}; no older one fits into train.history_disk_share={train.history_disk_share:g}, or into 100 GB"


def _points(plans: Sequence[Plan]) -> Iterator[str]:
    if len(plans) > 1:
        yield f"{len(plans):,} points; the first is shown above"
        if gpu_hours := sum(plan.billed_gpu_hours or 0 for plan in plans):
            yield f"{gpu_hours:,.1f} GPU-hours together"
        for plan in plans[:50]:
            peak = plan.rehearsal and plan.rehearsal.peak_gb
            rehearsed = ""
            if plan.rehearsal:
                rehearsed = f", rehearsed {peak:.1f}" if peak else ", not rehearsed"
            named = f"{plan.point.name}: " if plan.point.name else ""
            yield f"{plan.id}  {plan.workload.total / GB:5.1f} GB{rehearsed}  {named}{as_overrides(plan.point.swept)}"
        if len(plans) > 50:
            yield f"and {len(plans) - 50:,} more"


def _sweep_disk(plans: Sequence[Plan]) -> Iterator[str]:
    """Yield a warning if a sweep's runs together may need more disk space than is free."""
    needed = sum(plan.disk_bytes for plan in plans)
    if len(plans) > 1 and needed > plans[0].free_disk:
        yield f"The sweep's checkpoints and logs may take {needed / GB:.0f} GB together, which is more than is free."
