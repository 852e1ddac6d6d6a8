"""Estimate the bytes that a run holds on a rank's device, for batches of a given size.

Everything assumes the worst case: the longest prompt, and every completion at full length. The terms for GPUs are
held against rehearsals by benchmarks/rehearsed_memory.py, and those for CPUs against runs by benchmarks/cpu_memory.py.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from algorithms.config.job import PREFILL_TOKENS, ZERO_BUCKET, zero_stage
from algorithms.config.optimizers import OPTIMIZERS
from algorithms.config.rollout import RolloutConfig
from algorithms.models.logits import tile_tokens
from launcher.config.schema import RunConfig
from launcher.planning.inputs.architecture import Architecture
from launcher.planning.inputs.auxiliary_models import AuxiliarySize
from launcher.planning.sizing.images import ExpectedImages, TowerCost
from launcher.planning.slurm.placement import GB, Placement

Items = dict[str, float]  # bytes, by the name of what holds them

TILE_COPIES = 9  # copies of a tile of logits that the Jensen-Shannon divergence holds
RECURRENT_COPIES = 3.5  # of its queries, keys and values, that a recurrent layer keeps; fitted to rehearsals
VLLM_BLOCK = {True: 16, False: 128}  # tokens in a block of vLLM's cache, by whether it runs on a GPU
ASSUMED_BYTES = {True: 22 * GB, False: 8 * GB}  # a rank's device memory if it is unknown, by whether it is a GPU


class Evaluation(NamedTuple):
    """What one rank generates for one held-out set."""

    completions: int  # that one rank generates
    group: int  # completions per prompt
    rollout: RolloutConfig


def size_of(items: Items) -> float:
    return sum(items.values())


@dataclass(frozen=True)
class Footprint:
    """The memory that a run holds on one rank's device: throughout, and in each phase for a given batch size."""

    config: RunConfig
    model: Architecture
    placement: Placement
    prompt: int  # tokens of the longest prompt
    shared: bool  # whether a group's completions share one pass over their prompt
    auxiliary: dict[str, AuxiliarySize] = field(default_factory=dict)
    merges: tuple[str, ...] = ()  # roles of the models whose adapters must be merged first; "" is the policy
    reason_against_vllm: str | None = "this run is on CPUs"  # None if the run generates with vLLM
    held_out_sets: dict[str, int] = field(default_factory=dict)  # prompts by set; "" is the run's own held-out rows
    images: ExpectedImages = field(default_factory=ExpectedImages)

    # ---- Counts

    @cached_property
    def completion(self) -> int:
        """The tokens of the longest completion, in training or evaluation."""
        return self.config.longest_completion(self.prompt)

    @property
    def completions_per_rank(self) -> int:
        """The completions that a rank handles in a step. A preference pair counts as two."""
        share = math.ceil(self.config.completions_per_step / self.placement.ranks)
        return 2 * share if self.config.algo.needs.rejected else share

    @property
    def held_out(self) -> int:
        """The number of prompts in all held-out sets together."""
        return sum(self.held_out_sets.values())

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        """For each held-out set: the completions that a rank generates, the samples per prompt, and the decoding."""
        found = []
        for name, recipe in self.config.evaluations.items():
            group = recipe.eval.num_samples
            rollout = recipe.eval.decoding(recipe.rollout)
            completions = math.ceil(self.held_out_sets.get(name, 0) * group / self.placement.ranks)
            found.append(Evaluation(completions, group, rollout))
        return found

    @property
    def held_out_per_rank(self) -> int:
        """The completions that a rank generates for the largest held-out set."""
        return max(one.completions for one in self.evaluations)

    def prompts_among(self, completions: int) -> int:
        """How many prompts run for this many completions: one a group if prompts are shared, or else one each."""
        return math.ceil(completions / self.config.algo.num_generations) if self.shared else completions

    def tokens_of(self, completions: int) -> int:
        """The tokens of this many full-length completions, with their prompts."""
        return self.prompts_among(completions) * self.prompt + completions * self.completion

    @property
    def trained(self) -> int:
        """The number of trained weights in the policy and the auxiliary models. 0 for a run that only evaluates."""
        if not self.config.trains:
            return 0
        return self.model.trained + sum(one.trained for one in self.auxiliary.values())

    @property
    def trained_per_rank(self) -> float:
        return self.trained / self.placement.ranks

    # ---- How the run is set up

    @property
    def device_bytes(self) -> float:
        """The memory of a rank's device, or an assumed size if that is unknown."""
        return self.placement.device_bytes or ASSUMED_BYTES[self.placement.on_gpu]

    @property
    def precision(self) -> str:
        return self.config.model.precision(self.placement.has_bfloat16)

    @cached_property
    def width(self) -> int:
        """Bytes per weight and per activation."""
        return 2 if self.precision == "bfloat16" else 4

    @property
    def state_bytes(self) -> int:
        """Bytes of optimiser state per trained weight."""
        return OPTIMIZERS[self.config.train.optim].state_bytes

    @property
    def scratch_bytes(self) -> int:
        """Temporary bytes per trained weight in the optimiser's step.

        Under ZeRO the step copies a rank's whole slice at once.
        """
        kind = OPTIMIZERS[self.config.train.optim]
        copies_for_decay = kind.decay_copies and self.config.train.weight_decay > 0
        return kind.scratch_bytes + (4 if copies_for_decay else 0)

    @property
    def cache_bytes_per_token(self) -> int:
        """The bytes that one token takes in the key-value cache."""
        return (self.model.layers - self.model.recurrent_layers) * 2 * self.model.key_width * self.width

    @property
    def state_bytes_per_sequence(self) -> int:
        """The bytes of one sequence's states in a hybrid's recurrent layers. Their matrices are in float32."""
        model = self.model
        return model.recurrent_layers * (4 * model.recurrent_values + 3 * model.recurrent_width * self.width)

    @cached_property
    def tower(self) -> TowerCost | None:
        """What the vision tower takes for the run's images, or None if there are none."""
        if not (self.model.tower and self.images.largest):
            return None
        is_trained = self.config.model.vision == "trained" and self.config.trains
        return TowerCost(self.model.tower, self.images, self.model.hidden, self.width, is_trained)

    @cached_property
    def zero_stage(self) -> int:
        """The ZeRO stage that holds the optimiser, or 0 if none does."""
        stage = zero_stage(self.config.model, self.placement.ranks, self.placement.on_gpu, self.sharded)
        return stage if self.config.trains else 0

    @property
    def zero(self) -> bool:
        """Whether DeepSpeed ZeRO holds the optimiser."""
        return bool(self.zero_stage)

    @property
    def sharded(self) -> bool:
        """Whether ZeRO-3 shards the weights among the ranks, in training or in an evaluation."""
        return self.config.hardware.shards_weights

    @property
    def has_own_layers(self) -> bool:
        """Whether training and decoding use this project's layers (algorithms/models/dense), not transformers'."""
        return self.model.is_dense and self.shared

    @property
    def offloads(self) -> bool:
        """Whether the optimiser is offloaded from the GPU to host memory."""
        return self.config.hardware.offload_optimizer and self.placement.on_gpu

    @property
    def uses_vllm(self) -> bool:
        return self.reason_against_vllm is None

    @property
    def colocates(self) -> bool:
        """Whether vLLM shares each rank's device, rather than running as a server."""
        return self.uses_vllm and not self.config.rollout.has_server

    @property
    def generates(self) -> bool:
        """Whether the run generates completions, in training or in evaluation."""
        return not self.config.is_supervised or bool(self.held_out and self.config.all_rewards.all_components())

    # ---- On the device for the whole run

    @property
    def whole_weights(self) -> float:
        """The bytes of the policy's weights and adapters, before any sharding."""
        return self._base_bytes(self.model) + (self.model.trained * self.width if self.config.model.lora.r else 0)

    @property
    def weights(self) -> float:
        """The bytes of the policy's weights that one rank holds."""
        return self._held(self.model, self.whole_weights)

    def _held(self, model: Architecture, whole: float) -> float:
        """The bytes that a rank holds of a model of `whole` bytes.

        Under ZeRO-3 that is its slice, and the weights outside the layers whole.
        """
        return whole / self.placement.ranks + model.outer * self.width if self.sharded else whole

    def _base_bytes(self, model: Architecture) -> float:
        """The bytes of a model's weights in the policy's precision and quantisation, which frozen models share."""
        quantized_width = {None: self.width, "8bit": 1.0, "4bit": 0.5625}[self.config.model.quantization]
        return (model.parameters - model.quantizable) * self.width + model.quantizable * quantized_width

    @property
    def gathered_layer(self) -> Items:
        """The memory for the layer that ZeRO-3 gathers: one buffer receives its slices, and another joins them."""
        layers = [
            self.model.largest_layer,
            *(one.scorer.largest_layer for one in self.auxiliary.values() if one.scorer),
        ]
        return {"a gathered layer": 2 * max(layers) * self.width if self.sharded else 0}

    @cached_property
    def resident(self) -> Items:
        """The memory that a rank's device holds throughout the run."""
        algo = self.config.algo
        auxiliary_width = 2 if self.placement.has_bfloat16 else 4
        on_device = 0 if self.offloads else self.trained_per_rank
        # A named reference whose files are out of reach is taken to be as large as the policy.
        has_copy = "reference" not in self.auxiliary if algo.ref_model else algo.beta and not self.config.model.lora.r
        auxiliary = {
            name: self._held(one.scorer, self._base_bytes(one.scorer)) if one.scorer else one.values * auxiliary_width
            for name, one in self.auxiliary.items()
        }
        cpu_runtime = (1.0 if self.zero else 0.8) * GB
        return {
            "weights": self.weights,
            "reference model": self.weights if has_copy else 0,
            **auxiliary,
            "images' features": self.tower.kept_bytes if self.tower else 0,
            "float32 master weights": 4 * on_device if self.zero else 0,
            "optimiser state": self.state_bytes * on_device,
            "gradients": 4 * on_device if self.zero_stage == 3 else 0,
            "offloading buffer": self.model.largest_trained * self.width if self.offloads and self.zero else 0,
            "vLLM's graphs and context": 1.5 * GB if self.colocates and self.placement.on_gpu else 0,
            "runtime": 1.5 * GB if self.placement.on_gpu else cpu_runtime,
        }

    @property
    def runtime_bytes(self) -> float:
        """The allowance for device memory other than tensors: the CUDA context and vLLM's graphs."""
        return self.resident["runtime"] + self.resident["vLLM's graphs and context"]

    # ---- On the device in one phase

    @property
    def start(self) -> Items:
        """All the memory that the device holds while the model is loaded and handed to ZeRO."""
        held = {name: self.resident[name] for name in ("weights", "runtime")}
        if not self.placement.on_gpu:  # a checkpoint in half precision stays mapped while it is converted
            is_half = str(getattr(self.model.config, "dtype", "")).endswith("16")
            is_converted = is_half and self.width == 4
            return held | {"checkpoint being loaded": 2 * self.model.parameters if is_converted else 0}
        if self.sharded:
            return held | self.gathered_layer
        # DeepSpeed builds its flat copy of the weights on the host if the GPU has no room.
        flat = self.model.trained * self.width if self.zero else 0
        return held | {"weights being flattened": flat if size_of(held) + flat <= self.device_bytes else 0}

    @property
    def gradients(self) -> Items:
        """The memory of the accumulated gradients.

        ZeRO adds up bfloat16 gradients in a float32 buffer on the GPU, even if the optimiser is offloaded.
        """
        if self.sharded:  # ZeRO-3's buffer is counted in `resident`
            return {}
        return {"gradients": 0 if self.offloads and self.width == 4 else 4 * self.trained_per_rank}

    @property
    def optimizer_step(self) -> Items:
        """The memory that the optimiser's step holds beyond what is resident.

        ZeRO takes each gradient's norm in float64, and in float32 runs it copies the gradients to flatten them.
        """
        if not self.zero:
            return self.gradients
        if self.sharded:  # ZeRO-3 steps a bucket's worth of weights at a time
            at_once = min(self.trained_per_rank, ZERO_BUCKET + self.model.largest_trained / self.placement.ranks)
            return {"optimiser step": 0 if self.offloads else (8 + self.scratch_bytes) * at_once}
        flattening = 4 if self.width == 4 else 0
        flat = 0 if self.offloads else max(flattening, self.scratch_bytes) * self.trained_per_rank
        norm = 8 * min(self.model.largest_trained, self.trained_per_rank)
        return self.gradients | {"optimiser step": max(norm, flat)}

    def training(self, tokens: int, checkpoints: bool) -> Items:
        """The memory, beyond what is resident, of a forward and backward pass over a micro-batch of `tokens`.

        `checkpoints` says whether gradient checkpointing is on.
        """
        model = self.model
        config = self.config
        width = self.width
        layer, in_backward = self._layer_activations(tokens)
        kept = model.layers * tokens * model.hidden * width + layer if checkpoints else model.layers * layer
        activations = kept + in_backward
        # A tile of logits, the float32 gradient of the hidden states, and under full fine-tuning of the head itself.
        head: float = min(tokens, 4096) * min(model.vocabulary, 32_768) * width if self.placement.on_gpu else 0
        head += tokens * model.hidden * 8 + (0 if config.model.lora.r else model.vocabulary * model.hidden * 6)
        copies = self.adapted_layer_of_experts * (2 if checkpoints else model.layers + 1)
        teachers = self._frozen_scorers(tokens, activations + head)
        if self.sharded:  # the head is done with before the backward pass gathers a layer
            head = max(0, head - size_of(self.gathered_layer) - self._gradients_of_a_layer)
        # The host's allocator keeps what the optimiser's step has freed, and the next pass cannot reuse all of it.
        return (self.gradients if self.placement.on_gpu else self.optimizer_step) | {
            "activations": activations,
            "vision tower": self._tower_in_training(tokens, checkpoints, activations + head),
            "output head": head,
            "gradient buckets": self._gradients_in_transit,
            **self.gathered_layer,
            "layers kept for the backward pass": self.whole_weights if self.sharded and not checkpoints else 0,
            "experts with their adapters added": copies,
            "frozen models' activations and logits": teachers,
        }

    def _tower_in_training(self, tokens: int, checkpoints: bool, of_the_policy: float) -> float:
        """The bytes that the vision tower adds to a micro-batch's peak.

        A frozen one runs before the policy's activations exist, so it can use their `of_the_policy` bytes.
        """
        if not self.tower:
            return 0
        group = self.config.algo.num_generations if self.shared and self.images.are_per_prompt else 1
        episodes = math.ceil(tokens / self.tokens_of(group))
        return max(self.tower.training_bytes(episodes, checkpoints), self.tower.passing_bytes - of_the_policy)

    @property
    def _gradients_of_a_layer(self) -> float:
        """The bytes of one layer's gradients under ZeRO-3, which holds them whole beside the copy that it sends."""
        return 2 * self.width * min(self.model.largest_layer, self.model.trained / self.model.layers)

    @property
    def _gradients_in_transit(self) -> float:
        """The bytes of the gradients that ZeRO holds while it reduces them among the ranks."""
        model = self.model
        bucket = min(ZERO_BUCKET, model.trained)
        if self.sharded:
            return 3 * bucket * self.width + self._gradients_of_a_layer
        # A gradient too large for the buckets stays on the rank that owns it until the backward pass ends.
        oversized = min(model.oversized, model.oversized / self.placement.ranks + model.largest_trained)
        return 2 * 4 * bucket + self.width * oversized if self.zero else 0

    def _layer_activations(self, tokens: int) -> tuple[float, float]:
        """The bytes that one layer keeps for the backward pass, and the extra bytes while that pass is in a layer."""
        model = self.model
        config = self.config
        width = self.width
        copied = 0  # tokens: each completion's attention keeps its own copy of the prompt's keys and values
        if self.shared:
            pieces = math.ceil(tokens / self.tokens_of(config.algo.num_generations))
            copied = min(config.algo.num_generations * pieces, self.completions_per_rank) * self.prompt
        in_one_call = self.shared and self.placement.on_gpu and width == 2
        # Flash attention's backward pass gives every query head its own gradient of the keys and values.
        in_attention = (tokens + copied) * 2 * model.query_width * width if in_one_call else 0
        attention = 2 * model.query_width + 2 * model.key_width
        if self.has_own_layers:
            normed_heads = model.query_width + model.key_width if model.config.model_type.startswith("qwen3") else 0
            for_weights = 7 * config.model.lora.r or 2 * model.hidden + model.mlp_width
            vectors = 2 * model.hidden + attention + normed_heads + 2 * model.mlp_width + for_weights
            layer = tokens * width * (vectors + (0 if in_one_call else model.query_width))
            passing = tokens * width * (4 * model.mlp_width + 2 * model.hidden)
        else:  # a transformers layer keeps its norms' float32 inputs, and the inputs and outputs of its matmuls
            vectors = (4 + 2 * model.active_experts) * model.hidden + attention + model.mlp_tensors * model.mlp_width
            layer = tokens * (4 * model.normed_width + width * vectors) * (2 if config.model.lora.use_dora else 1)
            passing = layer // 2
            if model.scales_in_float32 and not config.model.lora.r:  # for the gradients of the norms' own weights
                layer += tokens * 4 * model.normed_width
        if model.recurrent_layers:  # such a layer keeps several copies of its inputs, and a matrix for each chunk
            layer += int(tokens * width * RECURRENT_COPIES * model.recurrent_width)
            passing = max(passing, tokens * width * 2 * model.recurrent_values // 64)
        return layer + copied * 2 * model.key_width * width, max(passing, in_attention)

    def _frozen_scorers(self, tokens: int, of_the_policy: float) -> float:
        """The bytes that the algorithm's frozen models add to a micro-batch's peak.

        Each runs before the policy's activations exist, so it can use their `of_the_policy` bytes.
        """
        needs = self.config.algo.needs
        kept = 0.0
        passing = 0.0
        for name in needs.all_frozen:
            size = self.auxiliary.get(f"algo.{name}")
            model = (size and size.scorer) or self.model
            passing = max(passing, tokens * self.width * (3 * model.mlp_width + 6 * model.hidden))
            if name in needs.frozen_logits:  # hidden states in a few layouts, and the float32 copies of a tile
                tile = min(tokens, tile_tokens(self.model.vocabulary, self.placement.on_gpu)) * self.model.vocabulary
                kept += tokens * self.width * (2 * model.hidden + 4 * self.model.hidden) + 4 * TILE_COPIES * tile
        return max(kept, passing - of_the_policy)

    @property
    def adapted_layer_of_experts(self) -> float:
        """The bytes of PEFT's copy of one layer's experts with their adapters added, or 0 if it makes none.

        PEFT makes that copy under stock TRL, and for layouts that algorithms/models/experts.py does not know.
        """
        builds = self.config.uses_stock_trl or not self.model.has_usual_experts
        return self.model.adapted_experts * self.width / self.model.layers if builds else 0.0

    def generation(self, rows: int, evaluation: Evaluation | None = None) -> Items:
        """The memory that the built-in generator holds for a batch of `rows`, in a step or else in `evaluation`.

        Its key-value cache gives every row the room of the longest.
        """
        model = self.model
        config = self.config
        queued, group, rollout = evaluation or (self.completions_per_rank, config.algo.num_generations, config.rollout)
        group = group if self.shared else 1
        # A rank's share may begin and end inside a group. A batch that is refilled has slots to spare.
        prompts = min(rows, math.ceil(queued / group) + 1, 2 * math.ceil(rows / group))
        packed = max(self.prompt, min(prompts * self.prompt, PREFILL_TOKENS[self.placement.on_gpu]))
        prefill = (
            (packed if self.shared else rows * self.prompt) * (3 * model.mlp_width + 4 * model.hidden) * self.width
        )
        prefill = max(prefill, math.ceil(self.tower.passing_bytes) if self.tower else 0)
        # A GPU's kernels hold no scores, but the run must fit if they fail their check.
        scores = rows * model.heads * (self.prompt + rollout.room_after(1)) * 16
        return {
            "key-value cache": (prompts * self.prompt + rows * rollout.room_after(1)) * self.cache_bytes_per_token,
            "recurrent states": (prompts + rows) * self.state_bytes_per_sequence,
            "generation buffers": prefill + scores + rows * model.vocabulary * 32 + self.adapted_layer_of_experts,
        }

    @property
    def merged_lora_bytes(self) -> float:
        """The bytes of a float32 copy of the linear layers and the output head, with LoRA merged in for generation."""
        return 4 * (self.model.quantizable + self.model.vocabulary * self.model.hidden)

    def vllm_needs(self, rows: int) -> float:
        """The bytes that vLLM needs: unquantised weights, working memory, and a cache for this many completions."""
        # Each row has its own copy of the prompt's last block, and a partly filled block. vLLM reserves one more.
        blocks = 2 * rows + 1 if rows else 0
        cache = (self.tokens_of(rows) + blocks * VLLM_BLOCK[self.placement.on_gpu]) * self.cache_bytes_per_token
        if self.model.recurrent_layers and rows:
            # A block is as large as a state, so few prompts are shared. A row has two states, and a block to spare.
            cache = rows * (self.prompt + self.completion) * self.cache_bytes_per_token
            cache += 3 * (rows + 1) * self.state_bytes_per_sequence
        return self.model.parameters * self.width + cache + 3 * GB + (self.tower.passing_bytes if self.tower else 0)
