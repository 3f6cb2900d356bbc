"""The `hub` commands, `checkpoints` and `report` as functions. Keywords are flags; results are what `--json` prints."""

import os
from dataclasses import asdict
from typing import Any

from ftswift.arguments.commands import CheckpointsArguments
from ftswift.arguments.eval_commands import ReportArguments
from ftswift.arguments.hub_commands import HubPullArguments, HubPushArguments, HubStatusArguments, HubSyncArguments
from ftswift.publishing.pull_and_sync import pull, sync
from ftswift.publishing.push import push_folder, queue_status
from ftswift.storage.checkpoint_summary import summarize_checkpoints
from ftswift.utils.hubs import translate_hub_errors

Location = str | os.PathLike[str]


@translate_hub_errors()
def hub_push(folder: Location, *repos: str, **flags: Any) -> list[dict[str, Any]]:
    """Pushes a run or model, or finishes a run's queue. Returns each `repo` with its `url`, `commit` and `tag`."""
    return push_folder(HubPushArguments(operands=[folder, *repos], **flags))


@translate_hub_errors()
def hub_pull(repo: str, folder: Location, **flags: Any) -> dict[str, Any]:
    """Downloads a repo. Returns the files that were `added` and `updated`, and the `extra` ones in the folder."""
    return asdict(pull(HubPullArguments(operands=[repo, folder], **flags)))


@translate_hub_errors()
def hub_sync(source: Location, destination: Location, **flags: Any) -> dict[str, Any]:
    """Copies what differs. Returns what `hub_pull` does, and for a repo the `commit`."""
    return asdict(sync(HubSyncArguments(operands=[source, destination], **flags)))


@translate_hub_errors()
def hub_status(run: Location) -> list[dict[str, Any]]:
    """Returns, for each of a run's repos, the last push that was delivered and those that are pending."""
    return [status.as_dict() for status in queue_status(HubStatusArguments(operands=[run]).operands[0])]


def list_checkpoints(run: Location, *, verify: bool = False) -> list[dict[str, Any]]:
    """Returns a run's checkpoints, oldest first. One that is `damaged` says so, and nothing is raised for it."""
    args = CheckpointsArguments(ckpt_dir=run, verify=verify)
    return [summary.as_dict() for summary in summarize_checkpoints(args.ckpt_dir, verify=args.verify)]


def write_report(*runs: Location, **flags: Any) -> dict[str, Any]:
    """Writes the runs' HTML report. Returns its `path`, and the `rankings` of the runs on each set of test rows."""
    from ftswift.report.page import write_page  # only this needs matplotlib

    return write_page(ReportArguments(runs=runs, **flags))
