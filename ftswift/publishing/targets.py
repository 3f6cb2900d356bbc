"""Turning the repos that the user named into push targets, and preparing them on their hubs."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftswift.arguments.hub import RepoOptions
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import translate_hub_errors
from ftswift_hub import HubUnreachableError, choose_hub, open_hub, parse_reference, split_hub_prefix
from ftswift_hub.choice import DEFAULT_HUB
from ftswift_hub.push_attempt import find_run_id, other_run_error
from ftswift_hub.reachability import call_with_timeout
from ftswift_hub.repo_setup import prepare_repo, require_token
from ftswift_hub.upload_queue import Target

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
        targets.append(Target(repo, options.hub_private_repo, strategy, named=bool(references)))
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
    """Raises if a repo that the user did not name holds a run whose id is not among `ours`.

    In an outage, the upload process makes this check later.
    """
    with translate_hub_errors():
        for target in targets:
            if not target.named and "/" in target.repo.repo_id:
                hub = open_hub(target.repo.hub)
                with suppress(HubUnreachableError):
                    if call_with_timeout(
                        CONNECT_TIMEOUT_SECONDS, hub.title, partial(find_run_id, hub, target.repo)
                    ) not in (None, *ours):
                        raise other_run_error(target.repo)
