"""Plain PyTorch in one process."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ftswift_backends import host_memory


def default_device(*, use_cpu: bool = False) -> torch.device:
    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    return accelerator or torch.device("cpu")


@dataclass(frozen=True)
class NativeBackend:
    device: torch.device

    @property
    def saturating_tokens(self) -> int:
        return 512 if self.device.type == "cpu" else 16384

    def preferred_dtype(self) -> torch.dtype:
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def dtype_warning(self, dtype: torch.dtype) -> str | None:
        if self.device.type == "cpu" and dtype != torch.float32:
            return "half precision is several times slower than fp32 on a CPU without hardware for it"
        return None

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return host_memory.available()
        unclaimed, _ = torch.cuda.mem_get_info(self.device)
        return unclaimed + torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        return host_memory.process_peak()

    def configure(self, training_arguments: Any) -> None:
        # With several GPUs in view the Trainer would pick nn.DataParallel and multiply the batch.
        training_arguments._n_gpu = min(training_arguments.n_gpu, 1)
        if self.device.type != "cuda":
            training_arguments.dataloader_pin_memory = False

    def is_single_process(self, trainer: Any) -> bool:
        return self.saves_alone(trainer) and trainer.args.n_gpu <= 1

    def saves_alone(self, trainer: Any) -> bool:
        return trainer.accelerator.distributed_type.value == "NO" and trainer.args.world_size == 1

    def accumulating(self, trainer: Any, model: torch.nn.Module, *, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else trainer.accelerator.no_sync(model)
