"""Load rows from the Hugging Face Hub.

What a launch has fetched can be read again without a network, as the controller of a search must do.
"""

import contextlib
import itertools
import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from algorithms.system.offline import without_the_hub
from rewards.atomic_files import replacing
from rewards.disk_cache import digest, private_cache
from rewards.errors import MissingInput

_COMMIT = re.compile("[0-9a-f]{40}")

only_what_was_fetched = False
"""Whether `load` reads what an earlier launch has fetched, in place of the Hub. A job that plans runs sets this."""


def load(path: str, limit: int | None, **options: Any) -> Iterable[dict[str, Any]]:
    """Load a Hub dataset with `datasets.load_dataset(path, **options)`.

    `limit` applies only when streaming: that many rows are fetched, and cached for reading without a network.
    """
    import datasets  # this import takes a second, and local files do not need it

    datasets.disable_progress_bars()
    kept = private_cache("streamed") / digest([path, limit, options])[:24]
    if only_what_was_fetched and options["streaming"] and kept.exists():
        return list(pickle.loads(kept.read_bytes()))
    is_offline = only_what_was_fetched and not options["streaming"]
    with without_the_hub() if is_offline else contextlib.nullcontext():
        table: Iterable[dict[str, Any]] = datasets.load_dataset(path, **options)
    _refuse_another_revision(table, path, options["revision"] or "main")
    table = with_images_undecoded(table)
    if not options["streaming"] or limit is None:  # a whole stream may be larger than the disk
        return table
    rows = list(itertools.islice(table, limit))
    with contextlib.suppress(OSError), replacing(kept) as scratch:
        scratch.write_bytes(pickle.dumps(rows))
    return rows


def with_images_undecoded(table: Any) -> Any:
    """Have a `datasets` table give its images as bytes, so that their sizes can be checked before any is decoded."""
    import datasets

    for feature in (getattr(getattr(table, "_info", None), "features", None) or {}).values():  # `features` is a copy
        inner = getattr(feature, "feature", feature)
        if isinstance(inner, datasets.Image):
            inner.decode = False
    return table


def _refuse_another_revision(table: Any, path: str, revision: str) -> None:
    """Raise `MissingInput` if the loaded table is a cached copy of another revision than the one asked for.

    Without the Hub, `datasets` loads its newest cached copy, whichever revision was asked for. A copy's folder is named
    after its commit, and the Hub's cache knows the commit of each name that has been fetched.
    """
    from huggingface_hub import constants, file_download

    loaded = {Path(file["filename"]).parent.name for file in getattr(table, "cache_files", ())}
    named = Path(
        constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=path, repo_type="dataset"), "refs", revision
    )
    commit = named.read_text().strip() if named.is_file() else revision
    is_unknown = commit == "main"
    if all(map(_COMMIT.fullmatch, loaded)) and not is_unknown and not all(one.startswith(commit) for one in loaded):
        raise MissingInput(
            f"The Hub is out of reach, and the latest cached copy of {path} is of commit {min(loaded)}, not of "
            f"revision {revision}. Launch where the Hub can be reached, or set dataset.revision={min(loaded)}."
        )
