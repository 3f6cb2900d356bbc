"""Plots a run's loss curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def plot_loss(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Saves a plot of the training and validation losses in `history`, the Trainer's `state.log_history`."""
    from matplotlib.figure import Figure  # only now, since it would delay the first step
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    names = {name for entry in history for name in entry if name.startswith("eval") and name.endswith("loss")}
    for name in ["loss", *sorted(names)]:
        points = [(entry["step"], entry[name]) for entry in history if name in entry]
        axes.plot([step for step, _ in points], [loss for _, loss in points], marker=".", label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120)
