"""Compose a config with Hydra, and turn Hydra's errors into advice."""

import difflib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from launcher import ROOT
from launcher.config.limits import refuse_if_oversized
from launcher.config.schema import (
    ALGO_SCHEMAS,
    GROUPS,
    RunConfig,
    algo_schema_name,
    config_from_plain,
    flatten,
    to_plain,
    value_at,
)
from launcher.config.validation import validate
from rewards.config import Component
from rewards.support import plugins
from rewards.support.errors import InputError, suggest
from rewards.support.files import BYTE_ORDER_MARKS, read_text, write_text

CONF = ROOT / "conf"
_OPEN_KEYS = (
    "hardware.sbatch.",
    "search.sbatch.",
    "dataset.columns.",
    "train.lr_scheduler_kwargs.",
    "algo.args.",
    "model.tokenizer_kwargs.",
    "eval.best.",
)
_TYPED_ENTRIES = ("reward.components.", "dataset.mixture.")
_PATHS = (
    *("model.path", "model.tokenizer", "dataset.path", "dataset.eval_path", "dataset.db_root"),
    *("reward.model.path", "rollout.tools.search_corpus", "algo.ref_model", "algo.ref_model2"),
    *("reward.reconstruction.model", "reward.reconstruction.tfidf_corpus", "eval.bertscore_model"),
)


def register_schemas() -> None:
    store = ConfigStore.instance()
    for name, schema in {"run": RunConfig, **ALGO_SCHEMAS}.items():
        store.store(group="schema", name=name, node=schema)


class Composer:
    """Our `conf/`, and after it the user's `--config-dir`."""

    def __init__(self, config_dir: str | None = None) -> None:
        self.folders = [CONF, *([Path(config_dir).expanduser().absolute()] if config_dir else [])]
        if not self.folders[-1].is_dir():
            raise InputError(
                f"--config-dir {config_dir} is not a folder. It should hold files like experiment/NAME.yaml."
            )
        register_schemas()
        for file in self.user_files:
            refuse_if_oversized(file)
        if config_dir and (scratch := _with_headers_first(self.folders[-1])):
            self._scratch, self.folders[-1] = scratch, Path(scratch.name)

    @property
    def user_files(self) -> list[Path]:
        return _option_files(self.folders[-1]) if self.folders[1:] else []

    def options(self, group: str) -> list[str]:
        return sorted({file.stem for folder in self.folders for file in (folder / group).glob("*.yaml")})

    def parse(self, lines: Sequence[str]) -> list[Override]:
        parser = OverridesParser.create()
        return [_parse_line(parser, line) for line in lines]

    def compose(self, lines: Sequence[str]) -> DictConfig:
        """With Hydra's own node, which says which options were chosen."""
        search_path = [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]" for folder in self.folders[1:]]
        entries = [line for line in lines if line.lstrip("+").startswith(_TYPED_ENTRIES)]
        try:
            with hydra.initialize_config_dir(str(CONF), version_base="1.3", job_name="launch"):
                others = [line for line in lines if line not in entries]
                composed = hydra.compose("config", [*search_path, *others], return_hydra_config=True)
            for override in self.parse(entries):
                _merge_entry(composed, override)
            return composed
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
            raise InputError(self.explain(error)) from error

    def finish(self, composed: DictConfig, *, check: bool = True) -> RunConfig:
        """Resolve interpolations and paths, and check every value."""
        try:
            values: Any = {
                key: OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
                if OmegaConf.is_config(node)
                else node
                for key, node in ((key, composed[key]) for key in composed if key != "hydra")
            }
        except OmegaConfBaseException as error:
            raise InputError(self.explain(error)) from error
        if "algo" not in values:
            raise InputError("algo cannot be removed. Choose another, as algo=grpo.")
        config = config_from_plain(values, algo_schema_name(OmegaConf.get_type(composed.algo)))
        known, given = flatten(to_plain(config)), flatten(values)
        # Hydra lets +key=value and ~key past the schema.
        if unknown := given.keys() - known.keys():
            raise InputError(_unknown_key(min(unknown), list(known)))
        if removed := known.keys() - given.keys():
            raise InputError(f"{min(removed)} cannot be removed. Give it a value, or null where that is allowed.")
        _add_the_mixtures_rewards(config)
        if check:
            validate(config)
        if (template := config.model.chat_template) and template.endswith((".jinja", ".j2")) and "{" not in template:
            config.model.chat_template = read_text(Path(template).expanduser())  # so that later edits cannot reach it
        _make_paths_absolute(config)
        return config

    def explain(self, error: BaseException) -> str:
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, option = error.missing_cfg_file.rpartition("/")
            if options := self.options(group):
                return f"{group}={option} is not an option. {suggest(option, options)}"
        cause = error
        while not isinstance(cause, OmegaConfBaseException) and (cause.__cause__ or cause.__context__):
            cause = cause.__cause__ or cause.__context__ or cause
        headline = str(error).strip().splitlines()[0]
        place = f"{found[0]}: " if (found := re.match(r"In '[^']+'", headline)) else ""
        if isinstance(cause, ConfigAttributeError | ConfigKeyError) or "Could not override" in headline:
            typed = re.search(r"Could not override '([^']+)'", headline)
            key = typed[1] if typed else str(getattr(cause, "full_key", ""))
            if key == "experiment":
                return f"{place}an experiment file must start with the line: # @package _global_"
            if key.startswith(_OPEN_KEYS) and typed:
                return f"{key} is not in the config. To add it, write +{key}=VALUE."
            keys = {name: flatten(to_plain(RunConfig(algo=schema()))) for name, schema in ALGO_SCHEMAS.items()}
            if owners := [name for name in keys if key in keys[name]]:
                return f"{place}{key} is a setting of algo={' and algo='.join(owners)}, not of the chosen algorithm."
            return place + _unknown_key(key, [*dict.fromkeys(key for known in keys.values() for key in known), *GROUPS])
        if isinstance(cause, MissingMandatoryValue):
            return f"{cause.full_key} has no value. Set it."
        if isinstance(cause, OmegaConfBaseException):
            subject = (
                headline.removeprefix("Error merging override ") if "merging override" in headline else cause.full_key
            )
            return f"{place}{subject}: {str(cause).splitlines()[0]}."
        if isinstance(error, yaml.YAMLError | UnicodeDecodeError):
            return "A config file is not valid YAML in UTF-8: " + " ".join(str(error).split())
        return " ".join(str(error).partition("Config search path")[0].split())


def _merge_entry(composed: DictConfig, override: Override) -> None:
    """Hydra's + cannot add an entry to a dictionary of dataclasses. A merge can."""
    section, dictionary, name, *keys = override.key_or_group.split(".")
    entries, value = composed[section][dictionary], override.value()
    for key in reversed(keys):
        value = {key: value}
    with open_dict(entries):
        entries.merge_with({name: value})


def _option_files(folder: Path) -> list[Path]:
    return [file for depth in range(3) for file in folder.glob("*/" * depth + "*.yaml") if file.is_file()]


def _with_headers_first(folder: Path) -> tempfile.TemporaryDirectory[str] | None:
    """A cleaned copy, if one is needed: behind a byte-order mark or `---`, Hydra misses a `# @package` line."""
    files = _option_files(folder)
    if not any(file.read_bytes().startswith((*BYTE_ORDER_MARKS, b"---")) for file in files):
        return None
    scratch = tempfile.TemporaryDirectory()
    for file in files:
        write_text(scratch.name / file.relative_to(folder), re.sub(r"\A--- *$", "", read_text(file), flags=re.M))
    return scratch


def _parse_line(parser: OverridesParser, line: str) -> Override:
    key, equals, value = line.partition("=")
    if key.lstrip("+~").startswith(("hydra.", "hydra/")):
        raise InputError(f"{key} would do nothing here. Use runs_dir=, hardware= and --config-dir instead.")
    if key.removeprefix("+") in GROUPS:  # Hydra's own examples write +experiment=
        key = key.removeprefix("+")
    attempts = [key + equals + value]
    if not re.match(r"""\s*(['"\[]|\w+\()""", value):  # text that only lacks quotes: données.json, or Q: {question}
        attempts.append(f"{key}={_quoted(value)}")
    problems = []
    for attempt in attempts:
        try:
            return parser.parse_overrides([attempt])[0]
        except (HydraException, RecursionError) as error:
            problems.append(str(error).splitlines()[0])
    raise InputError(f"Cannot read the override {line:.200}: {problems[0]:.200}. Write key=value, as in Hydra.")


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _unknown_key(key: str, known: list[str]) -> str:
    """The nearest key, also if it was put in the wrong section or in none."""
    leaves = {name: name.rpartition(".")[2] for name in known}
    leaf = key.rpartition(".")[2]
    near_leaves = [leaf] if leaf in leaves.values() else difflib.get_close_matches(leaf, leaves.values(), 1, 0.75)
    candidates = [name for name in known if leaves[name] in near_leaves]
    section = key.rpartition(".")[0]
    if leaf in leaves.values() and (not section or any(name.startswith(f"{section}.") for name in known)):
        # Nothing is misspelt, so likeness says nothing. Take the one in the same group, or else the least buried.
        candidates = [min(candidates, key=lambda name: (name.split(".")[0] != key.split(".")[0], name.count(".")))]
    nearest = difflib.get_close_matches(key, candidates or known, n=1, cutoff=0 if candidates else 0.6)
    return f"There is no setting {key}. " + (f"Did you mean {nearest[0]}?" if nearest else "launch --help lists them.")


def _add_the_mixtures_rewards(config: RunConfig) -> None:
    for name, part in config.dataset.mixture.items():
        for reward in part.rewards:
            component = config.reward.components.setdefault(plugins.short_name(reward), Component())
            if reward != plugins.short_name(reward):
                if component._target_ not in ("", reward):
                    raise InputError(f"The rewards {component._target_} and {reward} have one name. Rename a function.")
                component._target_ = reward
            component.datasets = list(dict.fromkeys([*component.datasets, name]))


def _make_paths_absolute(config: RunConfig) -> None:
    """A run is resumed from any folder. What does not exist is left as it is: it may be a Hub name."""

    def absolute(path: Any) -> Any:
        local = Path(path or "").expanduser()
        return str(local.resolve()) if path and local.exists() else path

    def absolute_target(target: Any) -> Any:
        file = plugins.source_file(target or "")
        return f"{file.resolve()}:{plugins.short_name(target)}" if file else target

    config.runs_dir = str(Path(config.runs_dir).expanduser().resolve())
    for section, _, name in (key.rpartition(".") for key in _PATHS):
        owner = value_at(config, section)
        if hasattr(owner, name):
            setattr(owner, name, absolute(getattr(owner, name)))
    for part in config.dataset.mixture.values():
        part.path, part.eval_path, part.db_root = map(absolute, (part.path, part.eval_path, part.db_root))
        part.rewards = [absolute_target(target) for target in part.rewards]
    config.rollout.tools.use = [absolute_target(target) for target in config.rollout.tools.use]
    config.eval.metrics = [absolute_target(target) for target in config.eval.metrics]
    config.reward.function = absolute_target(config.reward.function)
    owners: list[Any] = [config.algo, config.dataset, *config.reward.components.values()]
    for owner in owners:
        owner._target_ = absolute_target(owner._target_)
