"""`ftswift cache`."""

import json
from dataclasses import dataclass
from datetime import datetime

from ftswift.arguments.base import Arguments
from ftswift.arguments.option import option
from ftswift.data.cache import configured_folder
from ftswift.data.cache_cleanup import SUMMARY_FILE, StoredEntry, list_entries, remove_entry, size_limit
from ftswift.data.cache_holds import unless_in_use
from ftswift.utils.disk_space import format_size
from ftswift.utils.errors import FtswiftError, one_line
from ftswift_cli.console import echo, print_table

HEADER = ("last used", "size", "in use", "content")


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """Cache."""

    clear: bool = option(False, "Remove every entry that no live command is using.")


class CacheArguments(Arguments):
    """The arguments of `ftswift cache`."""

    option_groups = (CacheOptions,)


ARGUMENTS = CacheArguments


def run(args: CacheArguments) -> None:
    """Prints the data cache's entries and size, or with `--clear` removes the entries."""
    root, limit = configured_folder(), size_limit()
    if args.clear:
        try:
            removed = [entry for entry in list_entries(root) if remove_entry(entry)]
        except OSError as error:
            raise FtswiftError(
                f"The data cache in {root} cannot be cleared ({one_line(error)}). Delete it when no run uses it."
            ) from error
        echo(f"Removed {_total(removed)}.")
    if entries := list_entries(root):
        print_table([HEADER, *map(_cells, entries)])
    echo(f"{root}: {_total(entries)}, of at most {format_size(limit)}.")


def _total(entries: list[StoredEntry]) -> str:
    return (
        f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {format_size(sum(e.size for e in entries))}"
    )


def _cells(entry: StoredEntry) -> tuple[str, ...]:
    try:
        with unless_in_use(entry.folder) as is_free:
            in_use = "-" if is_free else "yes"
    except OSError:  # there are no locks to tell by
        in_use = "?"
    try:
        content = json.loads((entry.folder / SUMMARY_FILE).read_bytes()).get("description", "-")
    except (OSError, ValueError):
        content = "unfinished or damaged"
    return f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M:%S}", format_size(entry.size), in_use, content
