"""Formats results as Markdown."""

import math
import os
import platform
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from results import Comparison, Run
from settings import OURS

LOSS_TOLERANCE = 2e-4  # relative; a tool may round the loss that it logs

LEGEND = """\
Steps hold different rows, so a range shows the rows' sizes as well as noise. Each ratio and share is taken
over the steps that its setting ran. "RxN" is N micro-batches of R rows with no recomputation. Peak memory
is the training process's peak resident size, start-up included.

LoRA's B starts at zero, so a first loss must equal plain transformers' on the same labels. "answers" labels
each assistant turn through its end-of-turn token; "answers + newline" also labels the line break after it."""


def describe_machine() -> str:
    """Names the processor, cores, memory and Python version."""
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.1f} GiB, Python {platform.python_version()}"
    )


def matching_labels(run: Run, comparison: Comparison) -> str | None:
    """Name the labels on which plain transformers gives this run's first loss, if there are any."""
    labels, loss = min(comparison.reference_losses.items(), key=lambda item: abs(item[1] - run.first_loss))
    return labels if math.isclose(run.first_loss, loss, rel_tol=LOSS_TOLERANCE) else None


def problems(comparison: Comparison) -> list[str]:
    """List what makes this comparison unsound."""
    found = []
    for run in comparison.runs:
        if run.error is not None:
            found.append(f"{run.setting.label} failed: {run.error.splitlines()[0]}.")
        elif matching_labels(run, comparison) is None:
            found.append(f"{run.setting.label} has a first loss that differs for no known reason.")
    if len({run.trainable for run in comparison.runs if run.error is None}) > 1:
        found.append("The tools train different numbers of weights.")
    return found


def format_comparison(comparison: Comparison) -> str:
    """Formats one workload's section: its size, table, headline ratio and warnings."""
    runs = [run for run in comparison.runs if run.error is None]
    ours = next((run for run in runs if run.setting.tool == OURS), None)
    header = ["tool and setting", "steps", "s a step (range)", f"time / {OURS}'s", "floor / time"]
    header += ["peak GiB", "first loss", "same loss as"]
    rows = [
        [
            run.setting.label,
            str(len(run.seconds)),
            mean_and_range(run.seconds),
            "" if ours is None else f"{_ratio(run.seconds, ours.seconds):.2f}",
            f"{_ratio(comparison.floor_seconds, run.seconds):.0%}",
            f"{run.peak_gib:.1f}",
            f"{run.first_loss:.4f}",
            matching_labels(run, comparison) or "**neither**",
        ]
        for run in runs
    ]
    tokens = {kind: fmean(step[kind] for step in comparison.tokens) for kind in comparison.tokens[0]}
    losses = ", ".join(f"{loss:.4f} on {labels}" for labels, loss in comparison.reference_losses.items())
    parts = [
        f"## {comparison.workload}",
        f"A mean step has {tokens['all']:.0f} tokens: {tokens['distinct']:.0f} distinct, "
        f"{tokens['labels']:.0f} labelled. Floor: {mean_and_range(comparison.floor_seconds)} s.\n"
        f"Plain transformers' first loss: {losses}.",
        format_table(header, rows),
    ]
    if ours is not None and len(runs) > 1:
        parts.append(_headline(ours, [run for run in runs if run is not ours]))
    return "\n\n".join(parts + [f"**Warning:** {problem}" for problem in problems(comparison)])


def format_versions(comparisons: list[Comparison]) -> str:
    """Formats the table of each tool's versions."""
    runs = {run.setting.tool: run for each in comparisons for run in each.runs if run.versions}
    rows = [[tool, *run.versions.values(), f"{run.trainable:,}"] for tool, run in runs.items()]
    return format_table(["tool", "version", "torch", "transformers", "peft", "trained weights"], rows)


def _headline(ours: Run, peers: list[Run]) -> str:
    best = min(peers, key=lambda run: _ratio(run.seconds, ours.seconds))
    by_step = [theirs / mine for theirs, mine in zip(best.seconds, ours.seconds, strict=False)]
    return (
        f"**{OURS} runs at {_ratio(best.seconds, ours.seconds):.2f}x the speed of the fastest peer setting**,"
        f" {best.setting.label} ({min(by_step):.2f}x to {max(by_step):.2f}x by step)."
    )


def _ratio(above: list[float], below: list[float]) -> float:
    shared = min(len(above), len(below))
    return sum(above[:shared]) / sum(below[:shared])


def mean_and_range(values: list[float]) -> str:
    """Formats values as "mean (min to max)"."""
    spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{fmean(values):.2f}{spread}"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Formats a Markdown table."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def print_time_rows(workload: str, labels: list[str], steps: list[list[dict[str, Any]]]) -> None:
    """Prints each tool's mean time, its ratio to the first tool's, and its memory, from each step's reports."""
    ours = [step[0]["seconds"] for step in steps]
    for label, reports in zip(labels, zip(*steps, strict=True), strict=True):
        seconds = [report["seconds"] for report in reports]
        ratios = [theirs / own for theirs, own in zip(seconds, ours, strict=True)]
        ratio = f"{sum(seconds) / sum(ours):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        mean, peak = sum(seconds) / len(seconds), reports[-1]["peak_gib"]
        print(f"| {workload} | {label} | {mean:.2f} | {ratio} | {peak:.1f} |", flush=True)
