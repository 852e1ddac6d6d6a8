"""The launcher's and the workers' files in a run's folder. For the trainer's, see `algorithms.system.run_folder`.

Each file has one writer, so nothing is merged: the launcher writes run.json and config.yaml under the store's lock,
rank 0 writes outcome.json, and the first rank to fail writes the failure.
"""

import contextlib
import copy
import datetime
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algorithms.config.job import ModelFiles, Sizes
from launcher.config.derivation import as_stored, from_stored
from launcher.config.schema import (
    ALGO_SCHEMAS,
    RunConfig,
    algo_schema_name,
    config_from_plain,
    flatten,
    from_plain,
    has_own_schema,
    hints,
    to_plain,
    with_untyped_fields,
)
from launcher.runs import SHARED, migrations
from launcher.runs.config_file import damaged, read_values, write_values
from launcher.runs.migrations import FORMAT_VERSION
from rewards.atomic_files import read_json, write_json
from rewards.errors import InputError
from rewards.secrets import redacted

DISK_FULL = "the disk or your quota is full. Make room and launch again"
PILOT_IS_DONE = "its pilot is done: launch it again without --pilot to go on"
RECORD = "run.json"


@dataclass
class Attempt:
    """One launch or resumption of a run: where it ran, and with which code. SLURM may requeue its job many times."""

    number: int
    submitted: str
    executor: str
    user: str
    directory: str  # the working directory of the launch command and of the ranks
    nodes: int
    ranks_per_node: int
    on_gpu: bool
    sizes: Sizes
    code: str  # the snapshot of rl-launch's source, relative to SHARED
    user_code: dict[str, str]  # for each of the user's files, its frozen copy, relative to SHARED
    versions: dict[str, str]
    warning_seconds: int | None = None  # how long before its time limit the job gets the warning signal
    job_seconds: int | None = None  # from the job's start until the warning signal
    max_requeues: int = 0
    token: str = ""  # the SLURM job's name, or the name of the lock that a local launch holds
    array_index: int | None = None
    job_id: str | None = None
    cancelled: bool = False
    waits_for: dict[str, int] = field(default_factory=dict)  # runs that the job waits for: folder to attempt number
    search: str | None = None  # the id of the search that started this attempt and may stop it early
    trial: int = 0
    pause_at: int | None = None  # for a pilot: the step after which it saves and stops
    workload: str = ""  # a digest of hardware and batch sizes; attempts with equal ones take equal times
    clusters: str | None = None  # the clusters that the job was sent to; "" for the login node's, None if unknown
    schema: str = ""  # a digest of the format version and the config keys that the code snapshot knows
    user_digests: dict[str, str] = field(default_factory=dict)  # digests of the user's code, by setting
    revisions: dict[str, int] = field(default_factory=dict)  # revisions of the corrected built-in rewards used
    ticket: str | None = None  # in a pack: the file, relative to SHARED, that exists until the run has left its job

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class Branch:
    """Where a run has branched from another. For any other run, the step is 0."""

    parent: str = ""  # the other run's id
    step: int = 0
    task_step: int = 0  # at which its data, environment or reward last changed. Earlier metrics do not compare


@dataclass
class Record:
    """The content of run.json: what the run is called, what it reads, and each attempt to carry it out."""

    id: str
    name: str
    created: str
    overrides: list[str]
    sweep: str | None
    swept: dict[str, str]
    model: ModelFiles
    examples: str  # the file of the run's examples, relative to SHARED
    helpers: dict[str, ModelFiles] = field(default_factory=dict)  # the auxiliary models, by their roles
    algo_schema: str = ""
    has_own_schema: bool = False  # whether the algorithm has a config_class, which extends algo_schema
    attempts: list[Attempt] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
    earlier_names: list[str] = field(default_factory=list)  # names from before a rename; they still find the run
    home: str = ""  # the runs_dir at which this record's paths were valid
    first_folder: str = ""  # where the run was created; it may have been moved since
    inputs: dict[str, str] = field(default_factory=dict)  # digests of its models and examples; see digests.py
    checksums: dict[str, dict[str, str]] = field(default_factory=dict)  # by local path and kind; see inputs.py
    point: str | None = None  # the run's name in a file of points, shared by all seeds of that point
    branch: Branch = Branch()


@dataclass
class Start:
    """One start of a run's workers. A launch or resumption (an attempt) has several if SLURM requeues its job."""

    attempt: int
    time: str
    host: str
    step: int  # the step of the checkpoint that the workers resumed from, or 0
    after_time_limit: bool = False  # whether the job requeued itself at its time limit; False after a preemption
    gpus: str | None = None  # CUDA_VISIBLE_DEVICES, as rank 0 was started with it


@dataclass
class Outcome:
    """The content of outcome.json: the state that the workers last reported, and every start of the run."""

    attempt: int = 0
    state: str = ""  # running, requeued, interrupted, pruned or completed
    reason: str | None = None
    starts: list[Start] = field(default_factory=list)


def now() -> str:
    """The current local time in ISO 8601, with its UTC offset."""
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


class Run:
    """A run's folder, with access to its record, config, outcome and logs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shared = folder.parent / SHARED
        self.logs = folder / "logs"
        self.config_file = folder / "config.yaml"
        self.moved_config: RunConfig | None = None  # replaces config.yaml after a move; see follow_moved_run.py
        self.moved_databases: dict[str, str] = {}  # maps database paths in the examples to their current paths

    @property
    def id(self) -> str:
        return self.folder.name

    @functools.cached_property
    def record(self) -> Record:
        """The content of run.json, migrated to the current format. Raises InputError if it is damaged or too new."""
        values = read_json(self.folder / RECORD)
        version = values.get("format_version") if isinstance(values, dict) else None
        if not isinstance(version, int):
            raise InputError(f"{self.folder / RECORD} is missing or damaged. Restore it, or move the folder away.")
        if version > FORMAT_VERSION:
            raise InputError(f"{self.folder} has format {version}, from a newer rl-launch. Upgrade to open it.")
        try:
            return from_plain(Record, migrations.record(values, self.folder, lambda: read_values(self.config_file)))
        except (TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{self.folder / RECORD} is damaged. Restore it, or move the folder away.") from error

    @property
    def attempt(self) -> Attempt | None:
        """The latest attempt, or None if the run has none."""
        return self.record.attempts[-1] if self.record.attempts else None

    @property
    def branched_from(self) -> "Run | None":
        """The run that this one has branched from. None if there is none, or if its folder is gone."""
        parent = self.record.branch.parent
        return (
            Run(self.folder.with_name(parent)) if parent and (self.folder.parent / parent / RECORD).exists() else None
        )

    @property
    def frozen_copies(self) -> dict[Path, Path]:
        """For each of the user's files, the copy that the latest attempt ran, if that still exists."""
        copies = self.attempt.user_code.items() if self.attempt else ()
        return {Path(file): self.shared / name for file, name in copies if (self.shared / name).exists()}

    def save_record(self) -> None:
        """Write run.json in the current format. Only for a new run or attempt: use `amend` for any other change."""
        write_json(self.folder / RECORD, to_plain(self.record))

    def amend(self, **fields: Any) -> None:
        """Change these fields of the record. run.json keeps its format version, since a live job may read it."""
        vars(self.record).update(fields)
        write_json(self.folder / RECORD, read_json(self.folder / RECORD) | fields)

    def mark_cancelled(self) -> None:
        """Mark the run's latest launch or resumption as cancelled in run.json, where its ranks see it.

        The file keeps its format version.
        """
        self.record.attempts[-1].cancelled = True
        values = read_json(self.folder / RECORD)
        values["attempts"][-1]["cancelled"] = True
        write_json(self.folder / RECORD, values)

    def rename(self, name: str) -> None:
        """Give the run another name. The old name still finds it."""
        self.amend(name=name, earlier_names=list(dict.fromkeys([*self.record.earlier_names, self.record.name])))
        write_values(self.config_file, read_values(self.config_file) | {"name": name})

    def record_attempt(self, attempt: Attempt) -> None:
        """Add an attempt to run.json, or save the changes to the latest attempt."""
        self.record.attempts[attempt.number - 1 :] = [attempt]
        self.save_record()

    def config_values(self) -> dict[str, Any]:
        """The plain values of config.yaml, migrated to the current format."""
        try:
            return from_stored(migrations.config(read_values(self.config_file), self))
        except (TypeError, KeyError, AttributeError) as error:
            raise damaged(self.config_file) from error

    def config(self) -> RunConfig:
        """Return the run's typed config, as a new object. Raises InputError if config.yaml is damaged."""
        if self.moved_config:
            return copy.deepcopy(self.moved_config)
        values = self.config_values()
        try:
            schema = ALGO_SCHEMAS[self.record.algo_schema]
            own = {key: value for key, value in values["algo"].items() if key not in hints(schema)}
            full_schema = with_untyped_fields(schema, own) if self.record.has_own_schema else schema
            config = config_from_plain(values, full_schema)
        except (TypeError, KeyError, AttributeError) as error:
            raise damaged(self.config_file) from error
        if flatten(to_plain(config)).keys() - flatten(values).keys():  # a default must not replace a missing value
            raise damaged(self.config_file)
        return config

    def save_config(self, config: RunConfig) -> None:
        """Write config.yaml, and note the algorithm's config class in `record`. The caller must then save run.json."""
        self.moved_config = None
        self.record.algo_schema = algo_schema_name(type(config.algo))
        self.record.has_own_schema = has_own_schema(config.algo)
        write_values(self.config_file, as_stored(config))

    def outcome(self) -> Outcome:
        """Read outcome.json. The outcome is empty if the workers have written none."""
        return from_plain(Outcome, read_json(self.folder / "outcome.json") or {})

    def save_outcome(self, outcome: Outcome) -> None:
        write_json(self.folder / "outcome.json", to_plain(outcome), make_folder=False)

    def say(self, attempt: Attempt, state: str, reason: str | None = None) -> None:
        """Write an attempt's state, and the reason for it, to outcome.json. The list of starts is kept."""
        self.save_outcome(Outcome(attempt.number, state, reason, self.outcome().starts))

    @property
    def heartbeat(self) -> Path:
        """The file that every rank rewrites while it makes progress, so that its age shows whether the run lives."""
        return self.logs / ".heartbeat"

    def log_file(self, rank: int = 0) -> Path:
        return self.logs / f"rank-{rank}.log"

    def timings_file(self, attempt: int) -> Path:
        return self.logs / f"timings-{attempt}.json"

    def slurm_folder(self, attempt: Attempt) -> Path:
        """The folder of submitit's script and SLURM's own output. The runs of an array or a pack share one."""
        is_alone = attempt.array_index is None and not attempt.ticket
        return self.logs / "slurm" if is_alone else self.shared / "slurm" / attempt.token

    def failure_file(self, attempt: int) -> Path:
        """The file that records why an attempt failed. Its first line is the cause, and a traceback may follow."""
        return self.logs / f"failure-{attempt}.txt"

    def record_failure(self, attempt: int, text: str) -> None:
        """Write why an attempt failed, unless another rank already has: later ranks fail because of the first."""
        with contextlib.suppress(OSError), self.failure_file(attempt).open("x", errors="replace") as file:
            file.write(redacted(text) + "\n")

    def failure(self, attempt: int) -> str | None:
        """The recorded text of an attempt's failure, or None if there is none."""
        try:
            # An empty file means that there was no room to write the cause.
            return self.failure_file(attempt).read_text(errors="replace").strip() or DISK_FULL
        except FileNotFoundError:
            return None
