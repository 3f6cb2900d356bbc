"""Data files that are on a hub: `hf:owner/name`, or `hf:owner/name/path/file.jsonl`."""

import re
from pathlib import Path

from ftswift.errors import InputError
from ftswift.hubs import RepoFiles, explained
from ftswift_hub import parse_reference

SPLIT_WORDS = {"train": {"train"}, "validation": {"validation", "valid", "val", "dev"}, "test": {"test", "eval"}}


def fetch_data_files(reference: str, *, for_training: bool) -> list[Path]:
    """The named file or folder, else the repo's only file, else those whose path names the split."""
    with explained():
        repo, inside = parse_reference(reference, kind="dataset")
    files = RepoFiles(repo)
    readable = sorted(name for name in files.names if name.endswith(".jsonl"))
    if inside:
        chosen = [name for name in files.names if name == inside] or [n for n in readable if n.startswith(f"{inside}/")]
    elif len(readable) == 1 and (for_training or not _names(readable[0], "train")):
        chosen = readable
    else:
        splits = ["train"] if for_training else ["validation", "test"]
        by_split = ([name for name in readable if _names(name, split)] for split in splits)
        chosen = next(filter(None, by_split), [])
    if not chosen:
        advice = f"Name one, as in {repo.hub}:{repo.repo_id}/{readable[0]}" if readable else "It has no JSONL file"
        raise InputError(f"{reference} does not say which file to read. {advice}.")
    root = files.fetch(chosen.__contains__)
    return [root / name for name in chosen]


def _names(path: str, split: str) -> bool:
    return bool(SPLIT_WORDS[split] & set(re.split(r"[\W_\d]+", path.lower())))
