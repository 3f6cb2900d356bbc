"""Writing the HTML report. The page has no script, and loads nothing."""

import base64
import io
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ftswift.arguments.eval_commands import ReportArguments
from ftswift.report.ranking import Ranking, rank_runs
from ftswift.report.run_data import RunData
from ftswift.utils.disk_space import format_size
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import InputError
from ftswift.utils.log_keys import is_headline_metric
from ftswift.utils.paths import require_writable_folder

CURVES = {
    "loss": "Loss",
    "reward": "Reward",
    "kl": "KL",
    "completions/mean_length": "Tokens in a completion",
    "learning_rate": "Learning rate",
    "tokens/s": "Tokens a second",
    "memory(GiB)": "Memory, GiB",
}
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("solid", "dashed", "dotted")
GENERATOR_TAG = '<meta name="generator" content="ftswift report">'


def write_page(args: ReportArguments) -> dict[str, Any]:
    """Writes one page for the runs, and returns its `path` and the `rankings`. It replaces only an earlier report."""
    by_folder = {Path(location).expanduser().resolve(): location for location in args.runs}
    runs, output = [RunData.from_folder(location) for location in by_folder.values()], args.output
    rankings, path = rank_runs(runs, args.rank_by), Path(output).expanduser()
    if path.is_dir() or (path.exists() and GENERATOR_TAG.encode() not in path.read_bytes()):
        raise InputError(f"--output {output} exists and is not a report; choose another name.")
    require_writable_folder(path.absolute().parent, "--output").mkdir(parents=True, exist_ok=True)
    write_text_atomically(path, _render(runs, rankings).encode(errors="backslashreplace").decode())
    return {"path": str(path), "rankings": [ranking.as_dict() for ranking in rankings]}


def _render(runs: Sequence[RunData], rankings: Sequence[Ranking]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"size": format_size, "shown": _format_value, "base64": _base64}
    titles = CURVES | {name: name for run in runs for entry in run.log for name in entry if is_headline_metric(name)}
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        runs=runs,
        rankings=rankings,
        tested={entry.run for ranking in rankings for entry in ranking.entries if entry.predictions},
        lines=[_line_style(number) for number in range(len(runs))],
        charts={title: _chart(runs, name) for name, title in titles.items() if any(run.curve(name) for run in runs)},
        settings=_settings_to_show(runs),
    )


def _settings_to_show(runs: Sequence[RunData]) -> dict[str, list[Any]]:
    """Returns the settings that differ between the runs; for a single run, all that are set."""
    table = {name: [run.settings.get(name) for run in runs] for each in runs for name in each.settings}
    if len(runs) == 1:
        return {name: values for name, values in table.items() if values[0] not in (None, [])}
    return {name: values for name, values in table.items() if any(value != values[0] for value in values)}


def _line_style(number: int) -> tuple[str, str]:
    return COLOURS[number % len(COLOURS)], DASHES[number // len(COLOURS) % len(DASHES)]


def _chart(runs: Sequence[RunData], name: str) -> str:
    """Plots one metric as base64 SVG. Run names stay out of it, where they would be neither escaped nor searchable."""
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        if points := run.curve(name):
            colour, dashes = _line_style(number)
            marker = "." if len(points) < 60 else None
            axes.plot(*zip(*points, strict=True), color=colour, linestyle=dashes, marker=marker)
    axes.set(xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    axes.grid(alpha=0.3)
    figure.savefig(picture := io.BytesIO(), format="svg")
    return _base64(picture.getvalue())


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _format_value(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
