"""`ftswift hub pull` and `ftswift hub sync`."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ftswift.arguments.hub_commands import HubPullArguments, HubSyncArguments
from ftswift.checkpoint.run_folder import writable_folder
from ftswift.errors import FtswiftError, InputError
from ftswift.hubs import explained, names_a_repo, with_token
from ftswift.publishing import contents
from ftswift.publishing.publisher import known_tokens
from ftswift.publishing.targets import connect
from ftswift_hub import RemoteFile, Repo, RepoUnavailableError, open_hub, parse_reference
from ftswift_hub.base import files_under
from ftswift_hub.courier import Courier, deliver
from ftswift_hub.delivery import ATTRIBUTES
from ftswift_hub.digests import LocalFile
from ftswift_hub.mirror import Changes, download_into, fetch_verified, list_safely, same_on_both
from ftswift_hub.origin import origin_of, remember_origin
from ftswift_hub.outbox import Content, Outbox, Target


def pull(args: HubPullArguments) -> Changes:
    reference, location = args.operands
    with explained():
        repo, inside = parse_reference(reference, args.use_hf, args.repo_type)
    folder = writable_folder(location, "DIR")
    with with_token(args.hub_token, [repo.hub]):
        files, changes = _compare_with_folder(repo, inside, folder)
        origin = origin_of(folder)
        pulled = origin.hashes if origin and origin.repo == repo else {}
        if own := [name for name in changes.updated if LocalFile(folder / name).sha256 != pulled.get(name)]:
            raise InputError(
                f"{folder / own[0]} is not as it came from {repo}, and would be overwritten. Choose a new folder, "
                "or use ftswift hub sync."
            )
        _copy_to_folder(repo, inside, folder, files, changes)
    return changes


def sync(args: HubSyncArguments) -> Changes:
    if not any(map(names_a_repo, args.operands)):
        raise InputError("Write at least one side as a repo: hf:owner/name or ms:owner/name.")
    with explained():
        parsed = [parse_reference(side, kind=args.repo_type) if names_a_repo(side) else None for side in args.operands]
    source, destination = parsed
    with with_token(args.hub_token, [side[0].hub for side in parsed if side]):
        if destination is None:
            assert source is not None
            args._refuse_given(["hub_private_repo", "push_timeout"], "when the destination is a folder")
            return _sync_to_folder(*source, writable_folder(args.operands[1], "DST"), args)
        if destination[1] or (source and source[1]):
            raise InputError(
                "A sync to a repo copies whole repos or local folders; leave out the path after owner/name."
            )
        return _sync_to_repo(source[0] if source else Path(args.operands[0]).expanduser(), destination[0], args)


def _sync_to_folder(repo: Repo, inside: str, folder: Path, args: HubSyncArguments) -> Changes:
    files, changes = _compare_with_folder(repo, inside, folder)
    if not args.dry_run:
        _copy_to_folder(repo, inside, folder, files, changes)
        for name in changes.extra if args.delete else []:
            (folder / name).unlink()
    return changes


def _compare_with_folder(repo: Repo, inside: str, folder: Path) -> tuple[dict[str, RemoteFile], Changes]:
    """Hidden files in the folder, such as git's, never count as extra."""
    listed = list_safely(open_hub(repo.hub), repo)
    files = {name.removeprefix(inside and f"{inside}/"): file for name, file in listed.items() if _is_in(name, inside)}
    if not files:
        raise InputError(f"{repo} has no files{inside and f' in a folder {inside}'}. Check the name.")
    local = [name for name in files_under(folder) if name in files or "/." not in f"/{name}"]
    same = [name for name in local if LocalFile(folder / name).matches(files.get(name))]
    return files, Changes.between(files, local, same)


def _copy_to_folder(repo: Repo, inside: str, folder: Path, files: Mapping[str, RemoteFile], changes: Changes) -> None:
    wanted = {str(PurePosixPath(inside, name)): files[name] for name in changes.copied}
    download_into(open_hub(repo.hub), repo, wanted, folder, inside)
    remember_origin(folder, repo, inside, files)


def _sync_to_repo(source: Repo | Path, repo: Repo, args: HubSyncArguments) -> Changes:
    hub, private = open_hub(repo.hub), args.hub_private_repo
    if isinstance(source, Path):
        if not source.is_dir():
            raise InputError(f"{source}: no such folder. Write a repo as hf:owner/name or ms:owner/name.")
        local = contents.without_private(contents.folder_files(source), source, known_tokens([hub.token]))
    else:
        listed = list_safely(source_hub := open_hub(source.hub), source)
        private = private if private is not None else source_hub.is_private(source) or None
    if not (local if isinstance(source, Path) else listed):
        raise InputError(f"{source} has no files to copy.")
    target = Target(repo, private)
    if not args.dry_run:
        (target,) = connect([target])
    elif "/" not in repo.repo_id:
        target = replace(target, repo=replace(repo, repo_id=f"{hub.writer()}/{repo.repo_id}"))
    try:
        held = hub.list_files(target.repo)
    except RepoUnavailableError:
        if not args.dry_run:
            raise
        held = {}
    # Each repo keeps its own lines in that file; the delivery adds what the weights need.
    held.pop(ATTRIBUTES, None)
    if isinstance(source, Path):
        names = local.keys() - {ATTRIBUTES}
        # A file that is here and is kept back has not been deleted.
        held = {name: file for name, file in held.items() if name in names or not (source / name).exists()}
        same = {name for name in names if LocalFile(source / name).matches(held.get(name))}
    else:
        names, same = listed.keys() - {ATTRIBUTES}, same_on_both(source_hub, source, listed, held)
    changes = Changes.between(names, held, same)
    deletes = tuple(changes.extra if args.delete else ())
    if not args.dry_run and (changes.copied or deletes):
        with tempfile.TemporaryDirectory() as scratch:
            folder = source if isinstance(source, Path) else Path(scratch, "files")
            if isinstance(source, Repo) and changes.copied:
                fetch_verified(source_hub, source, {name: listed[name] for name in changes.copied}, folder)
            files: dict[str, Content] = {name: folder / name for name in changes.copied}
            outbox = Outbox.open(Path(scratch, "queue"), target)
            origin = source if isinstance(source, Repo) else "a folder"
            outbox.add(files, f"Sync from {origin}", places=(), deletes=deletes, lasting=False)
            if failures := deliver([Courier(outbox, hub.token, args.push_timeout)]):
                raise FtswiftError(f"{failures[0]}. Run the same command to finish.")
    return changes


def _is_in(name: str, inside: str) -> bool:
    return not inside or name.startswith(f"{inside}/")
