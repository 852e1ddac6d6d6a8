"""Turn the points of a command into checked plans."""

import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from algorithms.config.auxiliary_models import auxiliary_models, frozen_models
from algorithms.data.cache import Prepared
from algorithms.data.examples import Example
from algorithms.data.reader import Findings
from algorithms.data.stored import Splits
from algorithms.models.loading import load_tokenizer
from algorithms.stock_trl.options import check_options
from launcher import scheduler
from launcher.config.own_settings import check_declared_arguments, with_own_settings
from launcher.config.points import Point, PointOrigin
from launcher.config.schema import RunConfig, flatten, to_plain
from launcher.config.secrets import refuse_secret_settings, refuse_secrets
from launcher.planning.checks.branch import branch_point_of
from launcher.planning.checks.chat_template import check_template_variables
from launcher.planning.checks.environment import EnvTrial
from launcher.planning.checks.finished_plan import CHECKS, CHECKS_OF_EACH_RUN
from launcher.planning.checks.likely_mistakes import (
    doubts,
    doubts_about_the_rows,
    refuse_to_cut_off_thinking,
    refuse_undecided_imports,
)
from launcher.planning.checks.task_trial import TaskTrial
from launcher.planning.checks.training import check_algorithm
from launcher.planning.defaults.automatic import with_the_demo_on_cpus
from launcher.planning.defaults.batch import with_batch
from launcher.planning.defaults.env_reward import with_env_reward
from launcher.planning.defaults.learning_rate import with_learning_rates
from launcher.planning.defaults.lengths import Lengths, template_thinks
from launcher.planning.defaults.stop_tokens import with_the_teachers_stop_tokens
from launcher.planning.defaults.vision import with_vision_of_the_model, with_vision_of_the_task
from launcher.planning.fitting import Fitting
from launcher.planning.inputs import hub
from launcher.planning.inputs.ancestry import ancestors_of
from launcher.planning.inputs.architecture import Architecture, inspect_model, known_models
from launcher.planning.inputs.auxiliary_models import (
    AuxiliarySize,
    check_same_vocabulary,
    inspect_auxiliary,
    known_frozen,
)
from launcher.planning.inputs.sources import Finder
from launcher.planning.inputs.stored_examples import can_take_examples, refuse_data_that_was_left_out, stored_examples
from launcher.planning.memo import Memo
from launcher.planning.packs.shape import Shape
from launcher.planning.plan import Notes, Plan, Sources
from launcher.planning.preview import previews, previews_of
from launcher.planning.slurm.request import check_request
from launcher.planning.tuning import all_but_the_tuning, tuned_for
from launcher.runs import branching, digests, snapshot
from launcher.runs.follow_moved_run import followed
from launcher.runs.identity import Identity
from launcher.runs.inputs import refuse_if_changed
from launcher.runs.matching import Catalogue
from launcher.runs.run import Run
from launcher.runs.store import Store
from launcher.terminal import as_overrides
from rewards import plugins
from rewards.config import DATASET_COLUMN
from rewards.disk_cache import digest
from rewards.errors import InputError, describe
from rewards.secrets import secrets_in_environment
from rewards.setting_marks import CODE


class Planner:
    """Plans runs, and caches the work that the points of a sweep have in common."""

    def __init__(self) -> None:
        self._memo = Memo()
        self._drafts = Memo()
        self._finder = Finder(self._memo)
        self._secrets = secrets_in_environment()
        self._catalogues: dict[Path, Catalogue] = {}

    def plan(self, point: Point, shape: Shape | None = None, *, ask_slurm: bool = True) -> Plan:
        """Check one run's config, derive the settings that it leaves unset, and find the matching run if one exists.

        Raises InputError if the run cannot work. `shape` is the run's part of an allocation that it shares. With
        `ask_slurm`, SLURM is asked whether it would accept the job.
        """
        draft = self._drafts((all_but_the_tuning(point), shape), lambda: self._draft(point, shape))
        plan = tuned_for(point, draft)
        plan.in_shape = functools.partial(self.plan, point, ask_slurm=False)
        self._find_the_run(plan)
        if point.origin and (checkpoint := point.origin.checkpoint) and plan.data:
            trunk = self._origin(checkpoint.parent)
            plan.branch_point = branch_point_of(plan, trunk, checkpoint)
            plan.forecast = plan.forecast.branched_from(trunk, plan.branch_point.step)
        self._check(plan, ask_slurm=ask_slurm)
        plan.notes.warnings += doubts(plan)
        return plan

    def _draft(self, point: Point, shape: Shape | None) -> Plan:
        """Plan a run as far as that depends neither on its TUNING settings, such as the seed, nor on existing runs."""
        refuse_undecided_imports(point)
        notes = Notes()
        user_code = self.user_code(point.config)
        config = with_the_demo_on_cpus(with_env_reward(self._finder.with_runs_resolved(point.config)))
        check_algorithm(config.algo)
        self._memo(("declared", config.reward), lambda: check_declared_arguments(config.reward))
        sources = self._finder.find(config, notes)
        config = with_vision_of_the_model(config, self._architecture(config, sources.model))
        tokenizer = sources.tokenizer and self._tokenizer(sources.tokenizer, config)
        if tokenizer:
            notes.warnings += self._memo(
                ("variables", config.model, sources.tokenizer),
                lambda: [*check_template_variables(config.model, tokenizer)],
            )
        config = with_the_teachers_stop_tokens(config, sources, self._memo)
        model = self._architecture(config, sources.model)
        lengths = Lengths(config, model.context, self._thinks(config, sources.tokenizer, tokenizer))
        refuse_to_cut_off_thinking(point, lengths)
        parent = sources.model.from_run if sources.model else None
        checkpoint = point.origin.checkpoint if point.origin else None
        trunk = self._origin(checkpoint.parent) if checkpoint else None
        ancestors = self._memo(("ancestors", parent, checkpoint), lambda: ancestors_of(parent, trunk))
        stored = self._stored_examples(point.origin, config, sources) if point.origin else None
        trial = TaskTrial(self._memo, sources.tokenizer, tokenizer, [*user_code.values()], notes, ancestors, stored)
        data = trial.read(lengths.for_reading())
        config = with_vision_of_the_task(lengths.fitted_to(data), tokenizer, data)
        config = with_learning_rates(config, model.parameters)
        config = with_batch(config, len(data.splits.train) if data else None)
        reward_check = env = None
        if data:
            config, reward_check, env = trial.try_rewards(config, data)
        if env and env.first:
            config = lengths.with_room_for(config, len(env.first.prompt_ids))
        if config.is_supervised and config.algo.args:
            examples = data.splits.train[:2] if data else []
            self._memo((config.algo, sources.tokenizer), lambda: check_options(config.algo, tokenizer, examples))
        plan = self._fitting(replace(point, config=config), sources, data, env).plan(notes, shape)
        plan.reward_check = reward_check
        plan.user_code = user_code
        plan.identity = self._identity(plan)
        for check in CHECKS:
            check(plan)
        if data and tokenizer:
            self._preview(plan, data, tokenizer, env.first if env and config.envs_write_prompts else None)
        if data and data.splits.statistics.highest_token >= plan.workload.model.vocabulary:
            raise InputError("The tokenizer gives ids that the model has no embedding for. Check model.tokenizer.")
        self._check_frozen_vocabularies(plan, config)
        return plan

    def _origin(self, folder: Path) -> Run:
        """The existing run in this folder, with the paths at which its files are now."""
        return self._memo(("origin", folder), lambda: followed(Run(folder)))

    def _stored_examples(self, origin: PointOrigin, config: RunConfig, sources: Sources) -> Prepared | None:
        """The examples of the run that a new one is based on, if the new one takes those and reads no data file."""
        run = self._origin(origin.folder)
        if not (sources.tokenizer and can_take_examples(origin, self._memo(run.folder, run.config), config)):
            refuse_data_that_was_left_out(config)
            return None
        tokenizer = digests.of_folder(Path(sources.tokenizer.folder), digests.SMALL_FILES)
        if run.record.inputs.get(digests.TOKENIZER, tokenizer) != tokenizer:
            return None
        key = "examples of", run.folder, config.trains
        return self._memo(key, lambda: stored_examples(run, with_training_rows=config.trains))

    def _preview(self, plan: Plan, data: Prepared, tokenizer: Any, after_reset: Example | None) -> None:
        """Decode the first examples into `plan.previews`, and add warnings about the text that the model will read.

        `after_reset` is the first example once an environment's reset has added to its prompt. If given, it is the
        only one of its dataset that is previewed, since the other prompts lack that text.
        """
        rows = data.splits.train or data.splits.held_out or data.splits.everything
        plan.previews = self._memo(data.splits.file, lambda: previews_of(data.splits, tokenizer))
        if after_reset:
            part = after_reset.columns.get(DATASET_COLUMN)
            played = previews([after_reset], tokenizer)[0]
            by_part = [played._replace(part=part) if one.part == part else one for one in plan.previews if one.part]
            plan.previews = by_part or [played]
        plan.notes.warnings += self._memo(
            ("as read", data.splits.file, [*plan.user_code]), lambda: doubts_about_the_rows(plan, rows, tokenizer)
        )

    def _check_frozen_vocabularies(self, plan: Plan, config: RunConfig) -> None:
        """Check that each frozen model has the vocabulary of the model whose samples it scores."""
        sources = plan.sources
        for role, named in frozen_models(config).items():
            sampler = sources.auxiliary.get(named.scores) if named.scores else sources.tokenizer
            frozen = sources.auxiliary.get(role)
            if sampler and frozen:
                check = functools.partial(check_same_vocabulary, config, frozen, sampler, plan.workload.auxiliary[role])
                if warning := self._memo((frozen, sampler), check):
                    plan.notes.warnings.append(warning)

    def plan_each(self, points: Sequence[Point]) -> list[Plan]:
        """Plan each config of a sweep, and return one plan for each distinct run.

        An InputError names the config at fault.
        """
        plans: dict[str, Plan] = {}
        self._drafts = Memo()  # SLURM and the runs that they wait for may have changed
        for catalogue in self._catalogues.values():
            catalogue.refresh()
        with contextlib.redirect_stdout(sys.stderr):  # a user's reward may print
            for point in points:
                try:
                    plan = self.plan(point)
                except InputError as error:
                    values = point.run_name or as_overrides(point.swept)
                    raise type(error)(f"At the point {values}: {error}" if values else str(error)) from error
                first = plans.setdefault(plan.id, plan)  # 1e-3 and 0.001 are one point
                if first.point.name != point.name and point.config.trains:
                    raise InputError(f"The points {first.point.name} and {point.name} are the same run. Change one.")
        for plan in plans.values():
            plan.runs_on_the_disk = len(plans)
        return list(plans.values())

    def forget_refusals(self) -> None:
        """Drop the cached InputErrors. A long-lived planner must check again, since SLURM may only have been busy."""
        self._memo.forget_refusals()

    def catalogue(self, store: Store) -> Catalogue:
        """The index for finding existing runs in a runs folder, built once and shared by all plans for that folder."""
        if store.folder not in self._catalogues:
            self._catalogues[store.folder] = Catalogue(store)
            self._catalogues[store.folder].refresh()
        return self._catalogues[store.folder]

    def replan(self, run: Run, config: RunConfig, shape: Shape | None = None) -> Plan:
        """Plan an existing run again with its stored data and models. Its hardware or length may have changed."""
        record = run.record
        notes = Notes()
        again = functools.partial(self._replan_with, dict(plugins.frozen_copies), run, config)
        config = with_the_demo_on_cpus(with_own_settings(config))
        refuse_if_changed(run)
        sources = self._finder.find_again(config, record, notes)
        examples = run.shared / record.examples
        if not examples.exists():
            raise InputError(f"{examples} is gone, and run {run.id} needs it. Give its launch command again.")
        data = self._memo(("stored", examples), lambda: Prepared(Splits.read(examples), Findings()))
        point = Point(config, record.overrides, record.swept, record.name)
        plan = self._fitting(point, sources, data).plan(notes, shape)
        plan.user_code = self.user_code(config)
        plan.id = run.id
        plan.run = run
        plan.forecast = replace(plan.forecast, first_step=record.branch.step)
        plan.in_shape = again
        for check in CHECKS:
            check(plan)
        self._check(plan, ask_slurm=shape is None)
        return plan

    def _replan_with(self, frozen_copies: dict[Path, Path], run: Run, config: RunConfig, shape: Shape) -> Plan:
        with plugins.using_copies(frozen_copies):
            return self.replan(run, config, shape)

    def user_code(self, config: RunConfig) -> dict[Path, snapshot.Snapshot]:
        """Copy each of the user's files that the config names, with its local imports. All but scripts are executed.

        Returns the in-memory copies by file. Raises InputError for code that holds a secret.
        """
        imported = {file for files in snapshot.user_files_by_setting(config, [CODE]).values() for file in files}

        def freeze(file: Path) -> snapshot.Snapshot:
            if file in imported:
                plugins.run_file(file)
            elif not plugins.frozen_copies.get(file, file).is_file():
                raise InputError(f"{file} does not exist. Give the path of your agent's script in env.command.")
            code = snapshot.user_code(plugins.frozen_copies.get(file, file))
            for name, content in code.files.items():
                refuse_secrets(str(file.parent / name), content.decode(errors="replace"), self._secrets)
            return code

        return {
            file: self._memo((file, plugins.frozen_copies.get(file)), functools.partial(freeze, file))
            for file in snapshot.user_files(config)
        }

    def _tokenizer(self, source: hub.ModelSource, config: RunConfig) -> Any:
        def load() -> Any:
            if not source.has_tokenizer:
                raise InputError(f"{source.name} has no tokenizer files. Set model.tokenizer to a model that has.")
            try:
                return load_tokenizer(str(source.folder), config.model)
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"Cannot load the tokenizer of {source.name}: {describe(error):.200}") from error

        model = config.model
        options = model.tokenizer_kwargs, model.chat_template, model.image_processor_kwargs, model.vision == "off"
        return self._memo(("tokenizer", source, *options), load)

    def _thinks(self, config: RunConfig, source: hub.ModelSource | None, tokenizer: Any) -> bool:
        """Whether the model reasons before it answers, by its chat template or else by known_models.yaml."""
        variables = config.model.chat_template_kwargs
        if tokenizer:
            return self._memo(("thinks", config.model, source), lambda: template_thinks(tokenizer, variables))
        return bool(known_models()[config.model.path].get("thinks") and variables.get("enable_thinking", True))

    def _identity(self, plan: Plan) -> Identity:
        """All that decides a planned run's result, by which an existing run is found."""
        config = plan.config
        inputs = {digests.MODEL: config.model.path} | {role: one.path for role, one in auxiliary_models(config).items()}
        if plan.sources.model:  # one out of reach is identified by its name, which still tells a sweep's points apart
            files = plan.model_files, plan.auxiliary_files
            inputs |= self._memo(("digests", files), lambda: digests.of_models(*files))
        inputs[digests.EXAMPLES] = plan.data.fingerprint if plan.data else digest(to_plain(config.dataset))
        if (origin := plan.point.origin) and origin.checkpoint:
            inputs[digests.CHECKPOINT] = branching.digest_of(origin.checkpoint, has_own_rate=origin.has_own_rate)
        user_code = digests.of_user_code(config, lambda file: digests.of_snapshot(plan.user_code[file]))
        return Identity.of(config, inputs, user_code, digests.revisions_of(config), plan.point.swept)

    def _find_the_run(self, plan: Plan) -> None:
        """Set `plan.run` to the run with the plan's identity, if any, and `plan.id` to its id or a free one."""
        assert plan.identity
        catalogue = self._memo(plan.config.runs_dir, lambda: self.catalogue(Store(plan.config.runs_dir)))
        plan.run = catalogue.find(plan.identity)
        plan.id = plan.run.id if plan.run else catalogue.free_id(plan.identity.name)
        if not plan.run and plan.data and plan.sources.model:
            plan.notes.earlier_run = catalogue.account_of_earlier_run(plan.identity, plan.config, plan.point.overrides)

    def _fitting(self, point: Point, sources: Sources, data: Prepared | None, env: EnvTrial | None = None) -> Fitting:
        config = point.config
        refuse_secret_settings(flatten(to_plain(config)), self._secrets)
        auxiliary = self._auxiliary_sizes(config, sources)
        free_disk = self._memo(("disk", config.runs_dir), lambda: _free_disk(Path(config.runs_dir)))
        architecture = functools.partial(self._architecture, source=sources.model)
        return Fitting(point, sources, data, env, auxiliary, architecture, free_disk)

    def _auxiliary_sizes(self, config: RunConfig, sources: Sources) -> dict[str, AuxiliarySize]:
        """Check and size each model other than the policy, keyed by its use in the run, such as `judge`.

        A frozen model, such as a teacher, whose files cannot be fetched is sized from known_models.yaml.
        """
        auxiliary = {
            name: self._memo(
                (name, source, config.reward, config.eval, config.model, config.algo, config.rollout, config.dataset),
                functools.partial(inspect_auxiliary, name, config, source),
            )
            for name, source in sources.auxiliary.items()
        }
        for role, one in frozen_models(config).items():
            if role not in auxiliary and one.path in self._memo("known models", known_models):
                auxiliary[role] = self._memo((one, config.model), functools.partial(known_frozen, config, one))
        return auxiliary

    def _check(self, plan: Plan, *, ask_slurm: bool = True) -> None:
        """Check a run's schedule, memory, time and disk. Raises InputError if one fails.

        Set `plan.run` first: an existing run's measurements replace the estimates.
        """
        plan.forecast = plan.forecast.informed_by(plan.run)
        for check in CHECKS_OF_EACH_RUN:
            check(plan)
        if plan.overflow:
            if plan.config.hardware.check_memory and not plan.forecast.measured:
                raise InputError(plan.overflow())
            is_measured = plan.forecast.measured
            excuse = "the run has been measured to fit so far" if is_measured else "hardware.check_memory is off"
            plan.notes.warnings.append(f"The memory estimate is over what the device has, and {excuse}.")
        if ask_slurm:
            self._ask_slurm(plan)

    def _ask_slurm(self, plan: Plan) -> None:
        """Ask SLURM whether it would accept the plan's job, and raise InputError if not.

        If other problems already block the launch, the error joins them instead, so that the plan can still be shown.
        """
        request = plan.request
        notes = plan.notes
        if request and scheduler.ping() == "up":
            try:
                self._memo(request, lambda: check_request(request))
            except InputError as error:
                if not notes.blockers:  # otherwise this is a plan for some other machine, and still worth showing
                    raise
                notes.blockers.append(str(error))

    def _architecture(self, config: RunConfig, source: hub.ModelSource | None) -> Architecture:
        model = config.model if config.model.sees else replace(config.model, vision="off")
        return self._memo((model, source), lambda: inspect_model(model, source.folder if source else None))


def _free_disk(runs_dir: Path) -> float:
    """The free bytes on the file system of `runs_dir`. Refuses a folder that cannot be written."""
    existing = next(folder for folder in (runs_dir, *runs_dir.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"runs_dir={runs_dir} cannot be written, because {existing} is not a writable folder.")
    return shutil.disk_usage(existing).free
