"""`ftswift export --to_cached_dataset true`: checked rows, split once, for later runs to share."""

import json
from pathlib import Path

from ftswift.arguments.commands import RowExportArguments
from ftswift.data.dataset_splits import report_skipped_rows
from ftswift.export.output_folder import atomic_output_folder
from ftswift.run.data_setup import load_data
from ftswift.utils.errors import InputError
from ftswift.utils.paths import require_writable_folder


def export_rows(args: RowExportArguments) -> Path:
    """Writes the training rows into `train/` and any validation rows into `val/`, and returns the folder of both."""
    args.log_accepted_flags()
    target = require_writable_folder(args.output_dir, "--output_dir")
    if target.exists() and (any(target.iterdir()) or target.resolve() == Path.cwd()):
        raise InputError(f"{target} already exists. Choose another --output_dir.")
    splits = load_data(args)
    with atomic_output_folder(target.resolve(), overwrite=False, is_private=False) as draft:
        for name, parts in (("train", [splits.train]), ("val", list(splits.validation.values()))):
            if parts:
                (draft / name).mkdir()
                with (draft / name / "rows.jsonl").open("w", encoding="utf-8") as file:
                    file.writelines(
                        json.dumps(row.as_row(), ensure_ascii=False) + "\n" for rows in parts for row in rows
                    )
    report_skipped_rows(splits.skipped)
    return target
