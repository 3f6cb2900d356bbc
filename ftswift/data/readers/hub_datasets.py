"""Data sets on a hub: `hf:owner/name[/path][@revision][:subset[:split]]`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import yaml

from ftswift.data.readers.file_type import SUFFIXES, suffix_of
from ftswift.data.readers.splits import data_files, names_split, of_first_split, usual_splits
from ftswift.utils.errors import InputError, one_line
from ftswift.utils.hubs import RepoFiles, translate_hub_errors
from ftswift.utils.text_files import read_text
from ftswift_hub import parse_reference

CARD = "README.md"
FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def choose_repo_files(reference: str, *, for_training: bool) -> tuple[RepoFiles, list[str]]:
    hub, address, subset, split = [*reference.split(":", 3), "", ""][:4]
    with translate_hub_errors():
        repo, inside = parse_reference(f"{hub}:{address}", kind="dataset")
    files = RepoFiles(repo)
    if inside in files.names and not (subset or split):
        return files, [inside]
    readable = [name for name in data_files(files.names) if not inside or name.startswith(f"{inside}/")]
    splits = [split] if split else usual_splits(for_training=for_training)
    if inside and not (subset or split):
        chosen = _of_one_kind(readable)
    else:
        # JSONL files that their names decide need no card.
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
    if len(names) == 1 and ("train" in splits or not names_split(names[0], "train")):
        return list(names)
    return of_first_split(names, splits)


def _by_folder(names: list[str], reference: str, subset: str, splits: Sequence[str], *, any_split: bool) -> list[str]:
    if subset:
        names = [name for name in names if subset in (*name.split("/")[:-1], name.rpartition("/")[2].split(".")[0])]
    chosen = _of_one_kind(_by_name(names, splits) if any_split else of_first_split(names, splits))
    if len(folders := sorted({name.rpartition("/")[0] for name in chosen})) > 1 and not subset:
        raise InputError(f"{reference} has several subsets ({', '.join(folders[:8])}). Add one, as :SUBSET.")
    return chosen


def _by_card(files: RepoFiles, reference: str, subset: str, splits: Sequence[str]) -> list[str]:
    subsets, default = _card_subsets(files)
    if not subsets:
        return []
    if (name := subset or default) not in subsets:
        raise InputError(f"{reference} must name one of its subsets ({', '.join(subsets)}), as in NAME:SUBSET.")
    offered = subsets[name]
    matching = [split for split in splits if split in offered][:1] or of_first_split(list(offered), splits)
    if len(matching) != 1:
        raise InputError(f"{reference} must name one of its splits ({', '.join(offered)}), as in NAME:SUBSET:SPLIT.")
    patterns = [pattern.removeprefix("./").replace("**/", "*") for pattern in offered[matching[0]]]
    return [name for name in data_files(files.names) if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _card_subsets(files: RepoFiles) -> tuple[dict[str, dict[str, list[str]]], str]:
    """The patterns of each split of each subset, and the default subset."""
    if CARD not in files.names or not (front := FRONT_MATTER.match(read_text(files.fetch(CARD.__eq__) / CARD))):
        return {}, ""
    try:
        configs = [config for config in (yaml.safe_load(front[1]) or {}).get("configs") or () if "data_files" in config]
        subsets = {str(config.get("config_name", "default")): _patterns(config) for config in configs}
        marked = [str(config.get("config_name", "default")) for config in configs if config.get("default")]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"The card of {files.repo} cannot be read ({one_line(error, 80)}); name a file.") from error
    return subsets, next(iter(marked or subsets)) if marked or len(subsets) == 1 else "default"


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    folder = config["data_dir"].rstrip("/") + "/" if config.get("data_dir") else ""
    for entry in _listed(config["data_files"]):
        split, paths = ("train", entry) if isinstance(entry, str) else (str(entry["split"]), entry["path"])
        patterns.setdefault(split, []).extend(folder + path for path in _listed(paths))
    return patterns


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _of_one_kind(names: Sequence[str]) -> list[str]:
    """Repos often hold the same rows in several containers."""
    return next(filter(None, ([name for name in names if suffix_of(name) == suffix] for suffix in SUFFIXES)), [])
