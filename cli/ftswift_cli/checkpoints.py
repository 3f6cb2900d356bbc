"""`ftswift checkpoints`."""

from ftswift.arguments.commands import CheckpointsArguments
from ftswift.data.display import printable
from ftswift.storage.checkpoint_summary import CheckpointSummary, summarize_checkpoints
from ftswift.utils.disk_space import format_size
from ftswift.utils.errors import FtswiftError

ARGUMENTS = CheckpointsArguments
HEADER = ("step", "time", "size", "metric", "best", "state")


def run(args: CheckpointsArguments) -> None:
    """Prints a table of the run's checkpoints, and with `--verify` fails if one is damaged or unreadable."""
    entries = summarize_checkpoints(args.ckpt_dir, verify=args.verify)
    rows = [HEADER, *map(_cells, entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()))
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
