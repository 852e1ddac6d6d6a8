"""The DeepSpeed ZeRO-2 learner: every rank has the whole model, but only its slice of gradients and optimiser."""

import logging
from pathlib import Path
from typing import Any

import torch
from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state
from torch import Tensor

from algorithms.config.job import ZERO_BUCKET, Optimization
from algorithms.models.pairs import DUMMY_PAIR
from algorithms.models.policy import Policy
from algorithms.system.distributed import DistributedContext
from algorithms.system.uncompiled_deepspeed import deepspeed
from algorithms.training import resharding
from algorithms.training.optimizer import create_optimizer, set_learning_rate

log = logging.getLogger(__name__)


def zero_config(policy: Policy, settings: Optimization) -> dict[str, Any]:
    """Return the DeepSpeed config for the settings' ZeRO stage, precision, offloading and gradient clipping."""
    bucket = min(ZERO_BUCKET, _trained_weights(policy))
    bucket += bucket % 2
    zero: dict[str, Any] = {"stage": settings.zero_stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if settings.zero_stage == 3:  # gather one layer at a time, and step a bucket of weights at a time
        zero |= {"stage3_param_persistence_threshold": 0, "sub_group_size": ZERO_BUCKET, "overlap_comm": False}
        zero |= {"memory_efficient_linear": False}  # True would replace torch's linear for the whole process
    if settings.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": policy.device.type != "cpu"}
    # Adapters' gradients are few, so ranks add them up in float32. For a whole model that would double the traffic.
    exact_sums = {"communication_data_type": "fp32"} if settings.lora else {}
    return exact_sums | {
        "zero_optimization": zero,
        "bf16": {"enabled": settings.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "gradient_clipping": settings.train.max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own CPU Adam needs a compiler on the node
    }


def _trained_weights(policy: Policy) -> int:
    return sum(getattr(one, "ds_numel", one.numel()) for one in policy.parameters() if one.requires_grad)


def _kinds_of(groups: list[dict[str, Any]]) -> list[tuple[bool, bool]]:
    """What decides an optimiser's grouping of the weights: whether each group decays, and has a rate of its own."""
    return [(bool(group["weight_decay"]), group.get("rate_factor", 1) != 1) for group in groups]


class ZeroLearner:
    """The learner for DeepSpeed ZeRO-2, which shards the gradients and the optimiser's state over the ranks."""

    def __init__(self, policy: Policy, settings: Optimization, ranks: DistributedContext) -> None:
        self.policy = policy
        self.ranks = ranks
        self.optimizer = create_optimizer(policy, settings)
        # DeepSpeed's batch arithmetic is switched off: each loss is already its share of the step's.
        config = zero_config(policy, settings) | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
        self.module, *_ = deepspeed.initialize(model=policy, optimizer=self.optimizer, config=config)
        held = sum(flat.numel() for flat in self._master_weights())
        total = _trained_weights(policy)
        message = "ZeRO-%d: rank %d of %d optimises %d of %d trained weights."
        log.info(message, settings.zero_stage, ranks.rank, ranks.size, held, total)

    def _master_weights(self) -> list[Tensor]:
        """This rank's slices of the float32 weights."""
        return [flat for group in self.optimizer.param_groups for flat in group["params"]]

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self.module.set_gradient_accumulation_boundary(last)
        self.module.backward(loss * self.ranks.size)  # DeepSpeed takes the mean over ranks, and we want the sum

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self.module.step()
        return float(self.module.get_global_grad_norm())

    def save(self, checkpoint: Path) -> None:
        """Save this rank's shard. DeepSpeed's save_checkpoint would add a copy of the model, for every rank to read."""
        file = resharding.zero_shard(checkpoint, self.ranks.rank, self.module.bfloat16_enabled())
        file.parent.mkdir(exist_ok=True)
        torch.save({resharding.SHARD_KEY: self._shard()}, file)

    def _shard(self) -> dict[str, Any]:
        return dict(self.module.optimizer.state_dict())

    def load(self, checkpoint: Path) -> None:
        """Restore weights and optimiser, resharding them if another learner or number of ranks saved the checkpoint."""
        files = resharding.zero_shards(checkpoint)
        mine = resharding.read_shard(files[self.ranks.rank]) if len(files) == self.ranks.size else {}
        is_cut_alike = resharding.stage_of(mine) == self.module.zero_optimization_stage()
        if is_cut_alike and _kinds_of(resharding.groups_of(mine)) == _kinds_of(self.optimizer.param_groups):
            self._load_shard(mine)
            return
        # An optimiser creates its state in its first step, so take one that changes nothing.
        outputs = self.module([DUMMY_PAIR])
        reached = outputs.logprobs if outputs.values is None else outputs.logprobs + outputs.values
        self.backward(reached.sum() * 0, last=True)
        self.step(0.0)
        self._reshard(checkpoint, {name: one for name, one in self.policy.named_parameters() if one.requires_grad})

    def _load_shard(self, shard: dict[str, Any]) -> None:
        """Load this rank's own shard, but not the optimiser's settings in it, since a branch may have changed those."""
        zero = self.module.optimizer
        clip_grad = zero.clip_grad
        settings = [{key: x for key, x in group.items() if key != "params"} for group in self.optimizer.param_groups]
        shards = [shard if rank == self.ranks.rank else None for rank in range(self.ranks.size)]
        zero.load_state_dict(shards, load_from_fp32_weights=True)
        zero.clip_grad = clip_grad
        for group, own in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(own)
        self._refresh_model()

    def _refresh_model(self) -> None:
        """Set the model's weights from the float32 master weights, rounded and gathered."""
        self.module.optimizer.update_lp_params()

    def _set_step_count(self, state: dict[str, Any]) -> None:
        """Move Adam's step count from a weight's saved state into the optimiser. It is the same for all weights."""
        if (steps := state.pop("step", None)) is not None:
            for shard_state in self.optimizer.state.values():
                shard_state["step"].fill_(steps.item())

    def _reshard(self, checkpoint: Path, weights: dict[str, Any]) -> None:
        """Load each weight and its optimiser state from a checkpoint that was sharded differently, or not at all."""
        # DeepSpeed links weights to their state once it has stepped the first group, when the others have none yet.
        self.module.optimizer._relink_hp_params_optimizer_state()
        read = resharding.reader(checkpoint)
        for name, weight in weights.items():
            state = read(name, weight.shape)
            value = state.pop(resharding.WEIGHT).to(weight.device)
            weight.data.copy_(value)
            safe_set_full_fp32_param(weight, value)
            self._set_step_count(state)
            for key, value in state.items():
                safe_set_full_optimizer_state(weight, value.to(weight.device), key)
