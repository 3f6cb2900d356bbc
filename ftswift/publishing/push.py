"""Setting up the pushes of `ftswift hub push`, `export` and a training run, and reading a run's queue."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from ftswift.arguments.hub import DEFAULT_STRATEGY, RepoOptions
from ftswift.arguments.hub_commands import HubPushArguments
from ftswift.checkpoint.run_folder import RunFolder
from ftswift.models.source import ModelSource
from ftswift.publishing import file_selection
from ftswift.publishing.privacy import is_private_run, is_private_source, keep_targets_private
from ftswift.publishing.publisher import ModelToPush, Publisher
from ftswift.publishing.targets import connect_targets, parse_targets
from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoints
from ftswift.storage.file_names import QUEUE_FOLDER, RECORD_FILE
from ftswift.storage.holds import hold_run
from ftswift.storage.lookup import contains_model, find_checkpoint, open_checkpoint
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import translate_hub_errors, use_hub_token
from ftswift.utils.json_files import read_json
from ftswift_hub.upload_queue import Target, UploadQueue


@dataclass(frozen=True, kw_only=True)
class QueueStatus:
    """One repo's upload queue, as `ftswift hub status` shows it."""

    target: Target
    pending: list[str]
    pending_bytes: int
    delivered: str | None
    delivered_at: str | None
    commit: str | None
    tag: str | None
    error: str | None

    def as_dict(self) -> dict[str, Any]:
        """Returns it as JSON values, with the target's `repo` and `strategy`."""
        others = {name: value for name, value in vars(self).items() if name != "target"}
        return {"repo": str(self.target.repo), "strategy": self.target.strategy, **others}


def push_folder(args: HubPushArguments) -> list[dict[str, Any]]:
    """Runs `ftswift hub push`: finishes a run's queue, or pushes a run or model. Returns `Publisher.results`."""
    location, *references = args.operands
    folder = _existing_folder(location)
    queued = _upload_queues(folder)
    is_run = bool(queued or list_checkpoints(folder))
    if not is_run:
        args.reject_if_given(["push_hub_strategy"], "on a folder that is not a run's")
        if not contains_model(folder):
            raise InputError(f"{location} holds no run or model. To copy other files, use ftswift hub sync.")
    if not references and not queued:
        raise InputError(f"{location} has not been pushed before, so name a repo: ftswift hub push DIR REPO.")
    file_selection.ignore_rules(folder)
    named = parse_targets(references, args.use_hf, args.group(RepoOptions), None)
    tag = args.group(RepoOptions).tag
    targets = [_with_run_settings(target, folder, queued) for target in named]
    targets = targets or [replace(each.target, tag=tag) for each in queued]
    with use_hub_token(args.hub_token, [target.repo.hub for target in targets]):
        if not is_run:
            with open_checkpoint(location):  # refuses damaged weights
                file_selection.report_left_out(folder, file_selection.model_files(folder))
                return push_model(ModelToPush(folder=folder), connect_targets(targets), args.push_timeout)
        # What a run queued is what it meant to push, and a repo may have had newer things from elsewhere since.
        waiting = (
            []
            if named or tag or args.push_hub_strategy
            else [each.target for each in queued if _is_current(each, folder)]
        )
        to_queue = [target for target in targets if target not in waiting]
        to_queue = [replace(t, strategy=args.push_hub_strategy or t.strategy or DEFAULT_STRATEGY) for t in to_queue]
        root = _root_model(folder) if to_queue else None
        # A waiting repo's upload process checks it, so that one refusal holds up no other.
        to_queue = connect_targets(to_queue)
        for target in to_queue:
            with hold_run(folder) as checkpoints:  # until the queue has its own links to the files
                _queue_run(Publisher(folder, [target], args.push_timeout), checkpoints, root)
        publisher = Publisher(folder, [*waiting, *to_queue], args.push_timeout)
        publisher.wait()
        return publisher.results()


def open_publisher(
    targets: Sequence[Target], folder: RunFolder, base: ModelSource, *, resume_from: str | None, timeout: float
) -> Publisher:
    """Connects to the repos of a run that is about to train.

    The run is private if its base model or `resume_from` is.
    """
    point, sources = folder.resumes_from, [str(base.folder)]
    if base.identity.hub and (base.folder / RECORD_FILE).is_file():  # another run's model
        sources.append(f"{base.identity.hub}:{base.identity.name}")
    if point is not None:
        sources += [str(point.folder), point.repo or resume_from or str(point.folder)]
    continued = point.folder if point and not point.only_model else None
    targets = keep_targets_private(targets, any(map(is_private_source, sources)), folder.path if continued else None)
    publisher = Publisher(folder.path, connect_targets(targets), timeout)
    record = RunRecord.read(continued) if continued else None
    publisher.claim_repos(resumes=continued is not None, run=record.run_id if record else None)
    return publisher


def push_model(model: ModelToPush, targets: Sequence[Target], timeout: float) -> list[dict[str, Any]]:
    """Pushes one model through a temporary queue, waits, and returns `Publisher.results`."""
    with tempfile.TemporaryDirectory() as queue:
        publisher = Publisher(model.folder, targets, timeout, temp_queue_dir=Path(queue))
        publisher.push_model(model, "Upload the model")
        publisher.wait()
        return publisher.results()


def deliver_pending(run: Path, timeout: float) -> None:
    """Sends whatever is still in a run's upload queues, and waits."""
    if waiting := [upload_queue.target for upload_queue in _upload_queues(run) if upload_queue.pending()]:
        Publisher(run, waiting, timeout).wait()


def queue_status(location: str) -> list[QueueStatus]:
    """Returns the state of each of a run's upload queues."""
    folder, statuses = _existing_folder(location), []
    if not (upload_queues := _upload_queues(folder)):
        raise InputError(f"{location} has no upload queue: nothing was pushed from it. Name a run's --output_dir.")
    with translate_hub_errors():
        for upload_queue in upload_queues:
            pushes, status = upload_queue.pending(), upload_queue.status()
            sizes = (path.stat().st_size for push in pushes for path in push.files().values() if path.exists())
            statuses.append(
                QueueStatus(
                    target=upload_queue.target,
                    pending=[push.message for push in pushes],
                    pending_bytes=sum(sizes),
                    delivered=status.get("delivered"),
                    delivered_at=status.get("delivered_at"),
                    commit=status.get("commit"),
                    tag=status.get("tag"),
                    error=status.get("error" if pushes else "tag_error"),
                )
            )
    return statuses


def _root_model(run: Path) -> ModelToPush | None:
    """Returns the model that a Trainer script saved in the run's own folder, if that is the run's result."""
    if find_checkpoint(str(run)).folder != run:
        return None
    return ModelToPush(folder=run)


def _with_run_settings(target: Target, folder: Path, queued: Sequence[UploadQueue]) -> Target:
    """Gives a repo that is named again its earlier strategy, and keeps a private run private in any other."""
    if same := next((each.target for each in queued if each.is_for(target.repo)), None):
        private = same.private if target.private is None else target.private
        return replace(target, private=private, strategy=same.strategy)
    return keep_targets_private([target], is_private_run(folder))[0]


def _is_current(upload_queue: UploadQueue, run: Path) -> bool:
    """Says whether the queue has had the last checkpoint: a kill can come between a save and its push."""
    saves = [saved.manifest.saved_at for saved in list_checkpoints(run) if saved.manifest]
    queued_at = upload_queue.queued_at()
    if queued_at is None:
        return bool(upload_queue.pending())
    return all(datetime.fromisoformat(saved_at) <= queued_at for saved_at in saves)


def _queue_run(publisher: Publisher, checkpoints: list[SavedCheckpoint], root: ModelToPush | None) -> None:
    run, strategy = publisher.folder, publisher.targets[0].strategy
    earlier = checkpoints[-1].manifest.kept if checkpoints and checkpoints[-1].manifest else ()
    checkpoints = [saved for saved in checkpoints if saved.folder.name not in earlier]
    resumable = {"checkpoint": checkpoints[-1:], "all_checkpoints": checkpoints}.get(strategy or "", [])
    for saved in resumable or ([] if root else checkpoints[-1:]):
        if damage := saved.find_damage(only_weights=not resumable):
            raise InputError(f"{saved.folder} is damaged: {damage}. Resume the run, or delete that checkpoint.")
    try:
        for saved in resumable[:-1]:
            publisher.push_checkpoint(saved.folder)
        if resumable or not root:
            flags = read_json(run / RECORD_FILE) if (run / RECORD_FILE).is_file() else {}
            best_is_final = bool(flags.get("load_best_model_at_end"))
            publisher.push_checkpoint(checkpoints[-1].folder, final=True, best_is_final=best_is_final, tagged=not root)
        if root:
            publisher.push_model(root, "Upload the model")
    finally:
        publisher.stop()


def _upload_queues(run: Path) -> list[UploadQueue]:
    return UploadQueue.list_in(run / QUEUE_FOLDER)


def _existing_folder(location: str) -> Path:
    if not (folder := Path(location).expanduser()).is_dir():
        raise InputError(f"{location}: no such folder. Name a run's --output_dir, a checkpoint or a model.")
    return folder
