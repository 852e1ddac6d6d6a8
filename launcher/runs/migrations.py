"""Migrate records, configs and checkpoints of earlier formats to the current one. No other module knows old formats.

All but `add_statistics` work in memory. A run's files are rewritten only when a new attempt starts, so that a job of an
earlier version, which may be queued or running, can still read them.
"""

import contextlib
import copy
import datetime
import functools
import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from algorithms.data.stored import STATISTICS, DatasetStatistics, digest_of_stored
from launcher.runs import digests, inputs, snapshot
from rewards.atomic_files import read_json, write_json
from rewards.errors import InputError

if TYPE_CHECKING:
    from launcher.runs.run import Attempt, Record, Run

Values = dict[str, Any]

FORMAT_VERSION = 2
UNKNOWN = "unknown"  # stands for a digest that an earlier version did not store, and that cannot be recomputed

ADDED_SETTINGS: Values = {
    "not_imported": [],
    "algo": {"mask_out_of_turns": False},
    "dataset": {"allow_overlap": False},  # a run keeps the examples that it began with
    "env": {"url": None, "agent": None, "command": None, "history": "auto"},
    "hardware": {"runs_per_job": 1},
    "model": {"stop_tokens": [], "trust_auxiliary_code": False, "vision": "off", "image_processor_kwargs": {}},
    "train": {
        "max_steps_without_signal": None,
        "on_collapse": "continue",
        "max_rollbacks": 3,
        "history_disk_share": 0.1,  # unused, since such a run has a save_total_limit
    },
}
"""Each setting that is newer than format 1, with the literal value that gives the behaviour from before it."""

_NO_ENV: Values = dict.fromkeys(("_target_", "environment_factory", "url", "agent", "command"))
_NO_ENV |= {"args": {}, "tools": [], "max_turns": None, "max_turn_tokens": None}
ADDED_TO_PARTS: Values = {"env": _NO_ENV, "max_completion_length": None, "temperature": None, "stop": []}
ADDED_TO_SETS: Values = {"env": _NO_ENV}
ADDED_TO_ALGOS: dict[str, Values] = {
    **{schema: {"returns_to_go": False} for schema in ("grpo", "cispo", "sapo", "distill")},
    "ppo": {"reward_by_turn": False},
}
"""The newer settings of a mixture's parts, of `eval.sets` and of each algorithm, with the old behaviour's values."""

CORRECTED_IN_FORMAT_1 = {
    "maths-answers": ("rewards.maths.", "rewards.length.Cosine", "rewards.length.Length"),
    "sql-table-functions": ("rewards.sql.",),
    "dpo-token-ids": ("dpo",),
}
"""For each correction made under format 1, as later snapshots name it, the prefixes of the targets that it affects."""


def record(values: Values, folder: Path, read_config: Callable[[], Values]) -> Values:
    """Return the parsed run.json of the run in `folder`, migrated to the current format.

    `read_config` reads the run's config.yaml if needed. Checksums and digests, which are slow to compute, are left to
    `add_checksums` and `add_digests`.
    """
    if values["format_version"] == FORMAT_VERSION:
        return values

    @functools.cache
    def config() -> Values:
        with contextlib.suppress(InputError):  # whoever needs the config reports that it is damaged
            return read_config()
        return {"runs_dir": str(folder.parent), "hardware": {}}

    home = values.get("home") or config()["runs_dir"]
    attempts = [dict(attempt) for attempt in values["attempts"]]
    for attempt in attempts:
        if attempt["executor"] == "slurm" and attempt.get("clusters") is None:
            clusters = config()["hardware"].get("sbatch", {}).get("clusters")
            attempt["clusters"] = clusters and str(clusters)
    return values | {
        "format_version": FORMAT_VERSION,
        "attempts": attempts,
        "earlier_names": names(values),
        "home": home,
        "first_folder": str(Path(values.get("former_paths", {}).get(home, home), folder.name)),
    }


def names(values: Values) -> list[str]:
    """A run's earlier names and its alias, by which it can still be looked up. `values` is its parsed run.json."""
    return [*values.get("earlier_names", ()), *filter(None, [values.get("alias")])]


def config(values: Values, run: "Run") -> Values:
    """Migrate the values of a run's config.yaml to the current format, in place, and return them."""
    is_format_1 = "derived" not in values
    predates_agents = "agent" not in values.get("env", ())
    predates_images = "vision" not in values["model"]
    _fill_in(values, ADDED_SETTINGS)
    _fill_in(values["algo"], ADDED_TO_ALGOS.get(run.record.algo_schema, {}))
    if is_format_1:
        _fill_in_format_1(values, run.record.algo_schema)
        _take_sections_out_of_args(values["reward"])
        _keep_the_behaviour_of_format_1(values, run)
        _send_no_key_unasked(values, run)
        values["derived"] = _derive_as_format_1_did(values, run)
    for part in values["dataset"]["mixture"].values():
        _fill_in(part, ADDED_TO_PARTS)
    for one in values["eval"]["sets"].values():
        _fill_in(one, ADDED_TO_SETS)
    if predates_agents:
        _keep_the_env_as_it_was(values, run)
    if predates_images:
        values["derived"]["model.vision"] = "the run has no images"
    return values


def zero_stage(manifest: Values) -> int:
    """The ZeRO stage under which the checkpoint with this manifest was saved, or 0 without DeepSpeed."""
    return int(manifest["zero_stage"] if "zero_stage" in manifest else 2 * manifest["zero"])


def add_statistics(record: "Record", shared: Path) -> None:
    """Count and write the statistics of a run's examples, if the run is from early in format 1, which kept none.

    `shared` is runs_dir/.shared, which holds the examples. There were no mixtures or images then, and the new file
    changes nothing that a job of that version reads.
    """
    examples = shared / record.examples
    file = examples.with_name(STATISTICS)
    if record.inputs or file.exists() or not examples.exists():
        return
    lengths: Counter[int] = Counter()
    training_rows = 0
    highest_token = 0
    with examples.open("rb") as lines:
        for fields in map(json.loads, lines):
            if "split" in fields:  # and not a passage of a corpus
                lengths[len(fields["prompt_ids"])] += 1
                training_rows += fields["split"] == "train"
                highest_token = max([highest_token, *fields["prompt_ids"]])
    pairs = [list(pair) for pair in sorted(lengths.items())]
    statistics = DatasetStatistics(pairs, highest_token, {"": training_rows}, digest=examples.parent.name)
    with contextlib.suppress(OSError):  # whoever needs the examples reports what they lack
        write_json(file, asdict(statistics))


def name_databases(record: "Record", shared: Path) -> None:
    """Add a run's SQL databases to a run.json that has no checksums, so that their paths are updated if it is moved.

    `shared` is runs_dir/.shared, which holds the examples that name the databases.
    """
    if not (record.inputs or record.checksums) and (shared / record.examples).exists():
        record.checksums = {path: {inputs.DATABASE: ""} for path in inputs.databases_of(shared / record.examples)}


def add_checksums(run: "Run") -> None:
    """Fill in the checksums of local models and databases that a run.json of version 1 lacks.

    A file that is newer than the run gets UNKNOWN. The run's paths must be current, as `followed` makes them.
    """
    record = run.record
    for kind, path in () if record.inputs else inputs.unchangeable_inputs(record):
        if not record.checksums.get(path, {}).get(kind):
            today = inputs.checksums([(kind, path)]).get(path, {}).get(kind, UNKNOWN)
            is_newer = _were_written_since(run, inputs.files_of(kind, path))
            record.checksums.setdefault(path, {})[kind] = UNKNOWN if is_newer else today


def add_digests(run: "Run") -> None:
    """Fill in the digests of models, data and code that a run.json of version 1 lacks, from the run's files.

    `run` must come from `followed`, which finds where a moved run's files are now.
    """
    record = run.record
    if record.inputs:
        return
    found = digests.of_models(record.model, record.helpers)
    roles = {digests.MODEL: record.model, digests.TOKENIZER: record.model} | record.helpers
    for role, files in roles.items():
        kinds = ("tokenizer",) if role == digests.TOKENIZER else ("weights",)
        if any(_has_changed(run, kind, path) for kind, path in inputs.models_of(files) if kind in kinds):
            found[role] = UNKNOWN
    databases = [path for path, kinds in record.checksums.items() if inputs.DATABASE in kinds]
    examples = run.shared / record.examples
    found[digests.EXAMPLES] = UNKNOWN
    if examples.exists() and not any(inputs.difference(record, inputs.DATABASE, path) for path in databases):
        found[digests.EXAMPLES] = digest_of_stored(examples, run.moved_databases)
    record.inputs = found
    add_code_digests(run)


def add_code_digests(run: "Run") -> None:
    """Fill in the user's code digests and the reward revisions that a run.json of version 1 lacks.

    They are computed for each launch or resumption, from the copy of the code that it ran.
    """
    for attempt in run.record.attempts:
        if not (attempt.schema or attempt.user_digests or attempt.revisions):
            settings = run.config()
            attempt.user_digests = digests.of_user_code(settings, functools.partial(_digest_of_copy, run, attempt))
            used = [part._target_ for part in settings.all_rewards.all_components().values()]
            attempt.revisions = {
                target: digests.FIRST_REVISION - 1
                for correction, starts in CORRECTED_IN_FORMAT_1.items()
                for target in (*used, run.record.algo_schema)
                if target.startswith(starts) and _predates(run.shared / attempt.code, correction)
            }


def _fill_in(values: Values, defaults: Values) -> None:
    """Add the defaults that `values` lacks, recursively and in place."""
    for name, default in defaults.items():
        if name not in values:
            values[name] = copy.deepcopy(default)
        elif isinstance(default, dict):
            _fill_in(values[name], default)


def _fill_in_format_1(values: Values, algo_schema: str) -> None:
    """Add the settings that a config from early in format 1 lacks, with the values that their absence meant."""
    defaults = _format_1_settings()
    _fill_in(values, defaults["settings"])
    _fill_in(values["algo"], defaults["algo"].get(algo_schema, {}))
    for section, groups in defaults["entries"].items():
        for group, entry_defaults in groups.items():
            for entry in values[section][group].values():
                _fill_in(entry, entry_defaults)


@functools.cache
def _format_1_settings() -> Values:
    found: Values = yaml.safe_load(Path(__file__).with_name("format_1_settings.yaml").read_bytes())
    return found


def _take_sections_out_of_args(reward: Values) -> None:
    """Move a built-in reward's settings, which early in format 1 were copied into its `args`, back to their section."""
    for component in reward["components"].values():
        for section in ("sql", "math", "reconstruction"):
            if component["_target_"].startswith("rewards.") and isinstance(component["args"].get(section), dict):
                reward[section] |= component["args"].pop(section)


def _keep_the_behaviour_of_format_1(values: Values, run: "Run") -> None:
    """Edit the config `values` of a run saved in format version 1, so that it goes on training as it began.

    That version masked episodes that ran out of turns, and at first dropped a supervised epoch's last, short step.
    """
    algo = values["algo"]
    train = values["train"]
    attempt = run.attempt
    values["model"]["trust_auxiliary_code"] = values["model"]["trust_remote_code"]
    has_turn_limit = values["env"]["max_turns"] or values["rollout"]["tools"]["use"]
    algo["mask_out_of_turns"] = bool(algo["mask_truncated_completions"] and has_turn_limit)
    if attempt and run.record.algo_schema in ("sft", "dpo") and not train["max_steps"]:
        statistics = read_json((run.shared / run.record.examples).with_name(STATISTICS))
        if statistics:
            steps_an_epoch = math.ceil(sum(statistics["parts"].values()) / train["prompts_per_step"])
            if attempt.sizes.max_steps != math.ceil(train["num_train_epochs"] * steps_an_epoch):
                train["max_steps"] = attempt.sizes.max_steps


def _keep_the_env_as_it_was(values: Values, run: "Run") -> None:
    """Edit the config `values` of a run from before agents, so that its episodes read as they did.

    No turn was ever rewritten then, a class with `step` had no tools, and fewer templates had a parser for calls.
    """
    env = values["env"]
    if not (env["_target_"] or env["environment_factory"] or env["tools"]):
        return
    kept = {"history": "append"}
    if env["_target_"]:
        kept["tool_calls"] = "none"
    elif env["tool_calls"] == "auto":
        with contextlib.suppress(OSError), (run.shared / run.record.examples).open("rb") as lines:
            if b"You may call a tool by writing its name" in lines.readline():
                kept["tool_calls"] = "brackets"
    env |= kept
    values["derived"] |= {f"env.{name}": "as when the run began" for name in kept}


def _send_no_key_unasked(values: Values, run: "Run") -> None:
    """Unset reward.judge.api_key_variable in an old run's config if it is OPENAI_API_KEY and the user did not set it.

    Version 1 of the run format stored that default for every judge, which would send the key to any endpoint.
    """
    judge = values["reward"]["judge"]
    key = "reward.judge.api_key_variable="
    if judge["api_key_variable"] == "OPENAI_API_KEY" and not any(key in line for line in run.record.overrides):
        judge["api_key_variable"] = None


def _derive_as_format_1_did(values: Values, run: "Run") -> dict[str, str]:
    """Replace `auto` in a config of run format version 1 with the values that the run used, where its files show them.

    Returns the reason for each derived value, by its key.
    """
    attempt = run.attempt
    reasons = {}
    typed = {line.lstrip("+").partition("=")[0] for line in run.record.overrides}
    if typed.isdisjoint(["train.learning_rate", "experiment"]):
        reasons["train.learning_rate"] = "the rate of its model= option"
    if attempt and values["model"]["dtype"] == "auto":
        values["model"]["dtype"] = attempt.sizes.precision or ("bfloat16" if attempt.on_gpu else "float32")
        reasons["model.dtype"] = "it suited the hardware"
    if values["reward"]["completions"] == "auto" and (form := _form_of_prompts(run.shared / run.record.examples)):
        values["reward"]["completions"] = form
        reasons["reward.completions"] = "the form of its prompts"
    return reasons


@functools.cache
def _form_of_prompts(examples: Path) -> str | None:
    """The form of the first prompt in a file of examples, `text` or `messages`. None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError), examples.open("rb") as lines:
        return "text" if isinstance(json.loads(lines.readline())["prompt"], str) else "messages"
    return None


def _has_changed(run: "Run", kind: str, path: str) -> bool:
    """Whether a local model's weights or tokenizer have changed since a run with a run.json of version 1 began.

    That version's checksums left out small files, such as the chat template, so those are judged by modification time.
    """
    small_files = [file for pattern in digests.SMALL_FILES for file in Path(path).glob(pattern)]
    return bool(inputs.difference(run.record, kind, path)) or _were_written_since(run, small_files)


def _were_written_since(run: "Run", files: list[Path]) -> bool:
    """Whether any of these files is newer than the run. False if copying the run has reset the file times."""
    created = datetime.datetime.fromisoformat(run.record.created).timestamp() + 1
    examples = run.shared / run.record.examples
    has_true_times = examples.exists() and examples.stat().st_mtime <= created + 1
    return has_true_times and any(file.stat().st_mtime > created for file in files)


def _digest_of_copy(run: "Run", attempt: "Attempt", file: Path) -> str:
    """The digest of the copy of a user's Python file that one launch or resumption ran, or UNKNOWN without a copy.

    A launch from before the run was moved recorded the file's old path, so the copy is also looked up by file name.
    """
    by_name = {Path(original).name: copy for original, copy in attempt.user_code.items()}
    frozen = run.shared / attempt.user_code.get(str(file), by_name.get(file.name, ""))
    return digests.of_snapshot(snapshot.user_code(frozen)) if frozen.is_file() else UNKNOWN


def _predates(code: Path, correction: str) -> bool:
    """Whether a run's saved copy of rl-launch, in `code`, is from before the named bug fix.

    A copy that has the fix names it in its corrections.py.
    """
    listed = code / "launcher" / "runs" / "corrections.py"
    return code.exists() and not (listed.exists() and f'"{correction}"' in listed.read_text())
