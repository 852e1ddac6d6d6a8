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
from algorithms.models.packing_obstacles import obstacle_to_sharing
from algorithms.stock_trl.options import check_options
from launcher import scheduler
from launcher.config.own_settings import check_declared_arguments, with_own_settings
from launcher.config.points import Point, PointOrigin
from launcher.config.schema import RunConfig, flatten, to_plain
from launcher.config.secrets import refuse_secret_settings, refuse_secrets
from launcher.planning.checks.branch import branch_point_of
from launcher.planning.checks.chat_template import check_template_variables
from launcher.planning.checks.environment import EnvTrial, prompt_limit
from launcher.planning.checks.finished_plan import check_plan
from launcher.planning.checks.likely_mistakes import (
    doubts,
    doubts_about_the_rows,
    refuse_to_cut_off_thinking,
    refuse_undecided_imports,
)
from launcher.planning.checks.task_trial import TaskTrial
from launcher.planning.checks.training import check_algorithm
from launcher.planning.checks.vllm import suggest_split
from launcher.planning.defaults.automatic import with_choice, with_choices_for_the_hardware, with_the_demo_on_cpus
from launcher.planning.defaults.batch import with_batch
from launcher.planning.defaults.engine import reason_against_vllm
from launcher.planning.defaults.env_reward import with_env_reward
from launcher.planning.defaults.learning_rate import with_learning_rates
from launcher.planning.defaults.lengths import Lengths, template_thinks
from launcher.planning.defaults.stop_tokens import with_the_teachers_stop_tokens
from launcher.planning.defaults.vision import with_vision_of_the_model, with_vision_of_the_task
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
from launcher.planning.plan import Notes, Plan, Sources
from launcher.planning.preview import previews, previews_of
from launcher.planning.sizing.batch_sizes import Workload
from launcher.planning.sizing.forecast import Forecast
from launcher.planning.sizing.images import expected_images
from launcher.planning.sizing.remedies import explain_overflow, first_that_fits
from launcher.planning.sizing.step_time import Speed
from launcher.planning.slurm.placement import place
from launcher.planning.slurm.request import build_request, check_request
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

USUAL_HELD_OUT = 500  # rows assumed for a held-out set that cannot be read here


class Planner:
    """Plans runs, and caches the work that the points of a sweep have in common."""

    def __init__(self) -> None:
        self._memo = Memo()
        self._finder = Finder(self._memo)
        self._secrets = secrets_in_environment()
        self._catalogues: dict[Path, Catalogue] = {}

    def plan(self, point: Point, *, ask_slurm: bool = True) -> Plan:
        """Check one run's config, derive the settings that it leaves unset, and find the matching run if one exists.

        Raises InputError if the run cannot work. With `ask_slurm`, SLURM is asked whether it would accept the job.
        """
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
        plan = self._fit(replace(point, config=config), sources, data, notes, env)
        plan.reward_check = reward_check
        plan.user_code = user_code
        self._identify(plan)
        if checkpoint and trunk and data:
            plan.branch_point = branch_point_of(plan, trunk, checkpoint)
            plan.forecast = plan.forecast.branched_from(trunk, plan.branch_point.step)
        self._check(plan, ask_slurm=ask_slurm)
        notes.warnings += doubts(plan)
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

    def replan(self, run: Run, config: RunConfig) -> Plan:
        """Plan an existing run again with its stored data and models. Its hardware or length may have changed."""
        record = run.record
        notes = Notes()
        config = with_the_demo_on_cpus(with_own_settings(config))
        refuse_if_changed(run)
        sources = self._finder.find_again(config, record, notes)
        examples = run.shared / record.examples
        if not examples.exists():
            raise InputError(f"{examples} is gone, and run {run.id} needs it. Give its launch command again.")
        data = self._memo(("stored", examples), lambda: Prepared(Splits.read(examples), Findings()))
        plan = self._fit(Point(config, record.overrides, record.swept, record.name), sources, data, notes)
        plan.user_code = self.user_code(config)
        plan.id = run.id
        plan.run = run
        plan.forecast = replace(plan.forecast, first_step=record.branch.step)
        self._check(plan)
        return plan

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

    def _identify(self, plan: Plan) -> None:
        """Set `plan.identity`, which is all that decides the run's result, and look for an existing run that has it.

        `plan.run` becomes that run or None, and `plan.id` that run's id or an unused one.
        """
        config = plan.config
        sources = plan.sources
        catalogue = self.catalogue(Store(config.runs_dir))
        inputs = {digests.MODEL: config.model.path} | {role: one.path for role, one in auxiliary_models(config).items()}
        if sources.model:  # a model out of reach is identified by its name, which still tells a sweep's points apart
            files = plan.model_files, plan.auxiliary_files
            inputs |= self._memo(("digests", files), lambda: digests.of_models(*files))
        inputs[digests.EXAMPLES] = plan.data.fingerprint if plan.data else digest(to_plain(config.dataset))
        if (origin := plan.point.origin) and origin.checkpoint:
            inputs[digests.CHECKPOINT] = branching.digest_of(origin.checkpoint, has_own_rate=origin.has_own_rate)
        user_code = digests.of_user_code(config, lambda file: digests.of_snapshot(plan.user_code[file]))
        plan.identity = Identity.of(config, inputs, user_code, digests.revisions_of(config), plan.point.swept)
        plan.run = catalogue.find(plan.identity)
        plan.id = plan.run.id if plan.run else catalogue.free_id(plan.identity.name)
        if not plan.run and plan.data and sources.model:
            plan.notes.earlier_run = catalogue.account_of_earlier_run(plan.identity, config, plan.point.overrides)

    def _fit(
        self, point: Point, sources: Sources, data: Prepared | None, notes: Notes, env: EnvTrial | None = None
    ) -> Plan:
        """Choose the run's hardware and batch sizes, and return its plan, whose config records the choices made."""
        config = point.config
        refuse_secret_settings(flatten(to_plain(config)), self._secrets)
        prompt = (data and data.splits.statistics.longest_prompt) or config.dataset.max_prompt_length
        seen = len(env.first.prompt_ids) if env and env.first else 0
        if config.envs_write_prompts:
            prompt = max(prompt, seen, prompt_limit(config, self._architecture(config, sources.model).context))
        if data:
            held_out = {name: len(rows) for name, rows in data.splits.evaluated.items()}
        else:
            held_out = _expected_held_out(config)
        images = expected_images(config, data, prompt, env.images if env else None)
        auxiliary = self._auxiliary_sizes(config, sources)
        named = {"": sources.model} | sources.auxiliary
        merges = tuple(role for role, source in named.items() if source and source.needs_merging)

        def estimate(config: RunConfig) -> Workload:
            model = self._architecture(config, sources.model)
            shared = _obstacle(config, model, prompt) is None
            placement = place(config.hardware, config.rollout.vllm.server_gpus)
            against = reason_against_vllm(config, model, placement)
            return Workload(config, model, placement, prompt, shared, auxiliary, merges, against, held_out, images)

        workload = first_that_fits(config, estimate)
        obstacle = _obstacle(config, workload.model, prompt)
        if obstacle is None:
            notes.deferred.append("That sharing prompts matches the model's own forward pass needs the weights.")
        request = None
        if workload.placement.executor == "slurm":
            request = build_request(
                config.hardware, workload.placement, workload.host_bytes, workload.host_and_disk.checkpoint_bytes
            )
        free_disk = self._memo(("disk", config.runs_dir), lambda: _free_disk(Path(config.runs_dir)))
        typical = data.splits.statistics.median_prompt if data and sources.tokenizer else prompt
        speed = Speed(workload, max(typical, seen), env)
        forecast = Forecast(speed, _max_steps(config, data), request.working_seconds if request else None)
        if classifier := auxiliary.get("classifier"):
            output = "logit" if classifier.outputs == 1 else "probability"
            config = with_choice(config, "reward.model.output", output, "by the number of the model's outputs")
        point = replace(point, config=with_choices_for_the_hardware(config, workload))
        plan = Plan(point, "", workload, obstacle, sources, data, None, {}, request, free_disk, notes, forecast)
        plan.env_trial = env
        plan.server_split = suggest_split(speed, estimate)
        plan.overflow = None if workload.fits else functools.partial(explain_overflow, workload, estimate)
        return plan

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
        """Run the checks that need a finished plan, such as of memory, time and disk. Raises InputError if one fails.

        Set `plan.run` first: an existing run's measurements replace the estimates.
        """
        plan.forecast = plan.forecast.informed_by(plan.run)
        check_plan(plan)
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


def _max_steps(config: RunConfig, data: Prepared | None) -> int | None:
    """The number of training steps, or None if it depends on data that cannot be read here."""
    if not config.trains:
        return 0
    return config.total_steps(len(data.splits.train)) if data else config.train.max_steps


def _expected_held_out(config: RunConfig) -> dict[str, int]:
    """A guess at the number of rows in each held-out set, for data that cannot be read here."""
    size = config.dataset.eval_size
    own = 0
    if config.train.evaluates:
        own = config.eval.limit or (int(size) if size >= 1 else USUAL_HELD_OUT)
    return {"": own} | {name: one.eval.limit or USUAL_HELD_OUT for name, one in config.eval_sets.items()}


def _obstacle(config: RunConfig, model: Architecture, prompt: int) -> str | None:
    """Why a group's completions cannot share one forward pass over their prompt, or None if they can."""
    if config.uses_stock_trl:
        return f"{config.algo.runner.name} runs each row whole"
    if not config.model.shared_prefix:
        return "model.shared_prefix is off"
    return obstacle_to_sharing(model.config, prompt + config.longest_completion(prompt), sees=config.model.sees)


def _free_disk(runs_dir: Path) -> float:
    """The free bytes on the file system of `runs_dir`. Refuses a folder that cannot be written."""
    existing = next(folder for folder in (runs_dir, *runs_dir.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"runs_dir={runs_dir} cannot be written, because {existing} is not a writable folder.")
    return shutil.disk_usage(existing).free
