"""`ftswift pt`: `sft` without a chat template, and with every token labelled."""

from ftswift.arguments.commands import SftArguments
from ftswift_cli import sft

ARGUMENTS = SftArguments
PRETRAINING = {"template_type": "default-generation", "train_on": "all"}


def run(args: SftArguments) -> None:
    """Continues pre-training. The run is an `sft` run with those flags, and either command resumes it."""
    sft.run(args.replace(**{name: value for name, value in PRETRAINING.items() if name not in args.given}))
