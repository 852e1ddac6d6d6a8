"""The settings that name files."""

from pathlib import Path
from typing import Any

from launcher.config.schema import (
    RunConfig,
    value_at,
)
from rewards.support import plugins

_PATHS = (
    *("model.path", "model.tokenizer", "dataset.path", "dataset.eval_path", "dataset.db_root"),
    *("reward.model.path", "rollout.tools.search_corpus", "algo.ref_model", "algo.ref_model2"),
    *("reward.reconstruction.model", "reward.reconstruction.tfidf_corpus", "eval.bertscore_model"),
)


def make_paths_absolute(config: RunConfig) -> None:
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
