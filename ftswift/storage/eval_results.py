"""Finding and reading the results that `ftswift eval` wrote, for the report and the model card."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftswift.storage.file_names import BASELINE_FOLDER, METRICS_FILE, RESULTS_FOLDER
from ftswift.storage.lineage import DataFile
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json

logger = logging.getLogger(__name__)

LOWER_IS_BETTER_WORDS = ("loss", "mae", "mse", "unparsable", "error")


@dataclass(frozen=True, kw_only=True)
class StoredResult:
    """One model's `metrics.json`; docs/evaluation.md has its keys."""

    folder: Path
    content: dict[str, Any]
    metrics: dict[str, float]
    """Those that have a value."""
    checkpoint: str | None
    run_id: str | None
    step: int | None
    weights: str | None
    time: str
    data: list[DataFile]
    allows_overlap: bool
    """Whether the rows may be ones that the model trained on."""
    rows: int
    rows_digest: str
    main_metric: str
    greater_is_better: bool


def is_greater_better(name: str) -> bool:
    """Tells whether greater is better for a metric, by the words in its name."""
    return not set(name.split("_")) & set(LOWER_IS_BETTER_WORDS)


def find_results(places: Iterable[Path]) -> list[StoredResult]:
    """Returns the results under these folders' `eval_results/`, baselines' included, oldest first.

    Those of validation during training, and of releases that did not describe a result, are left out.
    """
    patterns = (f"{RESULTS_FOLDER}/*/{METRICS_FILE}", f"{RESULTS_FOLDER}/*/{BASELINE_FOLDER}/{METRICS_FILE}")
    paths = {path.resolve() for place in places for pattern in patterns for path in place.glob(pattern)}
    return sorted(filter(None, map(_read, sorted(paths))), key=lambda result: result.time)


def _read(path: Path) -> StoredResult | None:
    """A damaged result only warns: it must not stop a push."""
    try:
        content = read_json(path, "it is left out")
        if "about" not in content:
            return None
        about, values = content["about"], {name: content[name] for name in content["rows"]}
        return StoredResult(
            folder=path.parent,
            content=content,
            metrics={name: value for name, value in values.items() if value is not None and math.isfinite(value)},
            **{
                name: about[name]
                for name in ("checkpoint", "run_id", "step", "weights", "rows_digest", "greater_is_better")
            },
            time=str(about["time"]),
            data=[DataFile(dataset=str(each["dataset"]), xxh3_128=each["xxh3_128"]) for each in about["data"]],
            allows_overlap=about["settings"]["allow_val_overlap"],
            rows=int(about["rows"]["scored"]),
            main_metric=str(about["main_metric"]),
        )
    except InputError as error:
        logger.warning("%s", error)
    except (KeyError, TypeError, ValueError):
        logger.warning("%s is not as ftswift eval wrote it; it is left out.", path)
    return None
