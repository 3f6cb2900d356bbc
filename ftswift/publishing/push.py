"""The pushes of each command: `ftswift hub push`, `export` and `sft`."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from ftswift.arguments.hub import DEFAULT_STRATEGY, RepoOptions
from ftswift.arguments.hub_commands import HubPushArguments
from ftswift.checkpoint.run_folder import RunFolder
from ftswift.models.source import ModelSource
from ftswift.publishing import file_selection
from ftswift.publishing.privacy import is_private_run, is_private_source, keep_targets_private
from ftswift.publishing.publisher import ModelToPush, Publisher
from ftswift.publishing.targets import connect_targets, parse_targets
from ftswift.storage.checkpoint_list import list_checkpoints
from ftswift.storage.file_names import QUEUE_FOLDER, RECORD_FILE
from ftswift.storage.lookup import contains_model, find_checkpoint
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import translate_hub_errors, use_hub_token
from ftswift.utils.json_files import read_json
from ftswift_hub.upload_queue import Target, UploadQueue


@dataclass(frozen=True, kw_only=True)
class QueueStatus:
    target: Target
    pending: list[str]
    pending_bytes: int
    delivered: str | None
    delivered_at: str | None
    error: str | None


def push_folder(args: HubPushArguments) -> list[str]:
    """Returns the repos' addresses."""
    location, *references = args.operands
    folder = _existing_folder(location)
    queued = _outboxes(folder)
    is_run = bool(queued or list_checkpoints(folder))
    if not is_run:
        args.reject_if_given(["push_hub_strategy"], "on a folder that is not a run's")
        if not contains_model(folder):
            raise InputError(f"{location} holds no run or model. To copy other files, use ftswift hub sync.")
    if not references and not queued:
        raise InputError(f"{location} has not been pushed before, so name a repo: ftswift hub push DIR REPO.")
    file_selection.ignore_rules(folder)
    named = parse_targets(references, args.use_hf, args.group(RepoOptions), None)
    targets = [_as_the_run_had_it(target, folder, queued) for target in named] or [box.target for box in queued]
    with use_hub_token(args.hub_token, [target.repo.hub for target in targets]):
        if not is_run:
            find_checkpoint(location)  # refuses damaged weights
            file_selection.report_left_out(folder, file_selection.model_files(folder))
            return push_model(ModelToPush(folder=folder), connect_targets(targets), args.push_timeout)
        # What a run queued is what it meant to push, and a repo may have had newer things from elsewhere since.
        waiting = [] if named or args.push_hub_strategy else [box.target for box in queued if _is_current(box, folder)]
        afresh = [target for target in targets if target not in waiting]
        afresh = [replace(t, strategy=args.push_hub_strategy or t.strategy or DEFAULT_STRATEGY) for t in afresh]
        root = _root_model(folder) if afresh else None
        afresh = connect_targets(afresh)  # a waiting repo's sender checks it, so that one refusal holds up no other
        for target in afresh:
            _queue_run(Publisher(folder, [target], args.push_timeout), root)
        publisher = Publisher(folder, [*waiting, *afresh], args.push_timeout)
        publisher.wait()
        return publisher.urls()


def open_publisher(
    targets: Sequence[Target], folder: RunFolder, base: ModelSource, *, resume_from: str | None, timeout: float
) -> Publisher:
    """For a run that is about to train. It is private if what it starts from is."""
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


def push_model(model: ModelToPush, targets: Sequence[Target], timeout: float) -> list[str]:
    with tempfile.TemporaryDirectory() as queue:
        publisher = Publisher(model.folder, targets, timeout, elsewhere=Path(queue))
        publisher.push_model(model, "Upload the model")
        publisher.wait()
        return publisher.urls()


def deliver_pending(run: Path, timeout: float) -> None:
    if waiting := [outbox.target for outbox in _outboxes(run) if outbox.pending()]:
        Publisher(run, waiting, timeout).wait()


def queue_status(location: str) -> list[QueueStatus]:
    folder, statuses = _existing_folder(location), []
    if not (outboxes := _outboxes(folder)):
        raise InputError(f"{location} has no upload queue: nothing was pushed from it. Name a run's --output_dir.")
    with translate_hub_errors():
        for outbox in outboxes:
            pushes, news = outbox.pending(), outbox.news()
            sizes = (path.stat().st_size for push in pushes for path in push.files().values() if path.exists())
            statuses.append(
                QueueStatus(
                    target=outbox.target,
                    pending=[push.message for push in pushes],
                    pending_bytes=sum(sizes),
                    delivered=news.get("delivered"),
                    delivered_at=news.get("delivered_at"),
                    error=news.get("error") if pushes else None,
                )
            )
    return statuses


def _root_model(run: Path) -> ModelToPush | None:
    """The model that a Trainer script saved in the run's own folder, if that is the run's result."""
    if find_checkpoint(str(run)).folder != run:
        return None
    return ModelToPush(folder=run)


def _as_the_run_had_it(target: Target, folder: Path, queued: Sequence[UploadQueue]) -> Target:
    """Naming a repo again keeps its strategy, and a private run stays private in any other repo."""
    if same := next((box.target for box in queued if box.serves(target.repo)), None):
        return Target(target.repo, same.private if target.private is None else target.private, same.strategy)
    return keep_targets_private([target], is_private_run(folder))[0]


def _is_current(outbox: UploadQueue, run: Path) -> bool:
    """A kill can come between a save and its push, or before the only push of `end`."""
    saves = [saved.manifest.saved_at for saved in list_checkpoints(run) if saved.manifest]
    queued_at = outbox.queued_at()
    if queued_at is None:
        return bool(outbox.pending())
    return all(datetime.fromisoformat(saved_at) <= queued_at for saved_at in saves)


def _queue_run(publisher: Publisher, root: ModelToPush | None) -> None:
    run, strategy = publisher.folder, publisher.targets[0].strategy
    checkpoints = list_checkpoints(run)
    earlier = checkpoints[-1].manifest.kept if checkpoints and checkpoints[-1].manifest else ()
    checkpoints = [saved for saved in checkpoints if saved.folder.name not in earlier]
    whole = {"checkpoint": checkpoints[-1:], "all_checkpoints": checkpoints}.get(strategy or "", [])
    for saved in whole or ([] if root else checkpoints[-1:]):
        if fault := saved.find_damage(only_weights=not whole):
            raise InputError(f"{saved.folder} is damaged: {fault}. Resume the run, or delete that checkpoint.")
    try:
        for saved in whole[:-1]:
            publisher.push_checkpoint(saved.folder)
        if whole or not root:
            flags = read_json(run / RECORD_FILE) if (run / RECORD_FILE).is_file() else {}
            best_is_final = bool(flags.get("load_best_model_at_end"))
            publisher.push_checkpoint(checkpoints[-1].folder, final=True, best_is_final=best_is_final)
        if root:
            publisher.push_model(root, "Upload the model")
    finally:
        publisher.stop()


def _outboxes(run: Path) -> list[UploadQueue]:
    return UploadQueue.all_in(run / QUEUE_FOLDER)


def _existing_folder(location: str) -> Path:
    if not (folder := Path(location).expanduser()).is_dir():
        raise InputError(f"{location}: no such folder. Name a run's --output_dir, a checkpoint or a model.")
    return folder
