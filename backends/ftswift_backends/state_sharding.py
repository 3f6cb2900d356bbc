"""How an engine divides gradients and optimizer state among its devices, for memory estimates."""

from dataclasses import dataclass
from typing import Self

from ftswift_backends import zero_config

FP32_BYTES = 4
ADAM_BYTES = 2 * FP32_BYTES


@dataclass(frozen=True, kw_only=True)
class StateSharding:
    """The number of devices over which each kind of state is sharded. By default every device holds all of it."""

    gradients: int = 1
    optimizer: int = 1
    master_weights: bool = False
    """ZeRO keeps an fp32 copy of the weights beside the optimizer state."""
    offloads_optimizer: bool = False

    @classmethod
    def for_zero(cls, config: zero_config.Config, devices: int) -> Self:
        """Returns the sharding of a DeepSpeed config: stage 1 shards the optimizer, and stage 2 the gradients too."""
        stage = zero_config.zero_stage(config)
        offload = (config.get("zero_optimization") or {}).get("offload_optimizer") or {}
        return cls(
            gradients=devices if stage >= 2 else 1,
            optimizer=devices if stage >= 1 else 1,
            master_weights=True,
            offloads_optimizer=offload.get("device", "none") != "none",
        )

    def bytes_per_parameter(self, device_type: str, optimizer_bytes: int = ADAM_BYTES) -> float:
        """Returns what one device holds for each trainable parameter, beside the weight itself."""
        is_on_host = self.offloads_optimizer and device_type != "cpu"
        optimizer = 0 if is_on_host else optimizer_bytes + FP32_BYTES * self.master_weights
        return FP32_BYTES / self.gradients + optimizer / self.optimizer
