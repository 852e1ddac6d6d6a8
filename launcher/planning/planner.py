"""Plan runs. What the points of a sweep have in common is worked out once."""

import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from algorithms.config.helpers import helpers_of
from algorithms.data.examples import Splits
from algorithms.data.prepare import Prepared, prepare, what_decides_the_data
from algorithms.data.task import Findings
from algorithms.models.loading import load_tokenizer
from algorithms.models.sharing import obstacle_to_sharing
from launcher import scheduler
from launcher.config.points import Point
from launcher.config.schema import RunConfig, flatten, to_plain
from launcher.config.secrets import refuse_secrets, secrets_in_environment
from launcher.planning import checks, hub
from launcher.planning.architecture import Architecture, inspect_model, known_models
from launcher.planning.helpers import inspect_helper
from launcher.planning.memory import Workload
from launcher.planning.placement import place
from launcher.planning.plan import Notes, Plan, Sources
from launcher.planning.remedies import explain_overflow
from launcher.planning.reward_check import check_reward
from launcher.planning.slurm_request import build_request, check_request
from launcher.runs import identity, snapshot
from launcher.runs.run import Run
from rewards.support import plugins
from rewards.support.errors import InputError, MissingInput, describe

T = TypeVar("T")


class Planner:
    def __init__(self) -> None:
        self._results: dict[str, Any] = {}
        self._secrets = secrets_in_environment()

    def _once(self, key: object, work: Callable[[], T]) -> T:
        """Do the work, or give the result or the refusal that it had for an equal key."""
        name = repr(key)
        if name not in self._results:
            try:
                self._results[name] = work()
            except InputError as error:
                self._results[name] = error
        if isinstance(self._results[name], InputError):
            raise self._results[name]
        return cast(T, self._results[name])

    def plan(self, point: Point) -> Plan:
        config, notes = point.config, Notes()
        user_code = self.user_code(config)
        checks.check_algorithm(config.algo)
        sources = self._sources(config, notes)
        tokenizer = sources.tokenizer and self._tokenizer(sources.tokenizer, config)
        data, reward_check = self._data(config, sources.tokenizer, tokenizer, notes)
        inputs = [
            *(
                found and self._once(("fingerprint", found), found.fingerprint)
                for found in (*sources.all, sources.tokenizer)
            ),
            data and data.fingerprint,
            [code.name for code in user_code.values()],
        ]
        run_id = identity.run_id(config, inputs, point.swept)
        plan = self._fit(point, run_id, sources, data, notes)
        plan.reward_check, plan.user_code = reward_check, user_code
        if data and data.highest_token >= plan.workload.model.vocabulary:
            raise InputError("The tokenizer gives ids that the model has no embedding for. Check model.tokenizer.")
        return plan

    def replan(self, run: Run, config: RunConfig) -> Plan:
        """For a run that exists: its own data and model, on hardware or to a length that may have changed."""
        record = run.record
        source = hub.relocate("model.path", config.model.path, record.model)
        helpers = {
            name: hub.relocate(helper.key, helper.path, record.helpers[name])
            for name, helper in helpers_of(config).items()
        }
        examples = run.shared / record.examples
        if not examples.exists():
            raise InputError(f"{examples} is gone, and run {run.id} needs it. Give its launch command again.")
        data = self._once(examples, lambda: Prepared(Splits.read(examples), Findings(), ""))
        tokenizer_source = hub.Source(source.name, Path(record.model.tokenizer), None)
        point = Point(config, record.overrides, record.swept, record.name)
        return self._fit(point, run.id, Sources(source, tokenizer_source, helpers), data, Notes())

    def user_code(self, config: RunConfig) -> dict[Path, snapshot.Snapshot]:
        def freeze(file: Path) -> snapshot.Snapshot:
            plugins.run_file(file)
            code = snapshot.user_code(file)
            for name, content in code.files.items():
                refuse_secrets(str(file.parent / name), content.decode(errors="replace"), self._secrets)
            return code

        return {file: self._once(file, lambda file=file: freeze(file)) for file in snapshot.user_files(config)}  # type: ignore[misc]

    def _sources(self, config: RunConfig, notes: Notes) -> Sources:
        model = config.model
        source = tokenizer_source = None
        try:
            source = self._locate("model.path", model.path, model.revision)
        except hub.Unavailable as error:
            if model.path not in self._once("known models", known_models):
                raise
            notes.blockers.append(str(error))
        if name := model.tokenizer:
            tokenizer_source = self._once(
                name, lambda: hub.locate("model.tokenizer", name, "main", "tokenizer_config.json")
            )
        if not (tokenizer_source or source):
            notes.deferred.append("Prompt lengths need the tokenizer. Until then dataset.max_prompt_length stands in.")
        helpers = {name: self._locate(h.key, h.path, h.revision) for name, h in helpers_of(config).items()}
        return Sources(source, tokenizer_source or source, helpers)

    def _locate(self, key: str, path: str, revision: str) -> hub.Source:
        source = self._once((key, path, revision), lambda: hub.locate(key, path, revision))
        if not source.commit:
            self._once(("weights", source), lambda: hub.fetch_weights(source))  # only looks, for a local folder
        return source

    def _tokenizer(self, source: hub.Source, config: RunConfig) -> Any:
        def load() -> Any:
            if not source.has_tokenizer:
                raise InputError(f"{source.name} has no tokenizer files. Set model.tokenizer to a model that has.")
            try:
                return load_tokenizer(str(source.folder), config.model)
            except Exception as error:
                raise InputError(f"Cannot load the tokenizer of {source.name}: {describe(error):.200}") from error

        return self._once(("tokenizer", source, config.model.tokenizer_kwargs), load)

    def _data(
        self, config: RunConfig, tokenizer_source: hub.Source | None, tokenizer: Any, notes: Notes
    ) -> tuple[Prepared | None, str | None]:
        key = (what_decides_the_data(config), tokenizer_source, config.model.tokenizer_kwargs)
        try:
            data = self._once(key, lambda: prepare(config, tokenizer))
        except MissingInput as error:
            notes.blockers.append(str(error))
            notes.deferred.append("Steps, prompt lengths and the check of the reward need the data.")
            return None, None
        checked = self._once((key, config.reward), lambda: check_reward(config.reward, data.splits.train, tokenizer))
        notes.warnings += filter(None, [checked.warning])
        notes.deferred += filter(None, [checked.deferred])
        return data, checked.summary

    def _fit(
        self,
        point: Point,
        run_id: str,
        sources: Sources,
        data: Prepared | None,
        notes: Notes,
    ) -> Plan:
        """Put the run on its hardware."""
        config = point.config
        for key, value in flatten(to_plain(config)).items():
            if isinstance(value, str | list):
                refuse_secrets(key, f"{key}={value!r}", self._secrets)
        prompt = (data and data.longest_prompt) or config.dataset.max_prompt_length

        helpers = {
            name: self._once((name, source, config.reward), functools.partial(inspect_helper, name, config, source))
            for name, source in sources.helpers.items()
        }

        def estimate(config: RunConfig) -> Workload:
            model = self._architecture(config, sources.model)
            shared = _obstacle(config, model, prompt) is None
            return Workload(config, model, place(config.hardware), prompt, shared, helpers)

        workload = estimate(config)
        obstacle = _obstacle(config, workload.model, prompt)
        if obstacle is None:
            notes.deferred.append("That sharing prompts matches the model's own forward pass needs the weights.")
        request = None
        if workload.placement.executor == "slurm":
            request = build_request(config.hardware, workload.placement, workload.host_bytes, workload.checkpoint_bytes)
        free_disk = self._once(("disk", config.runs_dir), lambda: _free_disk(Path(config.runs_dir)))
        plan = Plan(point, run_id, workload, obstacle, sources, data, None, {}, request, free_disk, notes)
        checks.check(plan)
        if not workload.fits:
            if config.hardware.check_memory:
                raise InputError(explain_overflow(workload, estimate))
            notes.warnings.append("The memory estimate is over what the device has, and hardware.check_memory is off.")
        if request and scheduler.ping() == "up":
            try:
                self._once(request, lambda: check_request(request))
            except InputError as error:
                if not notes.blockers:  # otherwise this is a plan for some other machine, and still worth showing
                    raise
                notes.blockers.append(str(error))
        return plan

    def _architecture(self, config: RunConfig, source: hub.Source | None) -> Architecture:
        return self._once(
            (config.model, source), lambda: inspect_model(config.model, source.folder if source else None)
        )


def _obstacle(config: RunConfig, model: Architecture, prompt: int) -> str | None:
    if config.algo.runs_stock_trl:
        return "stock TRL runs the prompt again for each completion"
    if not config.model.shared_prefix:
        return "model.shared_prefix is off"
    return obstacle_to_sharing(model.config, prompt + config.rollout.room_after(prompt))


def _free_disk(runs_dir: Path) -> float:
    existing = next(folder for folder in (runs_dir, *runs_dir.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"runs_dir={runs_dir} cannot be written, because {existing} is not a writable folder.")
    return shutil.disk_usage(existing).free
