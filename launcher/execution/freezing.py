"""Write a plan to disk: the run's folder, and snapshots of its data and code. Call under the store's lock."""

import functools
import getpass
from dataclasses import dataclass, field
from pathlib import Path

from algorithms.config.job import ModelFiles
from launcher.planning.memo import Memo
from launcher.planning.plan import Plan
from launcher.runs import digests, inputs, migrations, snapshot
from launcher.runs.follow_moved_run import examples_with_databases_moved
from launcher.runs.privacy import closed_to, kept_from
from launcher.runs.run import Attempt, Record, Run, now
from launcher.runs.store import Store


@dataclass
class Freezer:
    """Creates and updates run folders from plans, and stores copies of the data and code that each run uses."""

    store: Store
    new_code: bool
    _memo: Memo = field(default_factory=Memo)

    def create(self, plan: Plan, run_id: str, suffix: str, sweep: str | None) -> Run:
        """Create the folder and record of a new run. `suffix` is added to its name, to tell a sweep's runs apart."""
        assert plan.identity and plan.data
        withheld = self._withheld(plan)
        record = Record(
            id=run_id,
            name=plan.point.run_name or (plan.config.name or plan.point.label) + suffix,
            point=plan.point.name,
            created=now(),
            overrides=plan.point.overrides,
            sweep=sweep,
            swept=plan.point.swept,
            model=plan.model_files,
            helpers=plan.auxiliary_files,
            examples=self.store.keep_examples(plan.data.splits, withheld),
            home=str(self.store.folder),
            first_folder=str(self.store.folder / run_id),
            inputs=plan.identity.inputs,
        )
        record.checksums = self._checksums(record)
        if not (point := plan.branch_point):
            return self.store.create(record, plan.config, withheld)
        record.branch = point.branch
        fill = functools.partial(point.copy_into, folder=self.store.folder / run_id)
        return self.store.create(record, plan.config, withheld, fill)

    def update(self, run: Run, plan: Plan) -> None:
        """Rewrite an existing run's record and config before it is launched again: current format, paths and settings.

        The run must have been passed through `followed`, which corrects its paths in case its folder has moved.
        """
        assert plan.data
        record = run.record
        if plan.identity:  # a launch command matched this run, so the run takes that command's inputs
            record.inputs = plan.identity.inputs
            if not self._can_keep_its_examples(record, plan):
                record.examples = self.store.keep_examples(plan.data.splits, closed_to(run.folder))
        else:
            migrations.add_digests(run)
            if run.moved_databases:
                record.examples = self.store.keep_examples(examples_with_databases_moved(run), closed_to(run.folder))
        if run.config_file.exists():
            migrations.add_code_digests(run)
        record.model = _kept_or_planned(record.model, plan.model_files)
        record.helpers = {
            role: _kept_or_planned(record.helpers.get(role), files) for role, files in plan.auxiliary_files.items()
        }
        record.home = str(self.store.folder)
        record.checksums = self._checksums(record)
        run.logs.mkdir(exist_ok=True)
        run.save_config(plan.config)
        run.save_record()

    def attempt(self, run: Run, plan: Plan) -> Attempt:
        """Build the record of the run's next attempt (one launch or resume), and store a copy of the code that it runs.

        The last attempt's copy is reused if it exists and has the current config schema, unless `new_code` is set.
        """
        shared = self.store.shared
        last = run.attempt
        schema = snapshot.schema_digest(migrations.FORMAT_VERSION)
        if last and not self.new_code and last.schema == schema and (shared / last.code).exists():
            code = last.code
            revisions = last.revisions
        else:
            code = snapshot.product_code().store(shared)
            revisions = digests.revisions_of(plan.config)
        return Attempt(
            number=len(run.record.attempts) + 1,
            submitted=now(),
            executor=plan.placement.executor,
            user=getpass.getuser(),
            directory=str(Path.cwd()),
            nodes=plan.placement.nodes,
            ranks_per_node=plan.placement.ranks_per_node,
            on_gpu=plan.placement.on_gpu,
            sizes=plan.sizes,
            code=code,
            user_code={str(file): f"{copy.store(shared)}/{copy.first_name}" for file, copy in plan.user_code.items()},
            versions=snapshot.library_versions(),
            warning_seconds=plan.request.warning_seconds if plan.request else None,
            job_seconds=plan.request.working_seconds if plan.request else None,
            max_requeues=plan.config.hardware.max_requeues,
            workload=plan.workload.fingerprint,
            clusters=plan.request.clusters if plan.request else None,
            schema=schema,
            user_digests=digests.of_user_code(plan.config, lambda file: digests.of_snapshot(plan.user_code[file])),
            revisions=revisions,
        )

    def _withheld(self, plan: Plan) -> int:
        """Return the permission bits to remove from the run's files, to keep them as private as their sources.

        The sources are the run's data, and any run whose weights or examples it takes.
        """
        config = plan.config
        datasets = [*config.dataset.parts().values(), *(one.dataset for one in config.eval_sets.values())]
        named = [path for dataset in datasets for path in (dataset.path, dataset.eval_path, dataset.db_root)]
        named += [config.rollout.tools.search_corpus, config.reward.reconstruction.tfidf_corpus]
        named += [str(Path(source.from_run.saved or "").parent) for source in plan.sources.all if source.from_run]
        if origin := plan.point.origin:
            named.append(str(origin.folder) if origin.keeps_examples else None)
        paths = [Path(path) for path in named if path and Path(path).is_absolute()]
        return self._memo(("withheld", paths), lambda: kept_from(paths, self.store.folder))

    def _can_keep_its_examples(self, record: Record, plan: Plan) -> bool:
        """Whether a run's stored copy of its prepared dataset still exists, with the same database paths as the plan's.

        Keeping it is preferred, since examples that are prepared again may contain another date.
        """
        assert plan.data
        own = self.store.shared / record.examples
        return own.exists() and self._databases(own) == self._databases(plan.data.splits.file)

    def _databases(self, examples: Path) -> list[str]:
        return self._memo(examples, lambda: inputs.databases_of(examples))

    def _checksums(self, record: Record) -> dict[str, dict[str, str]]:
        """Return the checksums of the models and databases that a run's record refers to."""
        models = [found for files in (record.model, *record.helpers.values()) for found in inputs.models_of(files)]
        every = [*models, *((inputs.DATABASE, path) for path in self._databases(self.store.shared / record.examples))]
        return self._memo(every, lambda: inputs.checksums(every))


def _kept_or_planned(kept: ModelFiles | None, planned: ModelFiles) -> ModelFiles:
    """Choose a resumed run's model files: `kept`, from its record, if already merged with adapters, else `planned`.

    This avoids merging the same adapters again under another name.
    """
    is_merged = kept and kept.base and not kept.adapter and Path(kept.weights).exists()
    return kept if kept and is_merged and kept.tokenizer == planned.tokenizer else planned
