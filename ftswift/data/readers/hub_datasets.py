"""Chooses the files of a data set on a hub: `hf:owner/name[/path][@revision][:subset[:split]]`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import yaml

from ftswift.data.readers.file_type import SUFFIXES, data_suffix
from ftswift.data.readers.splits import data_files, default_splits, files_of_first_split, is_in_split
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import RepoFiles, translate_hub_errors
from ftswift.utils.text_files import read_text
from ftswift_hub import parse_reference

CARD = "README.md"
FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def choose_repo_files(reference: str, *, for_training: bool) -> tuple[RepoFiles, list[str]]:
    """Returns the repo's files, and the names of those that hold the requested subset and split."""
    hub, address, subset, split = [*reference.split(":", 3), "", ""][:4]
    with translate_hub_errors():
        repo, path_in_repo = parse_reference(f"{hub}:{address}", kind="dataset")
    files = RepoFiles(repo)
    if path_in_repo in files.names and not (subset or split):
        return files, [path_in_repo]
    readable = [name for name in data_files(files.names) if not path_in_repo or name.startswith(f"{path_in_repo}/")]
    splits = [split] if split else default_splits(for_training=for_training)
    if path_in_repo and not (subset or split):
        chosen = _keep_one_file_type(readable)
    else:
        # If the names of the JSONL files settle it, the card is not needed.
        jsonl = [] if subset or split else [name for name in readable if name.endswith(".jsonl")]
        chosen = (
            _by_name(jsonl, splits)
            or _by_card(files, reference, subset, splits)
            or _by_folder(readable, reference, subset, splits, any_split=not split)
        )
    if not chosen:
        advice = f"Name one, as in {repo.hub}:{repo.repo_id}/{readable[0]}" if readable else "It has no data file"
        raise InputError(f"{reference} does not say which file to read. {advice}.")
    return files, chosen


def _by_name(names: Sequence[str], splits: Sequence[str]) -> list[str]:
    if len(names) == 1 and ("train" in splits or not is_in_split(names[0], "train")):
        return list(names)
    return files_of_first_split(names, splits)


def _by_folder(names: list[str], reference: str, subset: str, splits: Sequence[str], *, any_split: bool) -> list[str]:
    if subset:
        names = [name for name in names if subset in (*name.split("/")[:-1], name.rpartition("/")[2].split(".")[0])]
    chosen = _keep_one_file_type(_by_name(names, splits) if any_split else files_of_first_split(names, splits))
    if len(folders := sorted({name.rpartition("/")[0] for name in chosen})) > 1 and not subset:
        raise InputError(f"{reference} has several subsets ({', '.join(folders[:8])}). Add one, as :SUBSET.")
    return chosen


def _by_card(files: RepoFiles, reference: str, subset: str, splits: Sequence[str]) -> list[str]:
    subsets, default = _card_subsets(files)
    if not subsets:
        return []
    if (name := subset or default) not in subsets:
        raise InputError(f"{reference} must name one of its subsets ({', '.join(subsets)}), as in NAME:SUBSET.")
    available = subsets[name]
    matching = [split for split in splits if split in available][:1] or files_of_first_split(list(available), splits)
    if len(matching) != 1:
        raise InputError(f"{reference} must name one of its splits ({', '.join(available)}), as in NAME:SUBSET:SPLIT.")
    patterns = [pattern.removeprefix("./").replace("**/", "*") for pattern in available[matching[0]]]
    return [name for name in data_files(files.names) if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _card_subsets(files: RepoFiles) -> tuple[dict[str, dict[str, list[str]]], str]:
    """Returns the file patterns of each split of each subset in the data set card, and the default subset."""
    if CARD not in files.names or not (front := FRONT_MATTER.match(read_text(files.fetch(CARD.__eq__) / CARD))):
        return {}, ""
    try:
        configs = [config for config in (yaml.safe_load(front[1]) or {}).get("configs") or () if "data_files" in config]
        subsets = {str(config.get("config_name", "default")): _patterns(config) for config in configs}
        defaults = [str(config.get("config_name", "default")) for config in configs if config.get("default")]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"The card of {files.repo} cannot be read: its list of configs is malformed; name a file."
        ) from error
    return subsets, next(iter(defaults or subsets)) if defaults or len(subsets) == 1 else "default"


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    folder = config["data_dir"].rstrip("/") + "/" if config.get("data_dir") else ""
    for entry in _as_list(config["data_files"]):
        split, paths = ("train", entry) if isinstance(entry, str) else (str(entry["split"]), entry["path"])
        patterns.setdefault(split, []).extend(folder + path for path in _as_list(paths))
    return patterns


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _keep_one_file_type(names: Sequence[str]) -> list[str]:
    """Keeps the files of the preferred type: repos often hold the same rows in several containers."""
    return next(filter(None, ([name for name in names if data_suffix(name) == suffix] for suffix in SUFFIXES)), [])
