"""Turning the repos that the user named into push targets, and preparing them on their hubs."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftswift.arguments.hub import RepoOptions
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import translate_hub_errors
from ftswift_hub import Hub, HubUnreachableError, choose_hub, open_hub, parse_reference, split_hub_prefix
from ftswift_hub.choice import DEFAULT_HUB
from ftswift_hub.file_hashes import LocalFile
from ftswift_hub.push_attempt import find_run_id, other_run_error
from ftswift_hub.reachability import call_with_timeout
from ftswift_hub.repo_setup import prepare_repo, require_token
from ftswift_hub.tags import check_tag, has_local_weights
from ftswift_hub.upload_queue import Content, Target

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 30


def parse_targets(
    references: Sequence[str],
    use_hf: bool | None,
    options: RepoOptions,
    strategy: str | None,
    folder: str | None = None,
) -> list[Target]:
    """Parses repo names into targets. Without `references`, the repo is named after `folder`."""
    targets = []
    for reference in references or ([Path(folder).resolve().name] if folder else []):
        with translate_hub_errors():
            repo, subfolder = parse_reference(reference, use_hf)
        if subfolder:
            raise InputError(f"{reference} names a folder in a repo; a push goes to a whole repo, owner/name.")
        if repo.revision and options.hub_revision:
            raise InputError(f"{reference} and --hub_revision both name a branch; give one.")
        repo = replace(repo, revision=repo.revision or options.hub_revision)
        targets.append(Target(repo, options.hub_private_repo, strategy, named=bool(references), tag=options.tag))
    return [*dict.fromkeys(targets)]


def hubs_for_token(targets: Sequence[Target], read: Sequence[str], use_hf: bool | None) -> set[str]:
    """Returns the hubs that `--hub_token` would go to: those pushed to, else those read, else the default."""
    named = {target.repo.hub for target in targets} or {hub for text in read if (hub := split_hub_prefix(text)[0])}
    with translate_hub_errors():
        return named or {choose_hub(use_hf) or DEFAULT_HUB}


def connect_targets(targets: Sequence[Target]) -> list[Target]:
    """Checks the tokens and creates the repos.

    An outage stops nothing: the upload process checks again before it pushes.
    """
    connected = []
    with translate_hub_errors():
        hubs = [open_hub(target.repo.hub) for target in targets]
        for hub in hubs:
            require_token(hub)
        for hub, target in zip(hubs, targets, strict=True):
            prepare = partial(prepare_repo, hub, target, partial(logger.info, "%s"))
            try:
                connected.append(call_with_timeout(CONNECT_TIMEOUT_SECONDS, hub.title, prepare))
            except HubUnreachableError as outage:
                logger.warning("%s. Pushes to %s will be queued; the token has not been checked.", outage, target.repo)
                connected.append(target)
    return [*dict.fromkeys(connected)]


def refuse_other_runs(targets: Sequence[Target], ours: Collection[str]) -> None:
    """Raises if a repo that the user did not name, or a tag that must stay, holds a run whose id is not among `ours`.

    In an outage, the upload process makes these checks later.
    """

    def check(hub: Hub, target: Target) -> None:
        if not target.named and find_run_id(hub, target.repo) not in (None, *ours):
            raise other_run_error(target.repo)
        if target.tag:
            check_tag(hub, target.repo, target.tag, lambda tagged: find_run_id(hub, tagged) in ours)

    with translate_hub_errors():
        for target in targets:
            if (target.tag or not target.named) and "/" in target.repo.repo_id:
                hub = open_hub(target.repo.hub)
                with suppress(HubUnreachableError):
                    call_with_timeout(CONNECT_TIMEOUT_SECONDS, hub.title, partial(check, hub, target))


def refuse_moving_tag(target: Target, token: str | None, files: Mapping[str, Content]) -> None:
    """Raises if the target's tag must stay, and names other weights than those among `files`.

    In an outage, or if large weights take long to hash, the upload process makes this check later.
    """
    if target.tag and "/" in target.repo.repo_id:
        local = {name: LocalFile(content) for name, content in files.items() if isinstance(content, Path)}
        with translate_hub_errors(), suppress(HubUnreachableError):
            hub = open_hub(target.repo.hub, token)
            check = partial(check_tag, hub, target.repo, target.tag, partial(has_local_weights, hub, files=local))
            call_with_timeout(CONNECT_TIMEOUT_SECONDS, hub.title, check)
