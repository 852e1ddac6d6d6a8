"""Find the earlier runs that a model descends from, and take from them what its plan needs."""

import contextlib
from collections.abc import Sequence

from algorithms.config.job import ModelFiles
from algorithms.data.cache import Prepared, cached
from algorithms.data.overlap import Ancestor
from algorithms.data.reader import Findings
from algorithms.data.stored import Splits, Writer, held_out_split
from launcher.config.schema import RunConfig
from launcher.runs.parents import parent_of
from launcher.runs.run import RECORD, Run
from rewards.errors import InputError


def ancestors_of(model: ModelFiles | None, branched_from: Run | None = None) -> tuple[Ancestor, ...]:
    """The runs whose training is in a model's weights, the latest first, as far as their folders exist.

    The line begins with the run that the new one branches from, or else with the run that saved `model`.
    """
    found: dict[str, Ancestor] = {}
    with contextlib.suppress(InputError):  # a damaged folder ends the line
        run = branched_from or _saver_of(model)
        while run and (run.folder / RECORD).exists() and str(run.folder) not in found:
            examples = run.shared / run.record.examples
            if not examples.exists():
                break
            parts = run.config().dataset.parts().values()
            wordings = tuple((part.system_prompt or "", part.prompt_template) for part in parts)
            found[str(run.folder)] = Ancestor(run.id, examples, wordings)
            run = run.branched_from or _saver_of(run.record.model)
    return tuple(found.values())


def _saver_of(model: ModelFiles | None) -> Run | None:
    return parent_of(model) if model and model.saved else None


def with_the_runs_corpus(data: Prepared, config: RunConfig, ancestors: Sequence[Ancestor]) -> Prepared:
    """Add the evaluated run's training documents to an evaluation's data, if its reward fits TF-IDF on them."""
    if config.trains or not ancestors or "tfidf" not in config.reward.corpora.keys() - data.splits.corpora:
        return data
    trained = Splits.read(ancestors[0].examples).train
    documents = [example.columns["document"] for example in trained if "document" in example.columns]

    def write(writer: Writer, findings: Findings) -> None:
        vars(findings).update(vars(data.findings))
        for name, examples in data.splits.evaluated.items():
            for example in examples:
                writer.add(held_out_split(name), example)
        writer.finish(data.splits.corpora | {"tfidf": documents})

    return cached(None, write)
