"""Find every model that a run names: on the Hub, in a folder, or in another run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algorithms.config.auxiliary_models import REWARD_MODELS, auxiliary_models
from algorithms.config.job import ModelFiles
from algorithms.system.run_folder import FINAL
from launcher.config.schema import RunConfig, with_values
from launcher.planning.inputs import hub
from launcher.planning.inputs.adapters import as_a_model
from launcher.planning.inputs.architecture import known_models
from launcher.planning.memo import Memo
from launcher.planning.plan import Notes, Sources
from launcher.runs import parents
from launcher.runs.run import Record, Run
from launcher.runs.status import statuses
from launcher.runs.store import Store
from rewards.errors import InputError

# The settings that cannot name a run, because their models do not generate text.
NEVER_A_RUN = {kind.key for kind in REWARD_MODELS.values() if not kind.generates}


@dataclass
class Finder:
    """Locates the files of the policy, the tokenizer and the auxiliary models that a config names."""

    memo: Memo

    def with_runs_resolved(self, config: RunConfig) -> RunConfig:
        """The config with each model that is named by a run's name or id prefix replaced by its saved folder.

        Every way to name a parent run thus gives the same child. A policy from a run also inherits that run's tokenizer
        and image settings, chat template and stop tokens, where the config sets none.
        """
        words = {one.key: one.path for one in auxiliary_models(config).values()} | {"model.path": config.model.path}
        if config.name in words.values():
            raise InputError(
                f"name={config.name} would from now on mean this run, where it names a model. Choose another."
            )
        found = {key: self._saved(word, config) for key, word in words.items() if key not in NEVER_A_RUN}
        changes: dict[str, Any] = {key: str(saved) for key, saved in found.items() if saved}
        if not changes:
            return config
        if saved := found["model.path"]:
            parent = Run(saved.run_folder)
            theirs = self.memo(parent.folder, parent.config).model
            for options in ("tokenizer_kwargs", "image_processor_kwargs"):
                changes[f"model.{options}"] = getattr(theirs, options) | getattr(config.model, options)
            if config.model.chat_template is None:
                changes["model.chat_template"] = theirs.chat_template
                changes["model.chat_template_kwargs"] = theirs.chat_template_kwargs | config.model.chat_template_kwargs
            changes["model.stop_tokens"] = config.model.stop_tokens or theirs.stop_tokens
        return with_values(config, changes)

    def _saved(self, word: str, config: RunConfig) -> parents.Saved | None:
        """The final model or checkpoint that `word` names by a run's id, name or folder, or None if it names no run."""
        return self.memo(("run", word, config.runs_dir), lambda: parents.Saved.named(word, Store(config.runs_dir)))

    def find(self, config: RunConfig, notes: Notes) -> Sources:
        """Locate the files of a run's policy, tokenizer and auxiliary models.

        If the Hub cannot supply an auxiliary model, or a policy that is listed in known_models.yaml, nothing is raised:
        planning goes on, and a message in `notes` blocks the launch.
        """
        model = config.model
        source = tokenizer = None
        try:
            source = self.locate("model.path", model.path, model.revision, config)
        except hub.Unavailable as error:
            if model.path not in self.memo("known models", known_models):
                raise
            notes.blockers.append(str(error))
        if name := model.tokenizer:
            tokenizer = self.memo(name, lambda: hub.locate("model.tokenizer", name, "main", "tokenizer_config.json"))
        elif source and source.inherited:
            tokenizer = hub.ModelSource(source.name, Path(source.inherited.tokenizer), None)
        if not (tokenizer or source):
            notes.deferred.append("Prompt lengths need the tokenizer. Until then dataset.max_prompt_length stands in.")
        auxiliary = {}
        for role, one in auxiliary_models(config).items():
            try:
                auxiliary[role] = self.locate(one.key, one.path, one.revision, config)
            except hub.Unavailable as error:
                notes.blockers.append(str(error))
        return self._note_parents(Sources(source, tokenizer or source, auxiliary), notes)

    def find_again(self, config: RunConfig, record: Record, notes: Notes) -> Sources:
        """Locate an existing run's policy, tokenizer and auxiliary models from the paths in `record`, its run.json."""
        model = hub.relocate("model.path", config.model.path, record.model)
        named = auxiliary_models(config).items()
        auxiliary = {role: hub.relocate(one.key, one.path, record.helpers[role]) for role, one in named}
        tokenizer = hub.ModelSource(model.name, Path(record.model.tokenizer), None)
        return self._note_parents(Sources(model, tokenizer, auxiliary), notes)

    def locate(self, key: str, path: str, revision: str, config: RunConfig) -> hub.ModelSource:
        """Locate the model that the setting `key` names: another run's, a folder of adapters, or a whole model."""

        def look() -> hub.ModelSource:
            if key not in NEVER_A_RUN and (saved := self._saved(path, config)):
                files = saved.files(Store(config.runs_dir).shared, merge=merge)
                return hub.relocate(key, path, files)
            markers = ["config.json", hub.ADAPTER_CONFIG] if key not in NEVER_A_RUN else []
            source = hub.locate(key, path, revision, *markers)
            if markers and source.holds_adapters:
                return as_a_model(source, config, Store(config.runs_dir).shared, merge=merge)
            if not source.commit:
                hub.fetch_weights(source)  # for a local folder, this only checks that the weights are there
            return source

        merge = config.trains or key != "model.path"
        return self.memo((key, path, revision, merge, config.model.dtype, config.runs_dir), look)

    def _note_parents(self, sources: Sources, notes: Notes) -> Sources:
        """Add a note for each model that its parent run has yet to save, and return `sources`."""
        for source in sources.all:
            if (files := source.from_run) and not parents.is_saved(files):
                notes.deferred.append(self.memo(files, lambda key=source.key, files=files: _awaited(key, files)))  # type: ignore[misc]
        return sources


def _awaited(key: str, files: ModelFiles) -> str:
    """Return a message that this run will wait for another run to save the final model that the setting `key` names.

    Raises InputError if that other run is not going to save it.
    """
    parent = parents.parent_of(files)
    if Path(files.saved or "").name != FINAL:
        raise InputError(f"{key}={files.saved} does not exist. Name one of the checkpoints that run {parent.id} has.")
    [status] = statuses([parent])
    if not (status.busy and status.state != "cancelled") and not parents.is_saved(files):
        raise InputError(
            f"{key} names run {parent.id}, which is {status.state} and has no final model of step {files.step}. "
            f"Go on with it first (launch resume {parent.id}), or name a checkpoint, as {parent.id}/checkpoint-N."
        )
    if parent.attempt and parent.attempt.pause_at and not parents.is_saved(files):
        raise InputError(f"{key} names run {parent.id}, whose pilot will stop short. Launch it without --pilot first.")
    return f"The weights of {key} come from run {parent.id}, which is {status.state}. This run will wait for it."
