"""Hashes the files behind a data set's name, so that a run or a result can say what it read."""

from ftswift.data import cache
from ftswift.data.readers.sources import LocalFile, find_sources
from ftswift.storage.lineage import DataFile


def hash_dataset(spec: str, *, for_training: bool) -> DataFile:
    """Returns a file's XXH3-128, or for several files that of their hashes. Pipes and rows from Python have none."""
    sources = find_sources(spec, for_training=for_training)
    hashes = [cache.hash_file(each.open()) for each in sources if isinstance(each, LocalFile) and each.path.is_file()]
    if len(hashes) < len(sources):
        return DataFile(dataset=str(spec))
    return DataFile(dataset=spec, xxh3_128=hashes[0] if len(hashes) == 1 else cache.hash_content(" ".join(hashes)))
