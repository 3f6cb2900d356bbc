"""Recognising secrets, so that none reaches a file, a log or a repo.

Our own flags say so themselves, with `option(secret=True)`. This is for other settings, such as `TrainingArguments`.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

TOKEN_VARIABLES = ("HF_TOKEN", "MODELSCOPE_API_TOKEN")
LOOKS_LIKE_A_TOKEN = re.compile(rb"hf_[A-Za-z]{34}|ms-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
SPECIAL_TOKEN_NAME = re.compile(r"(\w+_)?(bos|eos|pad|unk|sep|cls|mask|stop)_token")


def is_secret(name: str) -> bool:
    """Says whether a setting of this name is a secret: any `*_token`, except a tokenizer's, such as `eos_token`."""
    return name.endswith("_token") and not SPECIAL_TOKEN_NAME.fullmatch(name)


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that are safe to store or show."""
    return {name: value for name, value in settings.items() if not is_secret(name)}


def known_tokens(in_use: Iterable[str | None]) -> list[str]:
    """Returns the hub tokens to search files for: those `in_use` and those in the environment.

    A very short one is left out: it is no real token, and would be found in every file.
    """
    tokens = (*in_use, *map(os.environ.get, TOKEN_VARIABLES))
    return [token.strip() for token in tokens if token and len(token.strip()) >= 8]
