"""Plots an evaluation: an episode's actions below its frames, clicks on their screens, and confusions of labels."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from ftswift.data.images.videos import first_frame
from ftswift.evaluation.actions import ActionParser
from ftswift.evaluation.grounding import Click
from ftswift.evaluation.predictions import Prediction
from ftswift.utils.escaping import printable

MAX_FRAMES, MAX_CLICKS, CLICKS_PER_ROW = 8, 16, 4
MAX_LABELS, MAX_LABEL_LENGTH = 30, 40
HIT, MISS = "tab:blue", "tab:red"


def plot_episode(steps: Sequence[Prediction], actions: ActionParser, path: Path) -> None:
    """Saves a plot of true and predicted actions. Each step shows its first action, the one that a robot would take."""
    pairs = [actions.paired(step)[0] for step in steps]
    frame_steps = [index for index, step in enumerate(steps) if step.question.images][
        :: math.ceil(len(steps) / MAX_FRAMES)
    ]
    figure = Figure(figsize=(10, 1.6 * bool(frame_steps) + 1.2 * actions.dimensions + 0.6), layout="constrained")
    curves: Any = figure
    if frame_steps:
        halves: Any = figure.subfigures(2, height_ratios=[1.6, 1.2 * actions.dimensions + 0.6])
        frames, curves = halves
        for axes, index in zip(frames.subplots(1, len(frame_steps), squeeze=False).flat, frame_steps, strict=True):
            axes.imshow(first_frame(steps[index].question.images[-1]))
            axes.set(title=f"step {index}", xticks=[], yticks=[])
    for dimension, axes in enumerate(curves.subplots(actions.dimensions, sharex=True, squeeze=False).flat):
        axes.plot([true[dimension] for true, _ in pairs], "k.-", label="true")
        axes.plot(
            [predicted[dimension] if predicted else math.nan for _, predicted in pairs],
            "x--",
            color=MISS,
            label="predicted",
        )
        axes.set(ylabel=f"dim {dimension}")
        axes.grid(alpha=0.3)
    axes.set(xlabel="step (a gap is an unparsable action)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(ncols=2, fontsize="small")
    figure.savefig(path, dpi=100)


def plot_clicks(predictions: Sequence[Prediction], path: Path) -> None:
    """Saves a grid of clicks on their screens, with hits and misses alternating so that the rarer kind shows."""
    clicks = [
        (number, prediction, Click.from_prediction(prediction))
        for number, prediction in enumerate(predictions, start=1)
    ]
    hits, misses = ([entry for entry in clicks if entry[2].hits == kind] for kind in (True, False))
    ranked = sorted((*enumerate(hits), *enumerate(misses)), key=lambda pair: pair[0])[:MAX_CLICKS]
    rows = math.ceil(len(ranked) / CLICKS_PER_ROW)
    figure = Figure(figsize=(3 * CLICKS_PER_ROW, 2.6 * rows + 0.4), layout="constrained")
    figure.suptitle(f"{len(hits)} hits and {len(misses)} misses")
    for position, (_, (number, prediction, click)) in enumerate(ranked, start=1):
        axes = figure.add_subplot(rows, CLICKS_PER_ROW, position)
        _draw_screen(axes, prediction, click)
        (left, top, right, bottom), colour = click.box, HIT if click.hits else MISS
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor=colour, linewidth=2))
        if click.point is not None:
            axes.plot(*click.point, "o" if click.hits else "X", color=colour, markeredgecolor="white", markersize=9)
        verdict = "hit" if click.hits else "miss" if click.point else "no point"
        axes.set(title=f"row {number}: {verdict}", xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def plot_confusions(counts: Counter[tuple[str, str | None]], path: Path) -> None:
    """Saves a confusion matrix, from the rows' counts by reference and response. Of many labels, it shows those that
    have the most errors.
    """
    errors = Counter({label: 0 for pair in counts for label in pair if label is not None})
    for (true, predicted), rows in counts.items():
        errors.update(dict.fromkeys(filter(None, (true, predicted)), rows * (true != predicted)))
    shown = sorted(label for label, _ in errors.most_common(MAX_LABELS))
    size, is_cut = len(shown), len(shown) < len(errors)
    matrix, place = np.zeros((size, size + 1 + is_cut), dtype=int), {label: at for at, label in enumerate(shown)}
    for (true, predicted), rows in counts.items():
        if true in place:
            matrix[place[true], -1 if predicted is None else place.get(predicted, size)] += rows
    names = [printable(" ".join(label.split()))[:MAX_LABEL_LENGTH] for label in shown]
    margin = 1.5 + 0.065 * max(map(len, names))
    figure = Figure(figsize=(margin + 0.28 * (size + 4), margin + 0.28 * size + 0.6), layout="constrained")
    axes, is_hit = figure.subplots(), np.eye(*matrix.shape, dtype=bool)
    for colours, is_hidden in (("Blues", ~is_hit), ("Reds", is_hit)):
        cells = np.ma.masked_where(is_hidden | (matrix == 0), matrix)
        axes.imshow(cells, cmap=colours, vmin=-0.3 * matrix.max(), vmax=1.7 * matrix.max())
    for row, column in zip(*matrix.nonzero(), strict=True):
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", fontsize=7)
    columns = [*names, *["(another label)"] * is_cut, "(no label)"]
    axes.set_xticks(range(len(columns)), columns, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(range(size), names, fontsize=8, parse_math=False)
    title = f"The {size} of {len(errors)} labels with the most errors" if is_cut else None
    axes.set(xlabel="response", ylabel="label", title=title)
    axes.grid(alpha=0.15)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a label shows as boxes; the JSON has its text
        figure.savefig(path, dpi=100)


def _draw_screen(axes: Any, prediction: Prediction, click: Click) -> None:
    """Draws the screenshot. A box within 0 to 1 is in fractions of the screen, and any other in pixels."""
    if not prediction.question.images:
        axes.invert_yaxis()
        return
    image = first_frame(prediction.question.images[-1])
    width, height = (1, 1) if max(click.box) <= 1 else image.size
    axes.imshow(image, extent=(0, width, height, 0), aspect=image.height / image.width * width / height)
