"""What the mixins' collaborators may use of a transformers Trainer."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol


class PublicTrainer(Protocol):
    """The Trainer's public attributes. They are read at each use, because `train` replaces several of them.

    A collaborator that needs one of the Trainer's private methods is given it as a callable.
    """

    args: Any
    state: Any
    control: Any
    accelerator: Any
    callback_handler: Any
    model: Any
    model_wrapped: Any
    model_init: Any
    optimizer: Any
    lr_scheduler: Any
    optimizer_cls_and_kwargs: Any
    train_dataset: Any
    data_collator: Any
    processing_class: Any
    compute_loss_func: Any
    compute_metrics: Any
    add_callback: Callable[..., Any]
    pop_callback: Callable[..., Any]
    log: Callable[..., Any]
    compute_loss: Callable[..., Any]
    compute_loss_context_manager: Callable[..., Any]
    get_train_dataloader: Callable[..., Any]
    get_decay_parameter_names: Callable[..., Any]
    get_optimizer_cls_and_kwargs: Callable[..., Any]
    set_initial_training_values: Callable[..., Any]


class Stateful(Protocol):
    """A part of the trainer whose state is saved with each checkpoint, as JSON values."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state. Every rank must call it."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the state."""
