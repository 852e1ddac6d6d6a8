"""`launch bundle`: pack a run's settings, code and data into one file, from which `launch --from` repeats it."""

import tempfile
from argparse import Namespace
from pathlib import Path

from launcher.bundles.archive import is_a_bundle, write_archive
from launcher.bundles.contents import Packer
from launcher.commands.selection import one_run, split_words
from launcher.runs.attempt_history import code_changes, has_stretched_schedule
from launcher.runs.follow_moved_run import followed
from launcher.runs.inputs import refuse_if_changed
from launcher.runs.privacy import closed_to, withhold
from launcher.runs.run import Run
from launcher.terminal import amount, say, warn
from rewards.errors import InputError


def main(args: Namespace) -> int:
    store, names, _ = split_words(args)
    run = followed(one_run(store, names))
    file = Path(args.output or f"{run.id}.tar.gz").expanduser()
    if file.exists() and not (file.is_file() and is_a_bundle(file)):
        raise InputError(f"{file} exists and is no bundle, so it is not replaced. Give -o another name.")
    _refuse_what_cannot_be_repeated(run)
    with tempfile.TemporaryDirectory() as scratch:
        packer = Packer(run, Path(scratch), args.weights)
        packer.pack()
        packer.private.refuse_leaks(Path(scratch), allows_paths=args.force)
        write_archive(Path(scratch), file)
    withhold(closed_to(run.folder), file)
    lines = ["the settings, the package versions and the metrics", *packer.contents]
    say(f"Wrote {file}, of {amount(file.stat().st_size / 2**20)} MB. It holds:")
    say("\n".join(f"  - {line}" for line in lines))
    say(f"To repeat the run: launch --from {file.name}")
    return 0


def _refuse_what_cannot_be_repeated(run: Run) -> None:
    """Raise InputError for a run that its settings alone do not describe, and warn if they do only in part."""
    branch = run.record.branch
    if not (run.attempt and run.config().trains):
        raise InputError(f"Run {run.id} is an evaluation, or was never started. Bundle a run that trains.")
    if branch.step:
        raise InputError(
            f"Run {run.id} is a branch, whose first {branch.step} steps are those of run {branch.parent}. Bundle that "
            f"one, and have its repeat branched with --checkpoint {branch.step}."
        )
    if not (run.shared / run.record.examples).exists():
        raise InputError(f"The examples of run {run.id} are gone from {run.shared}. Give its launch command again.")
    refuse_if_changed(run)
    if code_changes(run) or has_stretched_schedule(run):
        warn(f"warning: Run {run.id} changed its code or its length on the way. A repeat has the last from its start.")
