"""Preparing a repo for pushes: its token, creation, visibility and branch."""

from collections.abc import Callable
from dataclasses import replace

from ftswift_hub.base import Hub, HubRefusedError
from ftswift_hub.upload_queue import Target


def require_token(hub: Hub) -> None:
    """Raises `HubRefusedError` if there is no token for the hub."""
    if not hub.token:
        raise HubRefusedError(
            f"Pushing to {hub.title} needs a token. Set {hub.token_variable}, give --hub_token, or log in there"
        )


def prepare_repo(hub: Hub, target: Target, notify: Callable[[str], None]) -> Target:
    """Checks the token, and creates the repo if it is missing. Returns the target with its owner and visibility."""
    require_token(hub)
    user, repo, private = hub.username(), target.repo, target.private
    if "/" not in repo.repo_id:
        repo = replace(repo, repo_id=f"{user}/{repo.repo_id}")
    is_private = hub.is_private(repo)
    if is_private is None:
        licence = hub.create(repo, private=private is not False)
        is_private, private = hub.is_private(repo), private is not False
        chosen = f" {hub.title} needs a licence, so it has {licence!r}; choose yours on its page." if licence else ""
        notify(f"Created the {'private' if is_private else 'public'} repo {hub.url(repo)}.{chosen}")
    elif is_private and private is False:
        notify(f"{repo} is private, and stays so.")
    if private and not is_private:
        raise HubRefusedError(
            f"{repo} is public, and what would go there is private. Make it private on {hub.title}, name another, "
            "or give --hub_private_repo false"
        )
    if repo.revision:
        hub.require_branch(repo)
    return replace(target, repo=repo, found_private=is_private)
