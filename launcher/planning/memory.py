"""Estimate the memory and disk that a run needs, and choose the largest batches that fit.

Everything assumes the worst case: the longest prompt, and every completion at full length.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from algorithms.config.job import ZERO_BUCKET, uses_zero
from algorithms.config.optimizers import OPTIMIZERS
from launcher.config.schema import RunConfig
from launcher.planning.architecture import Architecture
from launcher.planning.helper_models import HelperSize
from launcher.planning.placement import GB, Placement

Items = dict[str, float]  # bytes by what holds them

ASSUMED_BYTES = {True: 22 * GB, False: 8 * GB}  # per rank when the real figure is unknown, on a GPU or not
USEFUL_TOKENS = {True: 16_384, False: 2_048}  # a larger micro-batch is no faster
USABLE_SHARE = {True: 0.85, False: 0.6}  # the rest is for fragmentation, or for a laptop's other programs


@dataclass(frozen=True)
class Workload:
    config: RunConfig
    model: Architecture
    placement: Placement
    prompt: int  # tokens
    shared: bool
    helpers: dict[str, HelperSize] = field(default_factory=dict)
    merges: tuple[str, ...] = ()  # the models that are another run's adapters, to be merged first; "" is the policy
    reason_against_vllm: str | None = "this run is on CPUs"

    # ---- Sizes

    @property
    def completion(self) -> int:
        return self.config.longest_completion(self.prompt)

    @property
    def completions_per_rank(self) -> int:
        return math.ceil(self.config.completions_per_step / self.placement.ranks) * (
            1 + self.config.algo.needs_rejected
        )

    def prompts_among(self, completions: int) -> int:
        return math.ceil(completions / self.config.algo.num_generations) if self.shared else completions

    def tokens_of(self, completions: int) -> int:
        return self.prompts_among(completions) * self.prompt + completions * self.completion

    @cached_property
    def checkpoints(self) -> bool:
        """Only if passes would else be so small that they leave a GPU idle, or mostly repeat their prompt."""
        if (given := self.config.train.gradient_checkpointing) is not None:
            return given
        completions = min(self.config.algo.num_generations, self.completions_per_rank)
        enough = max(4 * self.prompt, USEFUL_TOKENS[self.placement.on_gpu] // 4)
        tokens = max(
            self.tokens_of(1), self.config.train.micro_batch_tokens or min(self.tokens_of(completions), enough)
        )
        return self.config.algo.trains and sum(self.training(tokens, checkpoints=False).values()) > self.room

    @cached_property
    def micro_batch_tokens(self) -> int:
        if self.config.train.micro_batch_tokens:
            return self.config.train.micro_batch_tokens
        whole_group = self.tokens_of(self.config.algo.num_generations) if self.shared else 0
        useful = max(USEFUL_TOKENS[self.placement.on_gpu], whole_group, self.tokens_of(1))
        return self._largest(self.tokens_of(1), min(useful, self.tokens_of(self.completions_per_rank)), self.training)

    @property
    def micro_batch_size(self) -> int:
        sizes = range(1, self.completions_per_rank + 1)
        return max(1, bisect.bisect_right(sizes, self.micro_batch_tokens, key=self.tokens_of))

    @cached_property
    def generation_batch(self) -> int:
        if self.config.algo.runs_stock_trl and not self.config.algo.is_supervised:
            return self.completions_per_rank
        if self.uses_vllm:  # it pages its cache, and holds back what does not fit
            return self.config.rollout.batch_size or min(max(self.completions_per_rank, 16), 512)
        # At least 16, so that held-out prompts are not answered two at a time.
        return self.config.rollout.batch_size or self._largest(1, max(self.completions_per_rank, 16), self.generation)

    def _largest(self, least: int, most: int, phase: Callable[[int], Items]) -> int:
        sizes = range(least, most + 1)
        return sizes[max(0, bisect.bisect_right(sizes, self.room, key=lambda size: sum(phase(size).values())) - 1)]

    @property
    def device_bytes(self) -> float:
        return self.placement.device_bytes or ASSUMED_BYTES[self.placement.on_gpu]

    @cached_property
    def room(self) -> float:
        """For whichever phase is under way."""
        awake = self.vllm_bytes * (not self.vllm_sleeps)
        return USABLE_SHARE[self.placement.on_gpu] * self.device_bytes - sum(self.resident.values()) - awake

    @cached_property
    def folds(self) -> bool:
        fits = sum(self.generation(self.generation_batch).values()) + self.folded_bytes <= self.room
        gains = self.config.model.lora.r or not self.placement.on_gpu
        return bool(gains and fits and self.width == 4 and not self.config.model.quantization and not self.uses_vllm)

    @property
    def folded_bytes(self) -> float:
        return 4 * (self.model.quantizable + self.model.vocabulary * self.model.hidden)

    # ---- vLLM

    @property
    def uses_vllm(self) -> bool:
        return self.reason_against_vllm is None

    @property
    def engine(self) -> str:
        return "vllm" if self.uses_vllm else "builtin"

    @property
    def colocates(self) -> bool:
        return self.uses_vllm and not self.config.rollout.vllm.server_gpus

    @property
    def vllm_sleeps(self) -> bool:
        return self.config.rollout.vllm.sleep and self.placement.on_gpu

    def vllm_needs(self, rows: int) -> float:
        """Its own weights, which are never quantised, working memory, and a cache for this many completions."""
        cache = self.tokens_of(rows) * self.model.layers * 2 * self.model.key_width
        return (self.model.parameters + cache) * self.width + 3 * GB

    @cached_property
    def vllm_bytes(self) -> float:
        if not self.colocates:
            return 0
        if share := self.config.rollout.vllm.memory_share:
            return share * self.device_bytes
        spare = USABLE_SHARE[self.placement.on_gpu] * self.device_bytes - sum(self.resident.values())
        if self.placement.device_bytes is None:  # the rank then caps it at what its GPU has free
            return self.vllm_needs(self.generation_batch if self.vllm_sleeps else min(16, self.generation_batch))
        least = self.vllm_needs(min(4, self.generation_batch))
        return max(least, min(self.vllm_needs(self.generation_batch), spare if self.vllm_sleeps else spare / 2))

    # ---- Device memory

    @cached_property
    def items(self) -> Items:
        """At the peak. Generating and training take turns, so only the larger of them counts."""
        training = self.training(max(self.micro_batch_tokens, self.tokens_of(1)))
        vllm = {"vLLM": self.vllm_bytes}
        own = self.generation(self.generation_batch) | {"folded weights": self.folds * self.folded_bytes}
        phases = [
            own if not self.uses_vllm else vllm if self.vllm_sleeps else {},
            *[training, self.optimizer_step] * self.config.algo.trains,
        ]
        peak = self.resident | max(phases, key=lambda items: sum(items.values())) | ({} if self.vllm_sleeps else vllm)
        peak = max(peak, self.loading, key=lambda items: sum(items.values()))
        return {name: size for name, size in peak.items() if size}

    @property
    def loading(self) -> Items:
        """On a CPU, a checkpoint in half precision stays mapped while it is converted."""
        is_half = str(getattr(self.model.config, "dtype", "")).endswith("16")
        mapped = 2 * self.model.parameters * (is_half and self.width == 4 and not self.placement.on_gpu)
        return {name: self.resident[name] for name in ("weights", "runtime")} | {"checkpoint being loaded": mapped}

    @property
    def total(self) -> float:
        return sum(self.items.values())

    @property
    def fits(self) -> bool:
        return self.total <= (self.placement.device_bytes or math.inf)

    @cached_property
    def width(self) -> int:
        """Bytes per weight and per activation."""
        return 2 if self.config.model.precision(self.placement.on_gpu) == "bfloat16" else 4

    @cached_property
    def zero(self) -> bool:
        return self.config.algo.trains and uses_zero(self.config.model, self.placement.ranks, self.placement.on_gpu)

    @property
    def offloads(self) -> bool:
        return self.config.hardware.offload_optimizer and self.placement.on_gpu

    @property
    def trained(self) -> int:
        return (self.model.trained + sum(helper.trained for helper in self.helpers.values())) * self.config.algo.trains

    @property
    def trained_per_rank(self) -> float:
        return self.trained / self.placement.ranks

    @property
    def state_bytes(self) -> int:
        return OPTIMIZERS[self.config.train.optim].state_bytes

    @property
    def weights(self) -> float:
        model, settings = self.model, self.config.model
        quantized_width = {None: self.width, "8bit": 1.0, "4bit": 0.5625}[settings.quantization]
        base = (model.parameters - model.quantizable) * self.width + model.quantizable * quantized_width
        return base + (model.trained * self.width if settings.lora.r else 0)

    @cached_property
    def resident(self) -> Items:
        """What stays for the whole run."""
        algo = self.config.algo
        on_device = 0 if self.offloads else self.trained_per_rank
        return {
            "weights": self.weights,
            "reference model": self.weights if algo.beta and not (self.config.model.lora.r or algo.ref_model) else 0,
            **{name: helper.values * (2 if self.placement.on_gpu else 4) for name, helper in self.helpers.items()},
            "float32 master weights": 4 * on_device if self.zero else 0,
            "optimiser state": self.state_bytes * on_device,
            "vLLM's graphs and context": 1.5 * GB if self.colocates and self.placement.on_gpu else 0,
            "runtime": 1.5 * GB if self.placement.on_gpu else (0.8 + 0.2 * self.zero) * GB,
        }

    @property
    def gradients(self) -> Items:
        return {"gradients": 0 if self.offloads else 4 * self.trained_per_rank}

    @property
    def optimizer_step(self) -> Items:
        """ZeRO takes the gradient's norm in float64, and in float32 runs it copies the gradient to flatten it."""
        if not self.zero or self.offloads:
            return self.gradients
        copies = max(
            8 * min(self.model.largest_trained, self.trained_per_rank), (self.width == 4) * 4 * self.trained_per_rank
        )
        return self.gradients | {"optimiser step": copies}

    def training(self, tokens: int, checkpoints: bool | None = None) -> Items:
        model, config, width = self.model, self.config, self.width
        checkpoints = self.checkpoints if checkpoints is None else checkpoints
        # What one layer keeps of each token: its norms' float32 inputs, and the inputs and outputs of its products.
        vectors = 4 * model.hidden + 2 * model.query_width + 2 * model.key_width + model.mlp_tensors * model.mlp_width
        layer = tokens * (8 * model.hidden + width * (vectors + 2 * model.active_experts * model.hidden))
        if config.model.lora.use_dora:
            layer *= 2
        if self.shared:  # each completion's attention keeps its own copy of the prompt's keys and values
            pieces = math.ceil(tokens / self.tokens_of(config.algo.num_generations))
            completions = min(config.algo.num_generations * pieces, self.completions_per_rank)
            layer += completions * self.prompt * 2 * model.key_width * width
        if checkpoints:
            activations = model.layers * tokens * model.hidden * width + 1.5 * layer
        else:
            activations = (model.layers + 0.5) * layer
        # A tile of logits, the float32 gradient of the hidden states, and under full fine-tuning of the head itself.
        head = min(tokens, 4096) * min(model.vocabulary, 32_768) * width if self.placement.on_gpu else 0
        head += tokens * model.hidden * 8 + (0 if config.model.lora.r else model.vocabulary * model.hidden * 6)
        buckets = 2 * 4 * min(ZERO_BUCKET, model.trained) if self.zero else 0
        copies = self.adapted_layer_of_experts * (2 if checkpoints else model.layers + 1)
        # The host's allocator keeps what the optimiser's step has freed, and the next pass cannot reuse all of it.
        return (self.gradients if self.placement.on_gpu else self.optimizer_step) | {
            "activations": activations,
            "output head": head,
            "gradient buckets": buckets,
            "experts with their adapters added": copies,
        }

    @property
    def adapted_layer_of_experts(self) -> float:
        """PEFT builds it, for stock TRL and for layouts that algorithms/models/experts.py does not know."""
        builds = self.config.algo.runs_stock_trl or not self.model.has_usual_experts
        return builds * self.model.adapted_experts * self.width / self.model.layers

    def generation(self, rows: int) -> Items:
        model = self.model
        # Held-out prompts have one completion each, so there every row has a prompt of its own.
        prompts = rows if self.config.train.evaluates else min(rows, self.prompts_among(rows) + 1)
        cached_tokens = prompts * self.prompt + rows * self.config.longest_completion(1)
        prefill = (1 if self.shared else rows) * self.prompt * (3 * model.mlp_width + 4 * model.hidden) * self.width
        scores = rows * model.heads * (self.prompt + self.completion) * 16
        return {
            "key-value cache": cached_tokens * model.layers * 2 * model.key_width * self.width,
            "generation buffers": prefill + scores + rows * model.vocabulary * 32 + self.adapted_layer_of_experts,
        }

    # ---- Host memory and disk

    @property
    def host_bytes(self) -> float:
        """Per node."""
        if not self.placement.on_gpu:
            return self.total * self.placement.ranks_per_node
        # A checkpoint passes through host memory on its way in and out.
        rank = 4 * GB + (4 + self.state_bytes) * self.trained_per_rank + self.model_file_bytes
        if self.offloads:
            rank += (10 + self.state_bytes) * self.trained_per_rank
        servers = self.config.rollout.vllm.server_gpus
        vllm = 6 * GB * (servers + 2 if servers else self.placement.ranks_per_node) * self.uses_vllm  # it compiles
        return vllm + rank * self.placement.ranks_per_node + 1.2 * max(self.merged_bytes, default=0)

    @property
    def merged_bytes(self) -> list[float]:
        """Rank 0 builds each in host memory, and writes it beside the runs."""
        return [(self.helpers[role].values if role else self.model.parameters) * self.width for role in self.merges]

    @property
    def model_file_bytes(self) -> float:
        return self.trained * self.width

    @property
    def checkpoint_bytes(self) -> float:
        """The model as transformers saves it, then the learner's weights and state."""
        return self.model_file_bytes * (2 if self.zero else 1) + (4 + self.state_bytes) * self.trained

    @property
    def disk_bytes(self) -> float:
        """An old checkpoint is only removed once the new one is whole."""
        return (
            self.config.train.save_total_limit + 1 + bool(self.config.eval.best) + bool(self.config.eval.limits)
        ) * self.checkpoint_bytes + sum(self.merged_bytes)
