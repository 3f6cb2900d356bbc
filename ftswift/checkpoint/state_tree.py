"""Walking an optimizer's nested state, and moving its shards out for a sharded checkpoint and back in."""

from collections.abc import Callable, Mapping
from typing import Any

from ftswift_backends.shards import LocalShard

SHARD_MARK = "optimizer_shards:"
"""In a sharded checkpoint's `optimizer.pt`, this and a name stand where a tensor was."""


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Returns new dicts, lists and tuples of the same structure, with `function` applied to everything else."""
    if type(tree) is dict:
        return {key: map_leaves(value, function) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, function) for value in tree)
    return function(tree)


def split_shards(state: Any) -> tuple[Any, dict[str, LocalShard]]:
    """Returns the state with a mark in place of each shard, and the shards by name. All ranks get the same names."""
    shards: dict[str, LocalShard] = {}

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, LocalShard):
            return leaf
        shards[name := str(len(shards))] = leaf
        return SHARD_MARK + name

    return map_leaves(state, take), shards


def join_shards(state: Any, stored: Mapping[str, Any]) -> Any:
    """Returns the state with each mark replaced by what `stored` has under its name."""

    def put_back(leaf: Any) -> Any:
        is_mark = isinstance(leaf, str) and leaf.startswith(SHARD_MARK)
        return stored[leaf.removeprefix(SHARD_MARK)] if is_mark else leaf

    return map_leaves(state, put_back)
