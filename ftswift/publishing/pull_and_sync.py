"""`ftswift hub pull` and `ftswift hub sync`."""

import logging
import os
import tempfile
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ftswift.arguments.hub import SyncOptions, TagOptions
from ftswift.arguments.hub_commands import HubPullArguments, HubSyncArguments
from ftswift.publishing import file_selection
from ftswift.publishing.privacy import is_private_repo, is_private_run, warn_if_prompt_is_public
from ftswift.publishing.targets import connect_targets
from ftswift.storage.checkpoint_list import contains_run, enclosing_checkpoint
from ftswift.storage.file_names import LOCK_FILE, RECORD_FILE
from ftswift.storage.holds import hold_checkpoint
from ftswift.storage.lock import lock_folder
from ftswift.storage.lookup import Checkpoint
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import FtswiftError, InputError
from ftswift.utils.hubs import is_repo_reference, translate_hub_errors, use_hub_token
from ftswift.utils.paths import require_writable_folder
from ftswift.utils.secrets import known_tokens
from ftswift_hub import RemoteFile, Repo, RepoUnavailableError, open_hub, parse_reference
from ftswift_hub.base import list_relative_files
from ftswift_hub.file_hashes import LocalFile
from ftswift_hub.mirror import Changes, download_into, fetch_verified, find_equal_files, list_repo_files_safely
from ftswift_hub.origin import pulled_hashes, record_origin
from ftswift_hub.push_attempt import ATTRIBUTES
from ftswift_hub.tags import check_tag, has_same_files, identifying_files
from ftswift_hub.upload_queue import Content, Target, UploadQueue
from ftswift_hub.upload_worker import UploadWorker, take_tag_errors, wait_for_uploads

logger = logging.getLogger(__name__)


def pull(args: HubPullArguments) -> Changes:
    """Runs `ftswift hub pull`: downloads a repo into a folder, and returns what differed."""
    reference, location = args.operands
    with translate_hub_errors():
        repo, subfolder = parse_reference(reference, args.use_hf, args.repo_type)
    folder = require_writable_folder(location, "DIR")
    with use_hub_token(args.hub_token, [repo.hub]):
        return _copy_to_folder(repo, subfolder, folder, overwrites=False)


def sync(args: HubSyncArguments) -> Changes:
    """Runs `ftswift hub sync`: copies what differs from one repo or folder to another, and returns that."""
    if not any(map(is_repo_reference, args.operands)):
        raise InputError("Write at least one side as a repo: hf:owner/name or ms:owner/name.")
    with translate_hub_errors():
        parsed = [
            parse_reference(side, kind=args.repo_type) if is_repo_reference(side) else None for side in args.operands
        ]
    source, destination = parsed
    if source is not None:
        args.reject_if_given(["include"], "when the source is a repo")
    with use_hub_token(args.hub_token, [side[0].hub for side in parsed if side]):
        if destination is None:
            assert source is not None
            args.reject_if_given(["hub_private_repo", "push_timeout", "hub_tag"], "when the destination is a folder")
            folder = require_writable_folder(args.operands[1], "DST")
            return _copy_to_folder(*source, folder, overwrites=True, delete=args.delete, dry_run=args.dry_run)
        if destination[1] or (source and source[1]):
            raise InputError(
                "A sync to a repo copies whole repos or local folders; leave out the path after owner/name."
            )
        origin = source[0] if source else Path(args.operands[0]).expanduser()
        with ExitStack() as held:
            return _sync_to_repo(origin, destination[0], args, held)


def _copy_to_folder(
    repo: Repo, subfolder: str, folder: Path, *, overwrites: bool, delete: bool = False, dry_run: bool = False
) -> Changes:
    """Downloads what differs. `delete` removes only files that are unchanged since they came from `repo`."""
    pulled = pulled_hashes(folder, repo)
    if checkpoint := enclosing_checkpoint(folder) if not pulled else None:
        raise InputError(f"{checkpoint} is for a run's checkpoint, which rotation removes. Choose a folder outside it.")
    if contains_run(folder) and not pulled:
        raise InputError(f"{folder} holds a run that did not come from {repo}. Choose a new folder.")
    files, changes = _compare_with_folder(repo, subfolder, folder)

    def is_unchanged_since_pull(name: str) -> bool:
        return name in pulled and (folder / name).is_file() and LocalFile(folder / name).sha256 == pulled[name]

    def refuse_overwriting() -> None:
        for name in changes.copied:
            if os.path.lexists(folder / name) and not is_unchanged_since_pull(name):
                belongs_to_run = any(contains_run(folder / place) for place in PurePosixPath(name).parents)
                if belongs_to_run or not overwrites:
                    advice = "Choose a new folder" + ("" if belongs_to_run else ", or use ftswift hub sync")
                    raise InputError(
                        f"{folder / name} is not as it came from {repo}, and would be overwritten. {advice}."
                    )

    refuse_overwriting()
    if delete:
        unchanged = list(filter(is_unchanged_since_pull, changes.extra))
        if others := sorted(set(changes.extra) - set(unchanged)):
            logger.info(
                "Kept, since they are not as they came from %s: %s.", repo, file_selection.join_first_names(others)
            )
        changes = replace(changes, extra=unchanged)
    if dry_run:
        return changes
    is_private = is_private_repo(repo)
    with lock_folder(folder) if contains_run(folder) or (folder / LOCK_FILE).exists() else nullcontext():
        wanted = {str(PurePosixPath(subfolder, name)): files[name] for name in changes.copied}
        download_into(open_hub(repo.hub), repo, wanted, folder, subfolder, refuse_overwriting)
        for name in filter(is_unchanged_since_pull, changes.extra if delete else []):
            (folder / name).unlink()
        record_origin(folder, repo, subfolder, files, is_private=is_private)
    return changes


def _compare_with_folder(repo: Repo, subfolder: str, folder: Path) -> tuple[dict[str, RemoteFile], Changes]:
    """Returns the repo's files and how the folder differs. Hidden files there, such as git's, never count as extra."""
    listed = list_repo_files_safely(open_hub(repo.hub), repo)
    files = {
        name.removeprefix(subfolder and f"{subfolder}/"): file
        for name, file in listed.items()
        if _is_in(name, subfolder)
    }
    if not files:
        raise InputError(f"{repo} has no files{subfolder and f' in a folder {subfolder}'}. Check the name.")
    local = [name for name in list_relative_files(folder) if name in files or "/." not in f"/{name}"]
    same = [name for name in local if LocalFile(folder / name).matches(files.get(name))]
    return files, Changes.between(files, local, same)


def _sync_to_repo(source: Repo | Path, repo: Repo, args: HubSyncArguments, held: ExitStack) -> Changes:
    options, tag = args.group(SyncOptions), args.group(TagOptions).tag
    hub, private = open_hub(repo.hub), options.hub_private_repo
    if isinstance(source, Path):
        if not (source.is_dir() and held.enter_context(hold_checkpoint(source))):
            raise InputError(f"{source}: no such folder. Write a repo as hf:owner/name or ms:owner/name.")
        local = file_selection.named_files(source, options.include) | file_selection.folder_files(source, held)
        if contains_run(source):
            file_selection.report_left_out(source, local)
        local = file_selection.drop_private_files(local, source, known_tokens([hub.token]))
        runs = {source, *((source / name).parent for name in local if name.endswith(f"/{RECORD_FILE}"))}
        private = private if private is not None else any(map(is_private_run, runs)) or None
    else:
        listed = list_repo_files_safely(source_hub := open_hub(source.hub), source)
        private = private if private is not None else source_hub.is_private(source) or None
    if not (local if isinstance(source, Path) else listed):
        raise InputError(f"{source} has no files to copy.")
    target = Target(repo, private)
    if not options.dry_run:
        (target,) = connect_targets([target])
        if isinstance(source, Path):
            systems = (Checkpoint(run, RunRecord.read(run)).system for run in runs if contains_run(run))
            warn_if_prompt_is_public(target, next(filter(None, systems), None))
    elif "/" not in repo.repo_id:
        target = replace(target, repo=replace(repo, repo_id=f"{hub.username()}/{repo.repo_id}"))
    try:
        remote = hub.list_files(target.repo)
    except RepoUnavailableError:
        if not options.dry_run:
            raise
        remote = {}
    # Each repo keeps its own lines in that file; the delivery adds what the weights need.
    remote.pop(ATTRIBUTES, None)
    if isinstance(source, Path):
        names = local.keys() - {ATTRIBUTES}
        # A local file that is only left out of the upload does not count as deleted.
        remote = {name: file for name, file in remote.items() if name in names or not (source / name).exists()}
        same = {name for name in names if _matches(local[name], remote.get(name))}
    else:
        names, same = listed.keys() - {ATTRIBUTES}, find_equal_files(source_hub, source, listed, remote)
    changes = Changes.between(names, remote, same)
    deletes = tuple(changes.extra if options.delete else ())
    if not options.dry_run and (changes.copied or deletes or tag):
        if tag:  # one that exists must name what the branch has, and the copy must leave that as it is
            kept = identifying_files(dict.fromkeys([*names, *remote])).keys().isdisjoint([*changes.copied, *deletes])
            check_tag(hub, target.repo, tag, lambda tagged: kept and has_same_files(hub, tagged, target.repo))
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "files")
            if isinstance(source, Repo) and changes.copied:
                fetch_verified(source_hub, source, {name: listed[name] for name in changes.copied}, folder)
            files = {name: local[name] if isinstance(source, Path) else folder / name for name in changes.copied}
            upload_queue = UploadQueue.open(Path(scratch, "queue"), target)
            origin = source if isinstance(source, Repo) else "a folder"
            upload_queue.add(files, f"Sync from {origin}", places=(), deletes=deletes, durable=False, tag=tag)
            if failures := wait_for_uploads(workers := [UploadWorker(upload_queue, hub.token, args.push_timeout)]):
                raise FtswiftError(f"{failures[0]}. Run the same command to finish.")
            if untagged := take_tag_errors(workers):
                raise FtswiftError(f"{untagged[0]}.")
            changes = replace(changes, commit=upload_queue.status().get("commit"))
    return changes


def _matches(content: Content, remote: RemoteFile | None) -> bool:
    if isinstance(content, Path):
        return LocalFile(content).matches(remote)
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "file")).write_bytes(content)
        return LocalFile(path).matches(remote)


def _is_in(name: str, subfolder: str) -> bool:
    return not subfolder or name.startswith(f"{subfolder}/")
