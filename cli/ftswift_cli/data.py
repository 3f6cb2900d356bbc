"""`ftswift data`."""

import logging
import sys
from datetime import datetime

from ftswift.arguments.commands import DataArguments
from ftswift.arguments.model import ModelSourceOptions
from ftswift.arguments.rlhf import default_train_on
from ftswift.data import display
from ftswift.data.dataset_splits import DatasetSplits, report_skipped_rows
from ftswift.data.row_warnings import warn_about_suspect_rows
from ftswift.models.source import locate_model
from ftswift.run.data_setup import load_data
from ftswift_cli.console import echo, print_json

logger = logging.getLogger("ftswift")

ARGUMENTS = DataArguments


def run(args: DataArguments) -> None:
    """Prints the rows as conversations, or with `--model` as tokens with their labels."""
    args.log_accepted_flags()
    if args.rlhf_type:
        args = args.with_defaults({"train_on": default_train_on(args.rlhf_type)})
    rows = load_data(args)
    if args.model:
        _show_tokens(args, rows)
    else:
        for row in rows.train:
            print_json(row.as_row())
        sys.stdout.flush()
        report_skipped_rows(rows.skipped)
        warn_about_suspect_rows(rows)
    logger.info("Read %s.", "; ".join(dict.fromkeys(rows.all_rows.descriptions)))


def _show_tokens(args: DataArguments, rows: DatasetSplits) -> None:
    source = locate_model(args.group(ModelSourceOptions))

    from ftswift.run.tokenization import prepare_data

    data = prepare_data(args, rows, source, datetime.now())
    colour = display.use_colour(sys.stdout)
    for number, example in enumerate(data.examples, start=1):
        if args.tokens:
            print_json(example)
        else:
            echo(f"--- row {number}, {len(example['input_ids'])} tokens")
            echo(display.format_item(data.preprocessor.encoder, example, colour=colour), styled=True)
    if not args.tokens:
        statistics = display.format_length_statistics(data.examples)
        echo(f"--- {statistics}; {display.legend(colour=colour)}", styled=True)
    sys.stdout.flush()
    report_skipped_rows(data.skipped)
    warn_about_suspect_rows(rows, data.preprocessor.control_tokens)
