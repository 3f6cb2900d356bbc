"""Tells apart the keys of a run's log."""

import re


def is_headline_metric(key: str) -> bool:
    """Tells whether a log key is a validation metric, rather than a timing or one dimension of a larger metric."""
    return key.startswith("eval_") and not re.search(r"_(runtime|per_second|preparation_time|dim\d+)$", key)
