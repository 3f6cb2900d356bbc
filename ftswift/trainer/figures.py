"""Further figures for the log: the extra losses in a model's output, and what a user records."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn

from ftswift.models.introspection import extra_losses
from ftswift.utils.errors import InputError
from ftswift_backends.ranks import Ranks

ALREADY_LOGGED = (
    *("loss", "acc", "grad_norm", "learning_rate", "epoch", "step", "global_step"),
    *("memory(GiB)", "train_speed(iter/s)", "tokens/s"),
)


@dataclass
class Figures:
    sums: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """A total and a count, which stay on the device until they are read."""
    last: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, total: Any, count: Any) -> None:
        before = self.sums.get(name, (0.0, 0))
        self.sums[name] = before[0] + total, before[1] + count

    def record(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name in ALREADY_LOGGED:
                raise InputError(f"record({name}=...): the log has a {name} already. Choose another name.")
            if isinstance(value, Tensor) and value.numel() == 1:
                self.add(name, value.detach().float().reshape(()), 1)
            elif value is not None:
                self.add(name, _number(name, value), 1)

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """A loss of exactly 0 is one that the batch did not have."""
        found: list[tuple[str, Any]] = []
        with model.register_forward_hook(lambda _, __, output: found.extend(extra_losses(output).items())):
            yield
        for name, value in found:
            self.add(name, value, (value != 0) * 1)

    def pooled(self, ranks: Ranks) -> Self:
        """Over all ranks, which need not have the same names."""
        total = type(self)(last=self.last)
        for sums in ranks.all_gather({name: (float(it), int(count)) for name, (it, count) in self.sums.items()}):
            for name, pair in sums.items():
                total.add(name, *pair)
        return total

    def take_means(self) -> dict[str, float]:
        """One that was absent since the last call keeps its value."""
        self.last = self.last | {name: float(it) / int(count) for name, (it, count) in self.sums.items() if count}
        self.sums = {}
        return self.last


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"record({name}=...) takes one number, and got a {type(value).__name__}.") from error
