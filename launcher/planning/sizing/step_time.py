"""Estimate the seconds of a step from the model's arithmetic and the device's rates."""

import contextlib
import math
import os
from dataclasses import dataclass
from functools import cached_property

from algorithms.algorithm import needs_old_logprobs_first
from algorithms.config.job import PREFILL_TOKENS
from algorithms.config.runners import RL_LOOP
from algorithms.system.run_folder import Timings
from launcher.planning.checks.environment import EnvTrial
from launcher.planning.sizing.batch_sizes import Workload
from launcher.planning.slurm.gpus import GPUS, Gpu
from rewards import plugins
from rewards.errors import InputError

ARITHMETIC_SHARE = 0.4  # the share of a GPU's peak FLOP/s that training usually reaches
MEMORY_SHARE = 0.7  # the share of a GPU's peak memory bandwidth that is usually reached
LAUNCH_SECONDS = 25e-6  # for Python to issue one operator on a CPU
OPS_PER_LAYER = {True: 73, False: 52}  # in a forward pass, by whether it has adapters, as rehearsals count
OWN_OPS_PER_LAYER = {True: 20, False: 34}  # in a decoding step of algorithms/models/dense, by whether on a GPU
REPLAY_SECONDS = 3e-6  # that a GPU spends on each operator of a CUDA graph, however small
# The host's times beside a GPU: those of benchmarks/host_time.py, with a margin for CUDA's launches.
PASS_SECONDS_PER_LAYER = 1.0e-3  # to issue a forward pass without gradients
MICRO_BATCH_SECONDS_PER_LAYER = 5e-3  # to issue a forward and a backward pass
TOKEN_SECONDS = {"builtin": 2e-6, "vllm": 12e-6}  # to take one sampled token from an engine
IMAGE_SECONDS = 0.02  # to decode and scale one image
CORE_FLOPS = 50e9
CORE_BYTES_PER_SECOND = 8e9
NETWORK_BYTES_PER_SECOND = 12.5e9  # 100 Gbit/s between nodes
OFFLOADED_WEIGHTS_PER_SECOND = 5e8  # that a rank copies to the host, updates there and copies back
DISK_BYTES_PER_SECOND = 500e6
HOST_BYTES_PER_SECOND = 1e9  # at which weights go from a rank to a vLLM server
USUAL_ROUNDS = 3  # rounds of dynamic sampling that a step usually takes
IMPORT_SECONDS = {True: 60, False: 10}  # to import the libraries, by whether they are on a cluster's file system


@dataclass(frozen=True)
class Speed:
    """Estimates how long a workload takes to start, take a step, evaluate and save."""

    work: Workload
    prompt: int  # tokens of a typical prompt
    env: EnvTrial | None = None

    def timings(self) -> Timings:
        """The estimates, in the form in which a run records its measured timings."""
        work = self.work
        reading = work.whole_weights / DISK_BYTES_PER_SECOND
        return Timings(
            steps=0,
            step_seconds=self.step_seconds if work.config.trains else 0.0,
            evaluation_seconds=self._evaluation(),
            save_seconds=work.host_and_disk.checkpoint_bytes / DISK_BYTES_PER_SECOND,
            start_seconds=IMPORT_SECONDS[work.placement.executor == "slurm"] + reading,
            peak_gb=0.0,
        )

    def assumptions(self) -> list[str]:
        """What the estimate assumes, as phrases to show to the user."""
        work = self.work
        flops, bandwidth = self._rates
        device = f"{self._cores} CPU cores"
        if work.placement.on_gpu:
            unnamed = "" if work.placement.gpu else " (set hardware.gpu_model to plan for another)"
            device = f"the {self._gpu.name}{unnamed}"
        launching = f", and {LAUNCH_SECONDS * 1e6:.0f} µs an operator"
        if work.placement.on_gpu:
            launching = f", and {TOKEN_SECONDS[work.engine] * 1e6:.0f} µs of Python a token"
        if work.has_own_layers and work.placement.on_gpu and not work.uses_vllm:
            launching += ", with decoding replayed as a CUDA graph"
        found = [
            f"{device} at {flops / 1e12:.3g} TFLOP/s and {bandwidth / 1e9:,.0f} GB/s{launching}",
            f"prompts of {self.prompt:,} tokens, and every completion at its full {self._completion:,}",
        ]
        if self._rounds > 1:
            found.append(f"{self._rounds} rounds of dynamic sampling a step")
        network = f", and {NETWORK_BYTES_PER_SECOND / 1e9:g} GB/s between nodes" if work.placement.nodes > 1 else ""
        found.append(f"storage at {DISK_BYTES_PER_SECOND / 1e6:.0f} MB/s{network}")
        if self.env:
            found.append(
                f"{self.env.turns} turns an episode, answered as quickly as the scripted ones, and no time for rewards"
            )
        else:
            found.append("no time for rewards, their models, tools or the queue")
        return found

    @property
    def _rounds(self) -> int:
        """The rounds of dynamic sampling to assume in a step.

        A run whose length is set in epochs counts one round, since more rounds then mean fewer steps.
        """
        config = self.work.config
        if not config.train.max_steps:
            return 1
        return min(config.algo.needs.sampling_rounds, USUAL_ROUNDS) or 1

    @property
    def _gpu(self) -> Gpu:
        return self.work.placement.gpu or GPUS["a100" if self.work.placement.has_bfloat16 else "v100"]

    @property
    def _cores(self) -> int:
        placement = self.work.placement
        if placement.executor == "slurm":
            return self.work.config.hardware.cpus_per_task
        return max(1, (os.cpu_count() or 1) // (placement.ranks_per_node * placement.sharers))

    @cached_property
    def _rates(self) -> tuple[float, float]:
        """The FLOP a second and the memory bandwidth, in bytes a second, that a rank is expected to reach."""
        if not self.work.placement.on_gpu:
            return CORE_FLOPS * self._cores, CORE_BYTES_PER_SECOND * min(self._cores, 8)
        gpu = self._gpu
        peak = (self.work.width == 2 and gpu.bfloat16_tflops) or gpu.float32_tflops
        share = 1 / self.work.placement.sharers
        return share * ARITHMETIC_SHARE * peak * 1e12, share * MEMORY_SHARE * gpu.memory_gb_per_second * 1e9

    @property
    def _completion(self) -> int:
        return self.work.config.rollout.room_after(self.prompt)

    def _pass(self, flops: float, read_bytes: float, *, launched: bool = True) -> float:
        """The estimated seconds of a forward pass that computes `flops` and reads `read_bytes` from memory.

        `launched` says whether Python issues its operators one by one. A GPU computes while the host issues operators;
        a CPU does the two in turn.
        """
        work = self.work
        rate, bandwidth = self._rates
        computing = max(flops / rate, read_bytes / bandwidth)
        if not launched:
            return computing
        if work.placement.on_gpu:
            return max(computing, work.model.layers * PASS_SECONDS_PER_LAYER)
        ops = work.model.layers * OPS_PER_LAYER[bool(work.config.model.lora.r) and not work.folds]
        return computing + ops * LAUNCH_SECONDS

    def _activation_bytes(self, rows: float) -> float:
        """The bytes of activations and logits that a decoding step of `rows` moves on a GPU, as rehearsals count."""
        model = self.work.model
        values = model.layers * (32 * model.hidden + 7 * model.mlp_width) + 2 * model.vocabulary
        return rows * values * self.work.width if self.work.placement.on_gpu else 0

    def _flops(self, tokens: float, context: float) -> float:
        """The FLOP of a forward pass over `tokens`: two per active weight, and attention over `context` tokens."""
        model = self.work.model
        attending = model.layers - model.recurrent_layers
        recurrence = 8 * model.recurrent_layers * model.recurrent_values
        return tokens * (2 * model.active_parameters + 4 * attending * model.query_width * context + recurrence)

    def _looking(self, episodes: int) -> float:
        """The estimated seconds of preparing so many episodes' images, and running the vision tower once over each."""
        work = self.work
        if not work.tower:
            return 0.0
        distinct = math.ceil(episodes / work.config.algo.num_generations) if work.images.are_per_prompt else episodes
        computing = work.tower.flops_per_episode / self._rates[0]
        issuing = work.images.per_episode * work.tower.tower.layers * PASS_SECONDS_PER_LAYER
        return distinct * (max(computing, issuing) + work.images.per_episode * IMAGE_SECONDS)

    def _generation(self, rows: int, prompts: int, length: int) -> float:
        """The estimated seconds in which a rank gets `rows` completions of `length` tokens for `prompts` prompts.

        A node's vLLM servers share the work of all its ranks.
        """
        work = self.work
        launched = not work.uses_vllm
        episodes = rows
        batches = math.ceil(rows / work.generation_batch)
        gpus = work.config.rollout.vllm.server_gpus if work.placement.on_gpu else 0
        if gpus:  # from here on, one server's share
            gpus //= work.vllm_replicas
            rows = math.ceil(rows * work.placement.ranks_per_node / work.vllm_replicas)
            prompts = math.ceil(prompts * work.placement.ranks_per_node / work.vllm_replicas)
            room = max(0.9 * gpus * work.device_bytes - work.vllm_needs(0), 1.0)
            batches = min(rows, max(batches, math.ceil(work.tokens_of(rows) * work.cache_bytes_per_token / room)))
        width = rows / batches
        cached = (prompts * self.prompt + rows * length / 2) / batches * work.cache_bytes_per_token
        is_ours = launched and work.has_own_layers
        moved = work.whole_weights + cached + self._activation_bytes(width) + 4 * width * work.state_bytes_per_sequence
        token = self._pass(self._flops(width, self.prompt + length / 2), moved, launched=launched and not is_ours)
        if is_ours:
            per_op = REPLAY_SECONDS if work.placement.on_gpu else LAUNCH_SECONDS
            token += work.model.layers * OWN_OPS_PER_LAYER[work.placement.on_gpu] * per_op
        gathering = self._gathering if launched and not work.gathers else 0.0
        token = max(token / (gpus or 1) + gathering, width * TOKEN_SECONDS[work.engine])
        passes = min(prompts, math.ceil(prompts * self.prompt / PREFILL_TOKENS[work.placement.on_gpu])) or 1
        flops = self._flops(prompts * self.prompt / passes, self.prompt / 2)
        prefill = passes * (self._pass(flops, work.whole_weights, launched=launched) / (gpus or 1) + gathering)
        prefill += self._looking(episodes) / (gpus or 1)
        env = self.env
        if not env:
            return prefill + batches * length * token
        observations = env.turns - 1
        sampled = length - observations * env.observation_tokens
        sampled = min(sampled, env.turns * (env.max_turn_tokens or length))
        flops = self._flops(env.observation_tokens, self.prompt + length / 2)
        weights = work.whole_weights if launched else 0  # vLLM reads many observations in one pass over the weights
        reading = self._pass(flops, weights, launched=launched)
        waiting = batches * (env.reset_seconds + env.turns * env.turn_seconds)
        return prefill + batches * sampled * token + rows * observations * reading + waiting

    def _evaluation(self) -> float:
        """The estimated seconds of generating completions for every held-out set once."""
        work = self.work
        config = work.config
        if not (work.held_out and config.all_rewards.all_components()):
            return 0.0
        return sum(
            self._generation(rows, math.ceil(rows / group) if work.shared else rows, rollout.room_after(self.prompt))
            for rows, group, rollout in work.evaluations
            if rows
        )

    @property
    def step_seconds(self) -> float:
        """The estimated seconds of one step. Generation and training overlap in an asynchronous run on GPUs."""
        phases = self.generation_seconds, self.training_seconds
        return max(phases) if self.work.config.rollout.max_staleness and self.work.placement.on_gpu else sum(phases)

    @property
    def generation_seconds(self) -> float:
        """The estimated seconds of generating a step's completions, including sending the weights to a vLLM server."""
        work = self.work
        rows = work.completions_per_rank
        if work.config.is_supervised:
            return 0.0
        sending = work.host_and_disk.sent_bytes / HOST_BYTES_PER_SECOND
        return self._rounds * self._generation(rows, work.prompts_among(rows), self._completion) + sending

    @property
    def training_seconds(self) -> float:
        """The estimated seconds of a step's forward and backward passes, communication and optimiser updates."""
        work = self.work
        algo = work.config.algo
        rows = work.completions_per_rank
        length = self._completion
        prompts = work.prompts_among(rows)
        batches = math.ceil(rows / work.micro_batch_size)
        flops = self._flops(max(prompts, batches) * self.prompt, self.prompt / 2)
        flops += self._flops(rows * length, self.prompt + length / 2)
        forward = batches * self._pass(flops / batches, work.whole_weights)
        # The backward pass costs a forward pass for the activations' gradients, and another for trained weights'.
        # Gradient checkpointing costs one more.
        extra_in_backward = (0 if work.config.model.lora.r else 1) + (1 if work.checkpoints else 0)
        passes: float = algo.num_iterations * (2 + extra_in_backward)
        if work.placement.on_gpu:  # the host issues a micro-batch's two passes while the GPU computes
            issuing = algo.num_iterations * batches * work.model.layers * MICRO_BATCH_SECONDS_PER_LAYER
            waiting = max(0.0, issuing - passes * forward)
        else:
            waiting = 0.0
        if algo.beta:  # the reference model
            passes += 1
        with contextlib.suppress(InputError):  # the algorithm of an old run may import only under that run's snapshot
            if algo.runner is RL_LOOP and needs_old_logprobs_first(plugins.load(algo._target_), algo):
                passes += 1
        for name in algo.needs.all_frozen:  # whole distributions are not kept, so each pass computes them again
            size = work.auxiliary.get(f"algo.{name}")
            times = algo.num_iterations if name in algo.needs.frozen_logits else 1
            passes += times * (size.values / work.model.parameters if size else 1)
        if algo.needs.top_entropy_quantile < 1:
            passes += algo.num_iterations
        # ZeRO-3 gathers the layers only once for a whole backward pass.
        gathered = batches * (passes - algo.num_iterations * extra_in_backward)
        # A frozen tower's features are left from generating, unless vLLM has done that, or nothing is generated.
        looks = passes if work.config.model.vision == "trained" else float(work.uses_vllm or work.config.is_supervised)
        waiting += looks * self._looking(rows)
        return passes * forward + waiting + gathered * self._gathering + self._optimiser(algo.num_iterations * batches)

    @property
    def _link(self) -> float:
        """The bytes a second that a rank can receive from the other ranks."""
        placement = self.work.placement
        link = self._gpu.link_gb_per_second * 1e9 if placement.on_gpu else CORE_BYTES_PER_SECOND
        return min(link, NETWORK_BYTES_PER_SECOND) if placement.nodes > 1 else link

    @property
    def _gathering(self) -> float:
        """Under ZeRO-3, the seconds in which the ranks gather every layer once."""
        work = self.work
        return work.whole_weights / self._link if work.sharded and work.placement.ranks > 1 else 0.0

    def _optimiser(self, backward_passes: int) -> float:
        """The estimated seconds of a step's optimiser updates, with the communication among the ranks.

        ZeRO adds up the ranks' gradients in every backward pass, and gathers the weights after every update.
        """
        work = self.work
        updates = work.config.updates_per_step
        transfers = 2 * max(backward_passes, updates) + updates if work.placement.ranks > 1 else 0
        sent = work.trained * work.width * transfers
        rate = OFFLOADED_WEIGHTS_PER_SECOND if work.offloads else self._rates[1] / (16 + 2 * work.state_bytes)
        return sent / self._link + updates * work.trained_per_rank / rate
