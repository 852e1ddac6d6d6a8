"""Choose the largest batches that fit in memory, and find the peak that a run then reaches."""

import bisect
import math
from collections.abc import Callable
from functools import cached_property

from algorithms.config.job import Sizes
from launcher.planning.sizing.device_memory import Footprint, Items, size_of
from launcher.planning.sizing.host_and_disk import HostAndDisk
from rewards.disk_cache import digest

# These three tables are keyed by whether the run is on GPUs.
USEFUL_TOKENS = {True: 16_384, False: 512}  # a micro-batch with more tokens is no faster, for a 7B model
USEFUL_HELD_OUT = {True: 256, False: 16}  # held-out completions that are worth generating at a time
USABLE_SHARE = {True: 0.85, False: 0.6}  # of a device; the rest is for fragmentation, or for a laptop's other programs
WIDTH_OF_7B = 3584  # a narrower model needs more tokens to keep a GPU busy while Python prepares the next pass
PROMPTS_PER_PASS = 6  # a pass's length in prompts: a split group reruns its prompt, which should be a small part
MOST_VLLM_ROWS = 512
LEAST_GATHERED_ROWS = 4  # generating even so few rows at a time beats gathering each layer for each token


class Workload(Footprint):
    """A run's estimated memory on one device, with the largest batch sizes that fit and the peak that they reach."""

    @property
    def host_and_disk(self) -> HostAndDisk:
        """What the run holds in host memory and on the disk."""
        return HostAndDisk(self)

    def sizes(self, max_steps: int) -> Sizes:
        """The batch sizes and engine choices that the job is told to use, with its number of steps."""
        return Sizes(
            max_steps=max_steps,
            micro_batch_tokens=self.micro_batch_tokens,
            generation_batch=self.generation_batch,
            micro_batch_size=self.micro_batch_size,
            gradient_checkpointing=self.checkpoints,
            engine=self.engine,
            vllm_bytes=self.vllm_bytes,
            vllm_bytes_without_cache=self.vllm_needs(0) if self.colocates else 0,
            vllm_least_cache_bytes=self.vllm_needs(1) - self.vllm_needs(0) if self.colocates else 0,
            vllm_replicas=self.vllm_replicas,
            folds=self.folds,
            precision=self.precision,
            prompt_tokens=self.prompt if self.config.envs_write_prompts else 0,
            gathers=self.gathers,
        )

    @property
    def fingerprint(self) -> str:
        """A digest of the hardware and batch sizes, which decide a step's time and may change when a run is resumed."""
        hardware = self.config.hardware
        site = [hardware.partition, hardware.constraint, hardware.gpu_type, hardware.cpus_per_task]
        if self.sharded:
            site.append("ZeRO-3")
        if self.placement.sharers > 1:
            site.append(f"{self.placement.sharers} runs at once")
        return digest([self.placement, self.sizes(0), self.offloads, self.shared, self.config.rollout.vllm, site])[:16]

    @cached_property
    def room(self) -> float:
        """The estimated bytes of a rank's device that are free for the current phase, such as generation."""
        return self._spare if self.vllm_sleeps else self._spare - self.vllm_bytes

    @property
    def _spare(self) -> float:
        """The device's usable bytes less those held throughout the run, before colocated vLLM takes its share."""
        return USABLE_SHARE[self.placement.on_gpu] * self.device_bytes - size_of(self.resident)

    def _largest(self, least: int, most: int, phase: Callable[[int], Items]) -> int:
        """The largest batch size from `least` to `most` that fits in the device's free memory, or `least` if none does.

        `phase` gives the bytes, by use, that a batch size needs.
        """
        sizes = range(least, most + 1)
        return sizes[max(0, bisect.bisect_right(sizes, self.room, key=lambda size: size_of(phase(size))) - 1)]

    # ---- Training

    @cached_property
    def checkpoints(self) -> bool:
        """Whether to use gradient checkpointing.

        Unless the user has chosen, it is on under ZeRO-3, and where the micro-batches that fit without it would leave a
        GPU idle or mostly repeat their prompt.
        """
        if (given := self.config.train.gradient_checkpointing) is not None:
            return given
        if self.sharded:  # the backward pass would keep every layer's weights
            return self.config.trains
        completions = min(self.config.algo.num_generations, self.completions_per_rank)
        enough = max(4 * self.prompt, USEFUL_TOKENS[self.placement.on_gpu] // 4)
        tokens = self.config.train.micro_batch_tokens or min(self.tokens_of(completions), enough)
        return self.config.trains and size_of(self._update(tokens, checkpoints=False)) > self.room

    @cached_property
    def micro_batch_tokens(self) -> int:
        """The tokens of a micro-batch: the user's setting, or else the most that fit and still add speed."""
        if self.config.train.micro_batch_tokens:
            return self.config.train.micro_batch_tokens
        whole_group = self.tokens_of(self.config.algo.num_generations) if self.shared else 0
        shared = min(whole_group, PROMPTS_PER_PASS * self.prompt)
        narrowness = max(1.0, WIDTH_OF_7B / self.model.hidden) if self.placement.on_gpu else 1.0
        useful = max(int(narrowness * USEFUL_TOKENS[self.placement.on_gpu]), shared, self.tokens_of(1))
        most = min(useful, self.tokens_of(self.completions_per_rank))
        return self._largest(self.tokens_of(1), most, lambda tokens: self._update(tokens, self.checkpoints))

    @property
    def micro_batch_size(self) -> int:
        """The number of full-length completions that a micro-batch holds, at least one."""
        sizes = range(1, self.completions_per_rank + 1)
        return max(1, bisect.bisect_right(sizes, self.micro_batch_tokens, key=self.tokens_of))

    def _update(self, micro_batch_tokens: int, checkpoints: bool) -> Items:
        """The memory of one training pass with this limit on a micro-batch's tokens.

        A pass holds at least one completion, and at most a rank's share of one update, which may split a group.
        """
        completions = self.completions_per_rank
        if mini_batch := self.config.algo.mini_batch_size:
            completions = min(completions, math.ceil(mini_batch / self.placement.ranks))
        most = self.tokens_of(completions) + (self.prompt if self.shared else 0)
        return self.training(max(self.tokens_of(1), min(micro_batch_tokens, most)), checkpoints)

    # ---- Generation

    @cached_property
    def generation_batch(self) -> int:
        """The number of completions that a rank generates at a time."""
        if fixed := self.config.algo.runner.fixed_generation_batch(self.completions_per_rank):
            return fixed
        wanted = max(self.completions_per_rank, 16, min(self.held_out_per_rank, USEFUL_HELD_OUT[self.placement.on_gpu]))
        if self.uses_vllm:  # vLLM pages its cache, and holds back what does not fit
            return self.config.rollout.batch_size or min(wanted, MOST_VLLM_ROWS)
        return self.config.rollout.batch_size or self._largest(1, wanted, self._generating)

    def _generating(self, batch: int) -> Items:
        """The estimated bytes, by use, of generating `batch` completions at a time.

        It is the larger of the needs of a training step and of an evaluation.
        """
        for_a_step = self.generation(min(batch, self.completions_per_rank))
        held_out = (self.generation(min(batch, one.completions), one) for one in self.evaluations)
        cache = max(for_a_step, *held_out, key=size_of)
        return cache | (self._gathered_layers if self.gathers else self.gathered_layer)

    @property
    def _gathered_layers(self) -> Items:
        """The memory for all of the policy's layers, gathered on one rank under ZeRO-3."""
        return {"gathered layers": self.whole_weights - self.model.outer * self.width}

    @cached_property
    def gathers(self) -> bool:
        """Whether under ZeRO-3 a rank has the memory to gather all layers once and generate with the whole model."""
        rows = min(self.config.rollout.batch_size or LEAST_GATHERED_ROWS, self.completions_per_rank)
        needs = size_of(self.generation(rows) | self._gathered_layers)
        return self.sharded and self.generates and not self.uses_vllm and needs <= self.room

    @cached_property
    def folds(self) -> bool:
        """Whether the built-in engine generates with a float32 copy of the weights that has LoRA merged in."""
        fits = size_of(self._generating(self.generation_batch)) + self.merged_lora_bytes <= self.room
        gains = (self.config.model.lora.r or not self.placement.on_gpu) and (self.gathers or not self.sharded)
        return bool(gains and fits and self.width == 4 and not self.config.model.quantization and not self.uses_vllm)

    @property
    def engine(self) -> str:
        return "vllm" if self.uses_vllm else "builtin"

    @property
    def vllm_sleeps(self) -> bool:
        """Whether colocated vLLM gives up its GPU memory during training."""
        return self.config.rollout.vllm.sleep and self.placement.on_gpu

    @cached_property
    def vllm_bytes(self) -> float:
        """The bytes of each rank's device that colocated vLLM gets. 0 if vLLM is not colocated."""
        if not self.colocates:
            return 0
        if share := self.config.rollout.vllm.memory_share:
            return share * self.device_bytes
        # A vLLM that never sleeps takes its memory from training, so it is not sized for evaluations.
        rows = self.generation_batch
        if not self.vllm_sleeps:
            rows = min(rows, max(self.completions_per_rank, 16))
        if self.placement.device_bytes is None:  # the rank then caps this figure at what its GPU has free
            return self.vllm_needs(min(rows, max(self.completions_per_rank, 16) if self.vllm_sleeps else 16))
        spare = self._spare if self.vllm_sleeps else self._spare / 2
        return max(self.vllm_needs(min(4, rows)), min(self.vllm_needs(rows), spare))

    @cached_property
    def vllm_replicas(self) -> int:
        """How many vLLM servers a node's serving GPUs are divided among. Each has the whole model.

        Replicas need no traffic between GPUs and each has a Python process of its own, so they beat tensor parallelism.
        There are as many as leave half of their memory for the cache, and room for a completion of full length.
        """
        settings = self.config.rollout.vllm
        gpus = max(1, settings.server_gpus)
        if not self.placement.on_gpu:
            return gpus
        per_gpu = (settings.memory_share or 0.9) * self.device_bytes
        needed = max(2 * self.model.parameters * self.width, self.vllm_needs(1))
        sizes = [size for size in range(1, gpus + 1) if not gpus % size and self.model.splits_over(size)]
        roomy = [size for size in sizes if needed <= size * per_gpu]
        return gpus // min(roomy, default=max(sizes))

    # ---- The peak

    @cached_property
    def phases(self) -> dict[str, Items]:
        """All the memory that the device holds in each phase. The phases take turns, so only the largest counts."""
        vllm = {"vLLM": self.vllm_bytes}
        own = self._generating(self.generation_batch) | {"folded weights": self.merged_lora_bytes if self.folds else 0}
        phases = {"generation": vllm | self.gathered_layer if self.uses_vllm else own}
        if self.config.trains:
            phases["update"] = self._update(self.micro_batch_tokens, self.checkpoints)
            phases["optimiser step"] = self.optimizer_step
        always = self.resident | ({} if self.vllm_sleeps else vllm)
        return {name: always | items for name, items in phases.items()} | {"start": self.start}

    @cached_property
    def items(self) -> Items:
        """The estimated bytes that a rank's device holds at its peak, by use. Entries of size 0 are left out."""
        return {name: size for name, size in max(self.phases.values(), key=size_of).items() if size}

    @property
    def total(self) -> float:
        """The device's peak memory in bytes."""
        return size_of(self.items)

    @property
    def fits(self) -> bool:
        """Whether the peak fits on the device. True if the device's size is unknown."""
        return self.total <= (self.placement.device_bytes or math.inf)

    @property
    def host_bytes(self) -> float:
        """The host memory that one node needs."""
        if self.placement.on_gpu:
            return self.host_and_disk.host_bytes_beside_gpus
        return self.total * self.placement.ranks_per_node + self.host_and_disk.vllm_host_bytes
