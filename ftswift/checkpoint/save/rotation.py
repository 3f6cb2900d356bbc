"""Checkpoint rotation: choosing which ones `--save_total_limit` deletes. `CheckpointStore.rotate` deletes them."""

from collections.abc import Collection, Sequence


def checkpoints_to_delete(
    names: Sequence[str], limit: int | None, *, protected: Collection[str], damaged: Collection[str] = ()
) -> list[str]:
    """Returns the checkpoints to delete so that `limit` remain. `names` run from oldest to newest.

    The newest and the `protected` stay, even over the limit. Damaged ones go first: they would otherwise push out the
    older one that the run fell back on.
    """
    if limit is None or limit <= 0:
        return []
    candidates = sorted((name for name in names[:-1] if name not in protected), key=lambda name: name not in damaged)
    return candidates[: max(len(names) - limit, 0)]
