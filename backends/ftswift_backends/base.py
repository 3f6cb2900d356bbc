"""The interface between the trainer and a training engine, implemented for plain PyTorch on one device."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ftswift_backends import host_memory
from ftswift_backends.ranks import Ranks
from ftswift_backends.shards import LocalShard, ShardReader
from ftswift_backends.state_sharding import StateSharding

logger = logging.getLogger(__name__)

State = dict[str, Any]
LoadLayer = Callable[[nn.Module], None]
"""Reads the weights of a module that were left unread when the model loaded."""

SINGLE_PROCESS = Ranks()
# These choose how an optimizer computes and not its result, so a resumed run keeps its own device's values.
IMPLEMENTATION_SETTINGS = ("fused", "foreach", "capturable")


def default_device(*, use_cpu: bool = False, index: int | None = None) -> torch.device:
    """Returns the accelerator that torch finds, or the CPU."""
    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return accelerator if index is None else torch.device(accelerator.type, index)


def full_shape(tensor: Tensor) -> torch.Size:
    """Returns a tensor's unsharded shape, also for a ZeRO-3 parameter, which is empty between its uses."""
    return getattr(tensor, "ds_shape", tensor.shape)


class Backend:
    """Runs training with plain PyTorch on one device, and is the base class of every other engine.

    It is a class and not a protocol because most engines share most of these methods.
    """

    name = "PyTorch"
    manages_state = False
    """Whether state must go through `full_tensor`, `assign`, `optimizer_state` and `load_optimizer_state`."""
    shards_weights = False
    """Whether a weight is gathered only while its module runs."""
    loads_by_layer = False
    """Whether `place` reads each layer's weights just before it shards them, so that no rank holds them all."""
    single_head_call = False
    """Whether each call of the LM head gathers its weight, so that all ranks must call it equally often."""
    needs_lockstep = False
    """Whether each backward pass communicates with the other ranks, so that all must run equally many."""
    is_lazy = False
    """Whether each new shape costs a compilation, and reading a value stalls the device, as under XLA."""

    def __init__(self, device: torch.device, ranks: Ranks = SINGLE_PROCESS) -> None:
        self.device, self.ranks = device, ranks
        self.stock_steps_reason: str | None = None
        self.stock_saves_reason: str | None = None

    # Set-up

    @property
    def devices(self) -> int:
        """The number of devices that share a step's rows."""
        return self.ranks.size

    @property
    def loading_device(self) -> torch.device | None:
        """The device for `from_pretrained` to load onto, or None to leave that to `place` or the engine."""
        return self.device

    def describe(self) -> str:
        """Names the devices and the engine, for the log."""
        return self.device.type if self.name == Backend.name else f"{self.devices} x {self.device.type} ({self.name})"

    def preferred_dtype(self) -> torch.dtype:
        """Returns the dtype that `--dtype auto` computes in.

        It is fp32 on every CPU. bf16 may be faster on one with AMX, but that has not been measured, and a run's numbers
        would then depend on the machine.
        """
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def dtype_warning(self, dtype: torch.dtype) -> str | None:
        """Returns why this dtype is a poor choice on the device, or None."""
        if self.device.type == "cpu" and dtype != torch.float32:
            return "half precision is several times slower than fp32 on a CPU without hardware for it"
        return None

    def training_fields(self) -> dict[str, Any]:
        """Returns this engine's defaults for the `TrainingArguments` that ftswift builds."""
        return {}

    def configure(self, training_args: Any) -> None:
        """Adjusts the `TrainingArguments` before a model loads."""
        # With several GPUs in view the Trainer would pick nn.DataParallel and multiply the batch.
        training_args._n_gpu = min(training_args.n_gpu, 1)
        if self.device.type != "cuda":
            training_args.dataloader_pin_memory = False

    def loading_unsharded(self, training_args: Any) -> AbstractContextManager[None]:
        """Surrounds the loading of another model than the one that trains, which the engine must leave alone."""
        return nullcontext()

    def place(self, model: Any, training_args: Any, load_layer: LoadLayer) -> nn.Module:
        """Moves or shards a model that already has its adapter, and returns the model for the Trainer."""
        return model

    def prepare(self, model: nn.Module, accelerator: Any) -> nn.Module | None:
        """Readies the model for training on this engine, and returns what `wrap` does."""
        if self.needs_lockstep and self.ranks.size > 1:
            _disable_layer_drop(model)
        return self.wrap(model, accelerator)

    def wrap(self, model: nn.Module, accelerator: Any) -> nn.Module | None:
        """Runs just before the Trainer makes its optimizer. Returns the engine's own wrapper, if it has one."""
        return None

    def register_optimizer(self, optimizer: Any) -> None:
        """Records what the engine needs of a new optimizer, before the engine changes it."""

    def parameter_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        """Returns the optimizer's groups with the model's own parameters, not the engine's flattened ones."""
        return optimizer.param_groups

    # Memory

    @property
    def saturating_tokens(self) -> int:
        """The micro-batch size past which the device gains no speed."""
        return 512 if self.device.type == "cpu" else 16384

    def free_memory(self) -> int:
        """Returns the bytes that this process can still allocate on the device."""
        return self.free_memory_on(self.device)

    def free_memory_on(self, device: torch.device) -> int:
        """Returns the same for any device, such as another that `device_map` has put layers on."""
        if device.type != "cuda":
            return host_memory.available() // (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.devices > 1 else 1)
        device_free, _ = torch.cuda.mem_get_info(device)
        return device_free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)

    @property
    def state_sharding(self) -> StateSharding:
        """How the engine divides gradients and optimizer state among the devices."""
        return StateSharding()

    def peak_memory(self) -> int:
        """Returns the peak bytes reserved on the device, or the process's peak if the device reports none."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        return host_memory.process_peak()

    # A step

    @property
    def is_async(self) -> bool:
        """Whether the host queues work for the device, so that reading a value waits for all of it."""
        return self.is_lazy or self.device.type != "cpu"

    @property
    def waits_for_every_pass(self) -> bool:
        """Whether a pass cannot be skipped or repeated, because the engine or the other ranks wait for it."""
        return self.ranks.size > 1 or self.needs_lockstep

    def host_loader(self, loader: Any) -> Any:
        """Returns a data loader whose batches can be read without waiting for the device."""
        return loader

    def shard_batch(self, inputs: Any) -> None:
        """Divides a batch on the device among the devices of this one process."""

    def accumulate(self, model: nn.Module, accelerator: Any, *, last: bool) -> AbstractContextManager[Any]:
        """Surrounds one micro-batch's forward and backward pass. Gradients are synchronized only in the `last`."""
        return nullcontext() if last else accelerator.no_sync(model)

    def backward(self, loss: Tensor, accelerator: Any) -> None:
        """Runs the backward pass of a loss that is already scaled for accumulation."""
        accelerator.backward(loss)

    def forward_only(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        """Surrounds a forward pass that has no backward pass, and gives the module to call."""
        return nullcontext(model)

    def gradient_norm(self, model_wrapped: Any, reported: Tensor | float | None) -> Tensor:
        """Returns the step's gradient norm, after its last backward pass. `reported` is the Trainer's value."""
        return torch.as_tensor(0.0 if reported is None else reported).reshape(())

    def clip_gradients(self, accelerator: Any, max_norm: float) -> Tensor | None:
        """Clips the gradients and returns their norm before that, or returns None to leave the job to accelerate."""
        return None

    def end_step(self) -> None:
        """Runs after the optimizer's update, and before any log, validation or save."""

    # State. With `manages_state`, every rank must make these calls.

    def full_tensor(self, tensor: Tensor, like: Tensor | None = None) -> Tensor:
        """Returns a weight unsharded, or optimizer state that is sharded `like` a weight."""
        return tensor.detach()

    def shard_like(self, value: Tensor, like: Tensor) -> Tensor:
        """Shards a full tensor in the same way as the weight `like`, on its device."""
        return value.to(like.device, copy=True)

    @torch.no_grad()
    def assign(self, weight: Tensor, value: Tensor) -> None:
        """Sets a weight, which may be sharded, from a full tensor."""
        weight.copy_(self.shard_like(value.to(weight.dtype), weight))

    @contextmanager
    def loading_weights(self, model_wrapped: Any, accelerator: Any) -> Iterator[None]:
        """Surrounds a series of `assign` or `load_shard` calls."""
        yield

    def shard_to_save(self, tensor: Tensor, like: Tensor | None = None) -> LocalShard:
        """Returns this rank's part of a weight, or of optimizer state. The ranks' parts cover it exactly once."""
        return LocalShard.whole(tensor).part(self.ranks.rank, self.ranks.size)

    @torch.no_grad()
    def load_shard(self, tensor: Tensor, stored: ShardReader) -> None:
        """Sets a weight, or optimizer state, and reads only as much of it as this rank holds."""
        if tensor.is_contiguous():
            stored.read_shard(LocalShard.whole(tensor))
        else:
            tensor.copy_(stored.read())

    def share_loaded_shards(self, model_wrapped: Any) -> None:
        """Runs after all weights have been through `load_shard`."""

    def keep_on_main(self, tensor: Tensor) -> Tensor | None:
        """Returns a copy of a full tensor on the CPU in the main process, and None on other ranks."""
        return tensor.to("cpu", copy=True) if self.ranks.is_main_process else None

    def optimizer_state(
        self, model_wrapped: Any, optimizer: Any, scheduler: Any, *, sharded: bool = False
    ) -> tuple[State, State]:
        """Returns the optimizer and scheduler state in one process's format.

        Only rank 0 gets the tensors; with `sharded`, each rank gets a `LocalShard` of each but the scalars.
        """

        def collect(value: Tensor, weight: Tensor) -> LocalShard | Tensor | None:
            if sharded and value.ndim:
                return self.shard_to_save(value, weight)
            return self.keep_on_main(self.full_tensor(value, weight))

        saved = optimizer.state_dict()
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        state = {
            index: {
                key: collect(value, weights[index]) if isinstance(value, Tensor) else value
                for key, value in entry.items()
            }
            for index, entry in sorted(saved["state"].items())
        }
        return saved | {"state": state}, scheduler.state_dict()

    def load_optimizer_state(
        self, model_wrapped: Any, optimizer: Any, scheduler: Any, saved: State, scheduler_state: State
    ) -> None:
        """Loads optimizer and scheduler state that is in one process's format, and shards it as the engine needs."""
        groups = [
            saved_group | {key: group[key] for key in IMPLEMENTATION_SETTINGS if key in group}
            for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True)
        ]
        optimizer.load_state_dict({"state": {}, "param_groups": groups})
        for saved_group, group in zip(groups, optimizer.param_groups, strict=True):
            for index, weight in zip(saved_group["params"], group["params"], strict=True):
                step_device = weight.device if group.get("fused") or group.get("capturable") else "cpu"
                for key, value in saved["state"].get(index, {}).items():
                    if isinstance(value, Tensor) and key == "step":
                        value = value.to(step_device, copy=True)
                    elif isinstance(value, Tensor):
                        value = self.shard_like(value.to(weight.dtype), weight)
                    elif isinstance(stored := value, ShardReader):
                        self.load_shard(value := torch.zeros_like(weight), stored)
                    optimizer.state[weight][key] = value
        scheduler.load_state_dict(scheduler_state)


def _disable_layer_drop(model: nn.Module) -> None:
    modules = [module for module in model.modules() if vars(module).get("layerdrop")]
    for module in modules:
        vars(module)["layerdrop"] = 0.0
    if modules:
        logger.warning("LayerDrop is off: every rank must run the same layers.")
