"""A method that vLLM adds to its worker processes, with which they take the policy's weights."""

from typing import Any

EXTENSION = f"{__name__}.WorkerExtension"
LOAD_WEIGHTS = "load_policy_weights"


class WorkerExtension:
    """Mixed into vLLM's worker class through its option `worker_extension_cls`."""

    def load_policy_weights(self: Any, **source: Any) -> None:
        """Reload the model's weights, which also lays each layer out again for vLLM's kernels.

        vLLM 0.30's CPU build leaves that out for experts, whose kernel would then read them in the wrong order.
        """
        self.reload_weights(**source)
        if self.vllm_config.device_config.device.type != "cpu":
            return
        for layer in self.get_model().modules():
            if hasattr(layer, "w13_weight"):
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
