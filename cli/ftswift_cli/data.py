"""`ftswift data`."""

import sys
from datetime import datetime

from ftswift.arguments.commands import DataArguments
from ftswift.arguments.data import LengthOptions
from ftswift.arguments.model import SourceOptions
from ftswift.data import display
from ftswift.data.selection import read_datasets
from ftswift.models.source import locate_model
from ftswift_cli.console import print_json

ARGUMENTS = DataArguments


def run(args: DataArguments) -> None:
    rows = read_datasets(args.dataset, seed=args.dataset_seed, system=args.system)
    if not args.model:
        for row in rows:
            print_json({"messages": row.messages})
        return
    source = locate_model(args._group(SourceOptions))

    from ftswift.models.text import load_text

    text = load_text(source, args.template_type, date=datetime.now()).thinking_like(rows)
    examples = text.encoder.encode(rows, text.limited(args._group(LengthOptions)), "the data")
    if args.tokens:
        for example in examples:
            print_json(example)
        return
    colour = display.wants_colour(sys.stdout)
    for number, example in enumerate(examples, start=1):
        print(f"--- row {number}, {len(example['input_ids'])} tokens")
        print(display.show_example(text.encoder, example, colour=colour))
    print(f"--- {display.length_statistics(examples)}; {display.legend(colour=colour)}")
