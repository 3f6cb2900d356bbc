"""`ftswift hub status`."""

import shlex

from ftswift.arguments.hub_commands import HubStatusArguments
from ftswift.publishing.push import queue_status
from ftswift.utils.disk_space import format_size
from ftswift_cli.console import echo, print_json
from ftswift_hub.upload_worker import describe_commit

ARGUMENTS = HubStatusArguments


def run(args: HubStatusArguments) -> None:
    """Prints each repo's last delivered push, its pending ones and any error."""
    statuses = queue_status(args.operands[0])
    if args.json:
        print_json([status.as_dict() for status in statuses])
        return
    for status in statuses:
        delivered = f"{status.delivered}, at {status.delivered_at}{describe_commit(status.commit, status.tag)}"
        pending = f"{'; '.join(status.pending)} ({format_size(status.pending_bytes)})" if status.pending else "nothing"
        lines = [
            f"{status.target.repo} ({status.target.strategy})",
            f"  delivered: {delivered if status.delivered else 'nothing'}",
            f"  pending:   {pending}",
            *([f"  error:     {status.error}"] if status.error else []),
        ]
        echo("\n".join(lines))
    if any(status.pending for status in statuses):
        echo(f"To finish: ftswift hub push {shlex.quote(args.operands[0])}")
