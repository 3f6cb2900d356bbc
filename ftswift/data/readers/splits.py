"""Tells which files in a folder or repo are data, and to which split they belong."""

import re
from collections.abc import Iterable, Sequence

from ftswift.data.readers.file_type import SUFFIXES, data_suffix

SPLIT_WORDS = {
    "train": {"train", "training", "trainset"},
    "validation": {"validation", "valid", "val", "dev", "valset", "devset"},
    "test": {"test", "eval", "testing", "testset", "evaluation"},
}
METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "configuration.json")


def data_files(names: Iterable[str]) -> list[str]:
    """Returns the data files among `names`, without hidden files, Excel's locks and the metadata of `datasets`."""
    return sorted(
        name
        for name in names
        if data_suffix(name) in SUFFIXES
        and not re.search(r"(^|/)(\.|~\$|__MACOSX|cache-\w+\.arrow$)", name)
        and name.rpartition("/")[2] not in METADATA_FILES
    )


def is_in_split(path: str, split: str) -> bool:
    """Tells whether a path contains a word for this split, such as "dev" for validation."""
    words = SPLIT_WORDS.get(split, {split.lower()})
    return any(re.search(rf"(?<![^\W_\d]){re.escape(word)}(?![^\W_\d])", path.lower()) for word in words)


def default_splits(*, for_training: bool) -> Sequence[str]:
    """Returns the splits to look for when the user names none, in order of preference."""
    return ["train"] if for_training else ["validation", "test"]


def files_of_first_split(names: Sequence[str], splits: Sequence[str]) -> list[str]:
    """Returns the files of the first of `splits` that has any."""
    return next(filter(None, ([name for name in names if is_in_split(name, split)] for split in splits)), [])
