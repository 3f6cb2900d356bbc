"""Which of the files in a folder or repo are data, and to which split they belong."""

import re
from collections.abc import Iterable, Sequence

from ftswift.data.readers.file_type import SUFFIXES, suffix_of

SPLIT_WORDS = {
    "train": {"train", "training", "trainset"},
    "validation": {"validation", "valid", "val", "dev", "valset", "devset"},
    "test": {"test", "eval", "testing", "testset", "evaluation"},
}
METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "configuration.json")


def data_files(names: Iterable[str]) -> list[str]:
    """Without hidden files, Excel's locks and what `datasets` keeps beside its tables."""
    return sorted(
        name
        for name in names
        if suffix_of(name) in SUFFIXES
        and not re.search(r"(^|/)(\.|~\$|__MACOSX|cache-\w+\.arrow$)", name)
        and name.rpartition("/")[2] not in METADATA_FILES
    )


def names_split(path: str, split: str) -> bool:
    words = SPLIT_WORDS.get(split, {split.lower()})
    return any(re.search(rf"(?<![^\W_\d]){re.escape(word)}(?![^\W_\d])", path.lower()) for word in words)


def usual_splits(*, for_training: bool) -> Sequence[str]:
    return ["train"] if for_training else ["validation", "test"]


def of_first_split(names: Sequence[str], splits: Sequence[str]) -> list[str]:
    return next(filter(None, ([name for name in names if names_split(name, split)] for split in splits)), [])
