"""Put the runs that are to start into packs: new ones, or for a search's trial, one that is under way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from launcher.planning.packs.shape import Pack
from launcher.planning.slurm.request import Request
from launcher.runs.pack_folder import PACKS, PackFolder, PackRecord
from launcher.runs.run import Attempt, Run
from launcher.runs.status import is_alive
from launcher.runs.store import Store

OF_AWAITED_RUNS = ("dependency", "kill-on-invalid-dep")  # the options by which a job waits for others


class Member(NamedTuple):
    """A run that is to start, alone or in a pack."""

    run: Run
    attempt: Attempt
    request: Request | None  # None if it runs on this machine
    pack: Pack | None = None
    hours: float = 0.0  # that it is expected to take


class Allocation(NamedTuple):
    """The runs of one SLURM job, or those that take this machine at one time."""

    members: Sequence[Member]
    request: Request | None
    pack: PackFolder | None = None  # None for a single run that has it alone

    def record(self, **fields: object) -> None:
        """Set these fields, which say where the runs are carried out, in each run's attempt, and write the attempts."""
        for one in self.members:
            vars(one.attempt).update(fields)
            one.run.record_attempt(one.attempt)
        if self.pack:
            self.pack.note_job(self.members[0].attempt)


def allocations_for(members: Sequence[Member], store: Store) -> list[Allocation]:
    """Group runs into the allocations that must be started, and queue the packed ones. Call under the store's lock."""
    alone = [Allocation([one], one.request) for one in members if not one.pack]
    alike = defaultdict(list)
    for one in members:
        if one.pack and not (one.attempt.search and _has_joined_a_pack(one, store)):
            alike[one.pack, _waiting_of(one), one.attempt.code].append(one)
    return alone + [found for group in alike.values() for found in _new_packs(group, store)]


def _new_packs(members: list[Member], store: Store) -> Iterator[Allocation]:
    """Create the packs for runs that can share jobs, and queue each run in one."""
    first = members[0]
    assert first.pack
    jobs = first.pack.deal(sorted(members, key=lambda one: -one.hours))
    slots = first.pack.slots if first.attempt.search else min(first.pack.slots, len(jobs[0]))
    request = None
    if first.request:
        minutes = max(one.request.minutes or 0 for one in members if one.request)  # pilots have limits of their own
        own = dict(_waiting_of(first)) | {"time": minutes}
        request = first.pack.request(slots)
        request = replace(request, options=tuple((dict(request.options) | own).items()))
    for job in jobs:
        pack = PackFolder.create(store.shared, _record_of(first, slots))
        for one in job:
            pack.add(one.run, one.attempt)
            if request:
                one.attempt.warning_seconds = request.warning_seconds
                one.attempt.job_seconds = request.working_seconds
        yield Allocation(job, request, pack)


def _waiting_of(member: Member) -> tuple[tuple[str, Any], ...]:
    """The SLURM options by which a run's job waits for the runs whose models it needs."""
    return tuple(option for option in member.request.options if option[0] in OF_AWAITED_RUNS) if member.request else ()


def _record_of(member: Member, slots: int) -> PackRecord:
    assert member.pack
    each = member.pack.placement
    runs_per_gpu = each.sharers if each.gpus_per_node else 1
    code = member.attempt.code
    threads = member.pack.threads
    return PackRecord(
        each.executor, slots, each.gpus_per_node, runs_per_gpu, threads, each.on_gpu, code, member.attempt.search
    )


def _has_joined_a_pack(trial: Member, store: Store) -> bool:
    """Hand a search's trial to a live pack of that search that has a free slot, if there is one."""
    assert trial.pack
    for pack in (PackFolder(queue.parent) for queue in store.shared.glob(f"{PACKS}/*/queue")):
        job = pack.job()
        if not job or pack.record() != _record_of(trial, trial.pack.slots) or len(pack.tickets()) >= trial.pack.slots:
            continue
        if is_alive(job, store.shared) and pack.add(trial.run, trial.attempt):
            vars(trial.attempt).update({name: getattr(job, name) for name in ("token", "array_index", "job_id")})
            trial.run.record_attempt(trial.attempt)
            return True
    return False
