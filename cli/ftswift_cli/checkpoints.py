"""`ftswift checkpoints`."""

from ftswift.arguments.commands import CheckpointsArguments
from ftswift.storage.checkpoint_summary import CheckpointSummary, summarize_checkpoints
from ftswift.utils.disk_space import format_size
from ftswift.utils.errors import FtswiftError
from ftswift_cli.console import print_json, print_table

ARGUMENTS = CheckpointsArguments
HEADER = ("step", "time", "size", "metric", "best", "state")


def run(args: CheckpointsArguments) -> None:
    """Prints a table of the run's checkpoints, and with `--verify` fails if one is damaged or unreadable."""
    entries = summarize_checkpoints(args.ckpt_dir, verify=args.verify)
    if args.json:
        print_json([entry.as_dict() for entry in entries])
    else:
        print_table([HEADER, *map(_cells, entries)])
    if args.verify and (unreadable := sum(entry.unreadable for entry in entries)):
        damaged = sum(entry.damaged for entry in entries)
        raise FtswiftError(
            f"Unreadable, so not verified: {unreadable} of {len(entries)}. Check the files' owner and permissions."
            + f" Damaged: {damaged}." * bool(damaged)
        )
    if args.verify and (damaged := sum(entry.damaged for entry in entries)):
        raise FtswiftError(
            f"Damaged: {damaged} of {len(entries)}. --resume_from_checkpoint auto takes the newest intact one."
        )


def _cells(entry: CheckpointSummary) -> tuple[str, ...]:
    return (
        "-" if entry.step is None else str(entry.step),
        f"{entry.time:%Y-%m-%d %H:%M:%S}",
        format_size(entry.size),
        "{} {:.4f}".format(*entry.metric) if entry.metric else "-",
        "best" if entry.best else "-",
        entry.state,
    )
