"""Decide which runs of a sweep share allocations, and in which shape: `hardware.runs_per_job`."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from algorithms.system.run_folder import saved_step
from launcher import scheduler
from launcher.config.derivation import AUTO, with_derived
from launcher.planning.packs.shape import Pack
from launcher.planning.packs.sizing import Kind, estimated_hours, kinds_of, pack_of, possible_packs
from launcher.planning.plan import Plan
from launcher.planning.slurm.nodes import gpus_given, is_exclusive
from launcher.planning.slurm.request import check_request
from launcher.runs.parents import is_saved
from launcher.runs.status import statuses
from rewards.errors import InputError

SETTING = "hardware.runs_per_job"


def with_packs(plans: Sequence[Plan]) -> list[Plan]:
    """Return the plans of a command's runs, with those that are to share allocations planned anew for their part."""
    groups = defaultdict(list)
    for kind in kinds_of(_to_be_packed(plans)):
        awaited = [files for source in kind.first.sources.all if (files := source.from_run) and not is_saved(files)]
        groups[repr([kind.first.config.hardware, kind.first.placement, awaited])].append(kind)
    packed: dict[str, Plan] = {}
    for kinds in groups.values():
        if pack := choose_pack(kinds):
            packed |= {plan.id: in_pack(plan, pack) for kind in kinds for plan in kind.plans}
    return [packed.get(plan.id, plan) for plan in plans]


def _to_be_packed(plans: Sequence[Plan]) -> Sequence[Plan]:
    """The plans of the runs that will start. All, if one of those must get the shape that the same command gave it."""
    existing = [plan for plan in plans if plan.run]
    if len(plans) == 1 or not existing:
        return plans
    settled = set()
    for plan, status in zip(existing, statuses([plan.run for plan in existing if plan.run]), strict=True):
        is_done = status.state == "completed" and (plan.max_steps or 0) <= (status.max_steps or 0)
        if is_done or status.state in ("queued", "running"):
            settled.add(plan.id)
        elif saved_step(status.run.folder) and not (plan.placement.on_gpu and plan.config.can_reshard):
            return plans  # on CPUs, other threads would give other bits
    return [plan for plan in plans if plan.id not in settled] or plans


def pack_for_trials(corners: Sequence[Plan]) -> Pack | None:
    """How the trials of a search share allocations, of which `corners` are the extremes. None if they do not."""
    kinds = kinds_of(corners)
    settings = corners[0].config.search
    at_once = min(settings.parallel, settings.trials or 1)
    if at_once == 1 or len({repr([kind.first.config.hardware, kind.first.placement]) for kind in kinds}) > 1:
        return None
    # Each extreme must fit the shape. The trials that go at once are taken to be like the longest.
    longest = max(kinds, key=lambda kind: estimated_hours(kind.first))
    return choose_pack([Kind([kind.first], at_once if kind is longest else 0) for kind in kinds])


def choose_pack(kinds: Sequence[Kind]) -> Pack | None:
    """How these runs, which ask for the same hardware, share it. None if each is to have it alone.

    Raises InputError if they cannot go as many at once as `hardware.runs_per_job` asks.
    """
    first = kinds[0].first
    hardware = first.config.hardware
    runs = sum(kind.count for kind in kinds)
    if runs == 1 or hardware.runs_per_job == 1 or first.placement.nodes > 1:
        return None
    if isinstance(hardware.runs_per_job, int):
        each = gpus_given(hardware, first.placement) // hardware.runs_per_job
        gpus = min(first.placement.gpus_per_node, max(each, 1))
        try:
            return _accepted(pack_of(kinds, gpus, hardware.runs_per_job, strictly=True), first)
        except InputError as error:
            raise type(error)(f"With {SETTING}={hardware.runs_per_job}: {error}") from error
    is_local = first.placement.executor == "local"
    if not (is_local or is_exclusive(hardware)):
        return None
    alone = sum(kind.count * estimated_hours(kind.first) for kind in kinds)
    for pack in sorted(possible_packs(kinds), key=lambda pack: pack.job_hours):
        with contextlib.suppress(InputError):  # SLURM may refuse the larger job
            return _accepted(pack, first) if pack.job_hours < alone else None
    return None


def in_pack(plan: Plan, pack: Pack) -> Plan:
    """Plan a run anew for its part of a pack's allocation."""
    assert plan.in_shape
    packed = plan.in_shape(pack.shape)
    packed.pack = pack
    packed.runs_on_the_disk = plan.runs_on_the_disk
    packed.request = packed.request and pack.full_request
    if plan.config.hardware.runs_per_job == AUTO:
        reason = "the quickest on this machine" if packed.request is None else "the cheapest on whole nodes"
        packed.point = replace(packed.point, config=with_derived(packed.config, SETTING, pack.slots, reason))
    return packed


def _accepted(pack: Pack, first: Plan) -> Pack:
    """Return the pack, or raise InputError if SLURM would refuse its job."""
    if first.request and scheduler.ping() == "up" and not first.notes.blockers:
        check_request(pack.full_request)
    return pack
