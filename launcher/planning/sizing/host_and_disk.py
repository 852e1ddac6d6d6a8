"""Estimate the bytes that a run holds in its nodes' host memory and on the disk."""

from dataclasses import dataclass

from launcher.planning.sizing.device_memory import Footprint
from launcher.planning.slurm.placement import GB


@dataclass(frozen=True)
class HostAndDisk:
    """The bytes that a run holds outside its devices: in its nodes' host memory, and on the disk."""

    footprint: Footprint

    @property
    def host_bytes_beside_gpus(self) -> float:
        """Host memory that one GPU node needs. Checkpoints pass through it as they are saved and loaded."""
        footprint = self.footprint
        ranks = footprint.placement.ranks_per_node
        rank = 4 * GB + (4 + footprint.state_bytes) * footprint.trained_per_rank
        if footprint.offloads:
            rank += (10 + footprint.state_bytes + footprint.scratch_bytes) * footprint.trained_per_rank
        if footprint.sharded:  # each rank makes its own copy of weight files that it cannot use as they are
            stored = str(getattr(footprint.model.config, "dtype", None) or footprint.precision).removeprefix("torch.")
            is_converted = stored != footprint.precision or footprint.model.experts > 0
            rank = max(rank, 4 * GB + (footprint.whole_weights if is_converted else 0))
        once = self.model_file_bytes * (1 if footprint.sharded else ranks)
        return self.vllm_host_bytes + once + rank * ranks + 1.2 * max(self.merged_bytes, default=0)

    @property
    def vllm_host_bytes(self) -> float:
        """Host memory that vLLM needs on one node: its workers and, for a server, the old and the new weights.

        On GPUs the workers need host memory to compile.
        """
        footprint = self.footprint
        placement = footprint.placement
        if not footprint.uses_vllm:
            return 0
        if footprint.colocates:
            return 6 * GB * placement.ranks_per_node if placement.on_gpu else 0
        server_gpus = footprint.config.rollout.vllm.server_gpus
        own = 6 * GB * (server_gpus + 2) if placement.on_gpu else max(1, server_gpus) * footprint.vllm_needs(1)
        return own + 2 * self.sent_bytes

    @property
    def sent_bytes(self) -> float:
        """The bytes sent to a vLLM server after each step: the adapters alone, or all weights. 0 without a server."""
        footprint = self.footprint
        if not footprint.config.rollout.has_server:
            return 0
        model = footprint.model
        is_adapter = footprint.config.model.served_lora_rank(model.config.model_type)
        return (model.trained if is_adapter else model.parameters) * footprint.width

    @property
    def merged_bytes(self) -> list[float]:
        """The size of each model whose adapters must be merged into their base before the run starts.

        Rank 0 builds each merged model in host memory, and writes it beside the runs.
        """
        footprint = self.footprint
        return [
            (footprint.auxiliary[role].values if role else footprint.model.parameters) * footprint.width
            for role in footprint.merges
        ]

    @property
    def model_file_bytes(self) -> float:
        """The size of the trained weights as a saved model. Adapters are saved in float32."""
        footprint = self.footprint
        return footprint.trained * (4 if footprint.config.model.lora.r else footprint.width)

    @property
    def checkpoint_bytes(self) -> float:
        """The size of one checkpoint: the saved model, the learner's float32 weights and the optimiser state.

        Stock TRL under ZeRO adds DeepSpeed's copy of the weights.
        """
        footprint = self.footprint
        again = footprint.trained * footprint.width if footprint.zero and footprint.config.uses_stock_trl else 0
        return self.model_file_bytes + again + (4 + footprint.state_bytes) * footprint.trained

    @property
    def disk_bytes(self) -> float:
        """The most disk space that the run's checkpoints and merged models take at once, without its history.

        That is one checkpoint more than are kept, since an old one is removed only once the new one is whole.
        """
        config = self.footprint.config
        kept = config.train.newest_checkpoints
        if config.train.rolls_back:  # the checkpoints that it may go back to, and the best at two of them
            kept += 5 if config.train.evaluates else 3
        if config.train.evaluates:  # the best checkpoint
            kept += 1
        if config.eval.limits:  # the last checkpoint that was within the limits
            kept += 1
        checkpoints = (kept + 1) * self.checkpoint_bytes if config.trains else 0
        return checkpoints + sum(self.merged_bytes)
