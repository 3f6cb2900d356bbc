"""Keeps several adapters on one base model, with one or none of them active."""

from typing import Any

from ftswift.models.adapter import SavedAdapter, load_adapter
from ftswift.models.introspection import embedding_shape
from ftswift.storage.adapter_config import init_changes_base
from ftswift.utils.errors import InputError


class AdapterSwitch:
    """Loads adapters by name, and switches between them. Nothing is merged, so the base's weights never change."""

    def __init__(self, base: Any) -> None:
        self._base, self._adapted = base, None
        self._peft_names: dict[str, str] = {}
        self._active: str | None = None

    @property
    def model(self) -> Any:
        """The model with all adapters so far."""
        return self._base if self._adapted is None else self._adapted

    def load(self, name: str, adapter: SavedAdapter) -> None:
        """Adds an adapter, and makes it the active one."""
        require_shareable_base(name, adapter)
        if adapter.required_vocab_size(self._base) > embedding_shape(self._base)[0]:
            raise _not_shareable(name, "has a larger vocabulary than its base")
        self._peft_names[name] = f"served_{len(self._peft_names)}_"  # PEFT makes it a part of module names
        self._adapted = load_adapter(self._base, adapter, self._peft_names[name], self._adapted)
        self.activate(name)

    def activate(self, name: str | None) -> None:
        """Switches to an adapter, or with None to the base. No cache from before may be used afterwards."""
        if name == self._active:
            return
        if name is None:
            self.model.base_model.disable_adapter_layers()
        else:
            self.model.base_model.enable_adapter_layers()
            self.model.set_adapter(self._peft_names[name], inference_mode=True)
        self._active = name


def require_shareable_base(name: str, adapter: SavedAdapter) -> None:
    """Raises if loading the adapter would change the answers of the base, or of the other adapters on it."""
    config = adapter.config
    reasons = {
        "is no LoRA adapter": config.get("peft_type") != "LORA",
        "has new tokens": adapter.trained_tokens,
        "changes its base's weights": (
            adapter.extra
            or config.get("bias", "none") != "none"
            or config.get("layer_replication")
            or init_changes_base(config)
            or any(".base_layer.weight" in key for key in adapter.tensors)
        ),
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        raise _not_shareable(name, reason)


def _not_shareable(name: str, reason: str) -> InputError:
    return InputError(f"The adapter {name} {reason}, so it cannot share the base. Give it alone, as --ckpt_dir.")
