"""What a run measures. Step lists hold the timed steps only, in order, so equal indices mean equal rows."""

from dataclasses import dataclass, field

from settings import Setting


@dataclass
class Run:
    """One setting's measurements on one workload."""

    setting: Setting
    versions: dict[str, str] = field(default_factory=dict)
    trainable: int = 0
    first_loss: float | None = None
    seconds: list[float] = field(default_factory=list)
    peak_gib: float = 0.0
    error: str | None = None


@dataclass
class Comparison:
    """All settings' runs on one workload, with the reference losses and the floor."""

    workload: str
    reference_losses: dict[str, float]
    runs: list[Run]
    tokens: list[dict[str, int]] = field(default_factory=list)
    floor_seconds: list[float] = field(default_factory=list)
