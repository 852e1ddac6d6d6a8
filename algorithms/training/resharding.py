"""Read a checkpoint weight by weight, whichever learner wrote it and however many ranks it was cut for.

DeepSpeed's own converter writes a second copy of the checkpoint, knows only Adam, and cannot read or feed the plain
learner. Here files are memory-mapped, so only one weight's state is in memory at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PLAIN_FILE = "optimizer.pt"
ZERO_FOLDER = "zero"
SHARD_KEY = "optimizer_state_dict"
WEIGHT = "weight"
ADDRESSES = "slice_addresses"  # the key in a ZeRO-3 shard that says where each weight's slice lies

Reader = Callable[[str, torch.Size], dict[str, Any]]
"""Maps a weight's name and shape to a dict of its optimiser state, with its float32 value under WEIGHT."""

SpanReader = Callable[[str, range], dict[str, Any]]
"""Maps a weight's name and a span of its flattened values to that span's value and state, reading nothing else."""


def zero_shard(checkpoint: Path, rank: int, is_bfloat16: bool) -> Path:
    """Return the path of one rank's master weights and optimiser state in a checkpoint, as DeepSpeed names it."""
    prefix = "bf16_" if is_bfloat16 else ""
    return checkpoint / ZERO_FOLDER / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def read_shard(file: Path, *, mmap: bool = False) -> Any:
    """Load one rank's ZeRO shard on the host. The file must be trusted, since DeepSpeed pickles its own classes."""
    return torch.load(file, map_location="cpu", mmap=mmap, weights_only=False)[SHARD_KEY]


def zero_shards(checkpoint: Path) -> list[Path]:
    """Return the ZeRO shard files of a checkpoint, in the order of their ranks."""
    files = (checkpoint / ZERO_FOLDER).glob("*zero_pp_rank_*_optim_states.pt")
    return sorted(files, key=lambda file: int(file.name.partition("zero_pp_rank_")[2].partition("_")[0]))


def stage_of(shard: dict[str, Any]) -> int:
    """The ZeRO stage that wrote this shard, or 0 for an empty one."""
    if not shard:
        return 0
    return 3 if ADDRESSES in shard else 2


def groups_of(shard: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of each of the optimiser's groups of weights, as a rank's shard has saved them."""
    return list(shard["optimizer_state_dict" if stage_of(shard) == 3 else "base_optimizer_state"]["param_groups"])


def reader(checkpoint: Path) -> Reader:
    """Return a function that reads one whole weight and its optimiser state from any learner's checkpoint."""
    if (checkpoint / PLAIN_FILE).exists():
        saved = torch.load(checkpoint / PLAIN_FILE, mmap=True)
        return lambda name, _: {key: x.clone() if isinstance(x, Tensor) else x for key, x in saved[name].items()}
    read = span_reader(checkpoint)
    return lambda name, shape: {
        key: x if key == "step" else x.view(shape) for key, x in read(name, range(shape.numel())).items()
    }


def span_reader(checkpoint: Path) -> SpanReader:
    """Return a function that reads a span of one flattened weight and its optimiser state from a checkpoint."""
    plain = torch.load(checkpoint / PLAIN_FILE, mmap=True) if (checkpoint / PLAIN_FILE).exists() else None
    shards = [read_shard(file, mmap=True) for file in zero_shards(checkpoint)]

    def read(name: str, span: range) -> dict[str, Any]:
        pieces = [plain[name]] if plain else [piece for shard in shards for piece in _pieces(shard, name)]
        parts: dict[str, list[Tensor]] = defaultdict(list)
        start = 0
        for piece in pieces:
            wanted = slice(max(span.start - start, 0), max(span.start + len(span) - start, 0))
            for key in sorted(piece.keys() - {"step"}):
                parts[key].append(piece[key].flatten()[wanted])
            start += piece[WEIGHT].numel()
        count = {"step": pieces[0]["step"].clone()} if "step" in pieces[0] else {}
        return {key: torch.cat(found) for key, found in parts.items()} | count

    return read


def _pieces(shard: dict[str, Any], name: str) -> Iterator[dict[str, Tensor]]:
    """Yield the slices of one weight and its optimiser state that a rank's shard holds.

    Both ZeRO stages lay their slices end to end, in a few flat groups.
    """
    if stage_of(shard) == 3:
        flats = shard["fp32_flat_groups"]
        states = shard["optimizer_state_dict"]["state"]
        places = [shard[ADDRESSES][name]]
    else:
        flats = shard["single_partition_of_fp32_groups"]
        states = shard["base_optimizer_state"]["state"]
        groups = enumerate(shard["param_slice_mappings"])
        places = [(group, found[name].start, found[name].numel) for group, found in groups if name in found]
    for group, start, size in places:
        state = {WEIGHT: flats[group], **states.get(group, {})}
        yield {key: flat if key == "step" else flat.detach().narrow(0, start, size) for key, flat in state.items()}
