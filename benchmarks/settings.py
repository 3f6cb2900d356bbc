"""What is compared: each tool's settings, written in that tool's own option names.

Everything that the workload fixes (model, dtype, LoRA, row order) is in worker.py. A setting changes
only how a step's 8 rows are computed. Packing is absent because it changes which rows share a step.
"""

from dataclasses import dataclass
from typing import Any

ROWS_PER_STEP = 8
OURS = "ftswift"


@dataclass(frozen=True, kw_only=True)
class Peer:
    """A tool that ftswift is compared with, and the versions in its environment."""

    folder: str  # its virtual environment, under --envs
    package: str
    version: str
    transformers: str
    peft: str


PEERS = {
    "trl": Peer(folder="trl", package="trl", version="1.20.0", transformers="5.27.1", peft="0.22.0"),
    "ms-swift": Peer(folder="swift", package="ms-swift", version="4.6.0", transformers="5.19.0", peft="0.20.0"),
    "llama-factory": Peer(folder="lf", package="llamafactory", version="0.9.5", transformers="5.6.0", peft="0.18.1"),
}


@dataclass(frozen=True)
class Setting:
    """One way to run a tool. `fastest` marks the tool's fastest one."""

    tool: str
    name: str
    options: dict[str, Any]
    fastest: bool = False

    @property
    def label(self) -> str:
        """The tool and the setting, as the tables name them."""
        return f"{self.tool} {self.name}"


def _micro_batches(rows: int) -> dict[str, int]:
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": ROWS_PER_STEP // rows}


_TRL_KEEP = {"activation_checkpointing": False}
_SWIFT_KEEP = {"gradient_checkpointing": False, "use_logits_to_keep": True}
_FACTORY_KEEP = {"disable_gradient_checkpointing": True}

# "RxN" is N micro-batches of R padded rows, with activations kept. At their defaults, all three peers
# recompute activations. ms-swift refuses padding_free without FlashAttention, which needs a GPU, and
# LLaMA-Factory drops padding only by packing. On a CPU, TRL computes logits at every position, labelled
# or not, and has no option against it.
SETTINGS = [
    Setting(OURS, "defaults", {}, fastest=True),
    Setting("ms-swift", "1x8", _micro_batches(1) | _SWIFT_KEEP, fastest=True),
    Setting("trl", "1x8", _micro_batches(1) | _TRL_KEEP, fastest=True),
    Setting("llama-factory", "1x8", _micro_batches(1) | _FACTORY_KEEP, fastest=True),
    Setting("ms-swift", "defaults", _micro_batches(1)),
    Setting("trl", "defaults", _micro_batches(8)),
    Setting("llama-factory", "defaults", _micro_batches(8)),
    # The other candidates for "fastest".
    Setting("ms-swift", "2x4", _micro_batches(2) | _SWIFT_KEEP),
    Setting("trl", "2x4", _micro_batches(2) | _TRL_KEEP),
    Setting("llama-factory", "2x4", _micro_batches(2) | _FACTORY_KEEP),
    Setting("ms-swift", "8x1", _micro_batches(8) | _SWIFT_KEEP),
    Setting("trl", "8x1", _micro_batches(8) | _TRL_KEEP),
    Setting("llama-factory", "8x1", _micro_batches(8) | _FACTORY_KEEP),
    Setting("trl", "padding-free", _micro_batches(8) | _TRL_KEEP | {"padding_free": True, "max_length": None}),
]


def select_settings(tools: list[str], names: list[str]) -> list[Setting]:
    """Return the settings of `tools` that `names` ask for, in the order in which they take turns."""
    return [
        setting
        for setting in SETTINGS
        # ftswift has one setting, and every ratio needs it.
        if setting.tool in tools
        and (setting.tool == OURS or setting.name in names or (setting.fastest and "fastest" in names))
    ]
