"""Tagging a push's commit. A tag that names other weights is moved only when that is asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from ftswift_hub.base import Hub, HubRefusedError, Repo
from ftswift_hub.file_hashes import LocalFile

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".gguf")
File = TypeVar("File")


@dataclass(frozen=True)
class Tag:
    """The tag that a push asks for. The field names are keys of `push.json`."""

    name: str
    overwrite: bool = False


def check_tag(hub: Hub, repo: Repo, tag: Tag, is_ours: Callable[[Repo], bool]) -> bool:
    """Says whether the tag exists, and refuses one that must stay unless what it names `is_ours`."""
    branches, tags = hub.list_refs(repo)
    if tag.name in branches:
        raise HubRefusedError(f"{repo.hub}:{repo.repo_id} has a branch named {tag.name}; choose another --hub_tag")
    tagged, exists = replace(repo, revision=tag.name), tag.name in tags
    if exists and not (tag.overwrite and hub.can_move_tags) and not is_ours(tagged):
        other_way = "add --overwrite_hub_tag" if hub.can_move_tags else f"delete it on {hub.title}, whose client cannot"
        raise HubRefusedError(
            f"The tag {tagged} exists, and names other files. Choose another --hub_tag, or {other_way}"
        )
    return exists


def place_tag(hub: Hub, repo: Repo, tag: Tag, commit: str | None, notify: Callable[[str], None]) -> None:
    """Tags `commit`, or without one the branch as it is. A tag that has the same weights already is left there."""
    pushed = replace(repo, revision=commit or repo.revision)
    exists = check_tag(hub, repo, tag, lambda tagged: has_same_files(hub, tagged, pushed))
    if exists and not (tag.overwrite and hub.can_move_tags):
        notify(f"The tag {tag.name} names the same weights already, and stays where it is.")
    else:
        hub.set_tag(pushed, tag.name, exists=exists)


def has_same_files(hub: Hub, one: Repo, other: Repo) -> bool:
    """Says whether two revisions hold the same model."""
    return identifying_files(hub.list_files(one)) == identifying_files(hub.list_files(other))


def has_local_weights(hub: Hub, tagged: Repo, files: Mapping[str, LocalFile]) -> bool:
    """Says whether a revision holds just the weights among these files."""
    ours, theirs = identifying_files(files), identifying_files(hub.list_files(tagged))
    return ours.keys() == theirs.keys() and all(file.matches(theirs[name]) for name, file in ours.items())


def identifying_files(files: Mapping[str, File]) -> dict[str, File]:
    """Returns the weights at a repo's root, or all files if it has none. A new card does not make another model."""
    weights = {name: file for name, file in files.items() if name.endswith(WEIGHTS_SUFFIXES) and "/" not in name}
    return weights or dict(files)
