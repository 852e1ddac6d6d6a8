"""The input and the result of a rehearsal, which cross between processes as pickles. This module imports no torch."""

from dataclasses import dataclass, field

from algorithms.config.job import ModelFiles, Recipe, Sizes

ORDER = "order.pickle"
ANSWER = "answer.pickle"


@dataclass(frozen=True)
class Order:
    """The input of a rehearsal (a few steps on a simulated GPU): the run's settings and sizes, and the hardware."""

    recipe: Recipe
    sizes: Sizes
    model_folder: str  # holds the policy's config.json
    prompt_tokens: int
    held_out: int  # the number of held-out prompts
    ranks: int
    device_bytes: float  # the memory of one GPU that tensors can take
    offload_optimizer: bool = False
    shards_weights: bool = False
    auxiliary_files: dict[str, ModelFiles] = field(default_factory=dict)  # only configs and tokenizers are read
    image_tokens: int = 0  # of `prompt_tokens`
    tower_bytes: float = 0  # the plan's figure for the activations of a frozen vision tower
    kept_tower_bytes: float = 0  # and for those that a trained one keeps of a prompt's images


@dataclass(frozen=True)
class DecodingCost:
    """What one decoding step costs halfway through the completions, as counted on a simulated GPU."""

    ops: float
    syncs: float
    is_graphed: bool  # whether a GPU would replay the layers' operators as one CUDA graph
    moved_bytes: float  # that its operators read and write
    least_bytes: float  # the weights, and each cached key and value once


@dataclass(frozen=True)
class RehearsalResult:
    """What a few steps on a simulated GPU counted: memory, host syncs, traffic between ranks, and decoding cost."""

    peak_bytes: dict[str, int]  # of tensors on the GPU, by phase
    host_syncs: dict[str, int]  # in one training step, by phase
    communicated: dict[str, float]  # the bytes that a rank receives in one training step, of tensors and of objects
    per_token: DecodingCost | None  # None if vLLM generates
    graph_captures: int | None  # the most in a rollout after an engine's first; None if none was rehearsed
