"""Take a new run's examples from the run that it is based on, in place of reading the data's files again."""

from dataclasses import replace
from pathlib import Path

from algorithms.data.cache import Prepared, cached
from algorithms.data.prepare import what_decides_the_data
from algorithms.data.reader import Findings
from algorithms.data.stored import Splits, Writer, digest_of_stored, held_out_split
from launcher.config.derivation import is_open
from launcher.config.points import PointOrigin
from launcher.config.schema import RunConfig, with_values
from launcher.planning.defaults.lengths import PROMPT
from launcher.runs import LEFT_OUT_OF_A_BUNDLE
from launcher.runs.follow_moved_run import examples_with_databases_moved
from launcher.runs.run import Run
from rewards.errors import InputError


def can_take_examples(origin: PointOrigin, theirs: RunConfig, config: RunConfig) -> bool:
    """Whether a run with `config` takes the stored examples of the `origin` run, whose config is `theirs`.

    It does if its settings would read the same ones, and it is a branch or a bundle's repeat, or a data file is gone.
    The caller must check that the two runs have the same tokenizer.
    """
    if not config.trains:  # an evaluation of that run's model, on the rows that the run held out
        config = replace(config, algo=theirs.algo, train=theirs.train)
    elif origin.keeps_examples and not config.train.evaluates:  # the held-out rows are not trained on even so
        config = replace(config, train=theirs.train)
    if is_open(config, PROMPT):
        config = with_values(config, {PROMPT: theirs.dataset.max_prompt_length})
    if what_decides_the_data(config) != what_decides_the_data(theirs):
        return False
    datasets = [*theirs.dataset.parts().values(), *(one.dataset for one in theirs.eval_sets.values())]
    files = [Path(path) for dataset in datasets for path in (dataset.path, dataset.eval_path) if path]
    return origin.keeps_examples or any(file.is_absolute() and not file.exists() for file in files)


def refuse_data_that_was_left_out(config: RunConfig) -> None:
    """Raise InputError if a bundle's repeat has to read its dataset's own files, which no bundle holds."""
    for dataset in config.dataset.parts().values():
        if dataset.path and LEFT_OUT_OF_A_BUNDLE in Path(dataset.path).parts and not Path(dataset.path).exists():
            raise InputError(
                f"The bundle holds its examples as its run prepared them, and these settings would read "
                f"{Path(dataset.path).name} anew. Give your copy as dataset.path=FILE, or leave those settings out."
            )


def stored_examples(run: Run, *, with_training_rows: bool) -> Prepared | None:
    """The examples that a run has stored, or None if they are gone. `run` must come from `followed`."""
    file = run.shared / run.record.examples
    if not file.exists():
        return None
    splits = examples_with_databases_moved(run) if run.moved_databases else Splits.read(file)
    if with_training_rows:
        return Prepared(splits, Findings(), digest_of_stored(splits.file, {}), _longest_target(splits))

    def write(writer: Writer, _: Findings) -> None:
        for name, examples in splits.evaluated.items():
            for example in examples:
                writer.add(held_out_split(name), example)
        writer.finish(splits.corpora)

    return cached(None, write)


def _longest_target(splits: Splits) -> int:
    if not splits.everything[0].demonstration:
        return 0
    return max(max(len(one.demonstration[1]), len(one.rejected_ids)) for one in splits.everything if one.demonstration)
