"""Saving a config and a tokenizer as the base's own files, edited only where training changed them.

transformers writes its newest schema, which an older version misreads (`rope_parameters`) or cannot open
(`extra_special_tokens`). What training changed is the difference between two such saves: the untouched base's, and
the trained model's.
"""

import json
import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ftswift.storage.file_names import TOKENIZER_FILE

logger = logging.getLogger(__name__)

CONFIG, TEMPLATE = "config.json", "chat_template.jinja"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TOKEN_MAP, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
LOAD_TIME_KEYS = ("is_local", "local_files_only", "name_or_path", "backend", "tokenizer_class", "transformers_version")

Files = dict[str, bytes]
Settings = dict[str, Any]


class BaseFiles:
    """The base model's config and tokenizer files. They are read at once, since its folder may change during a run."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._files = _read(base, lambda name: name == CONFIG or bool(TOKENIZER_FILE.fullmatch(name)))
        self._resaved: dict[type, Files | None] = {}
        self._last_tokenizer: tuple[Files, Files] = {}, {}

    def restore_config(self, folder: Path, kind: type) -> None:
        """Replaces the config just saved in `folder` with the base's file, plus training's changes.

        `kind` is the config's class.
        """
        if CONFIG in self._files and (folder / CONFIG).is_file() and (resaved := self._resave_base(kind)):
            before, after = json.loads(resaved[CONFIG]), json.loads((folder / CONFIG).read_bytes())
            original = json.loads(self._files[CONFIG])
            if original.get("model_type") == after.get("model_type"):
                (folder / CONFIG).write_bytes(_to_json(edited_config(original, before, after)))

    def restore_tokenizer(self, folder: Path, kind: type) -> None:
        """Replaces the tokenizer just saved in `folder` with the base's files, plus training's changes.

        `kind` is its class. A tokenizer that is not the base's stays as it was saved.
        """
        saved = _read(folder, TOKENIZER_FILE.fullmatch)
        if TOKENIZER_CONFIG not in saved or not self._has_tokenizer:
            return
        if saved != self._last_tokenizer[0]:
            resaved = self._resave_base(kind)
            edited = _edited_tokenizer(self._files, resaved, saved) if resaved else {}
            if edited and not (folder / CONFIG).is_file():
                edited[TOKENIZER_CONFIG] = _with_tokenizer_class(edited[TOKENIZER_CONFIG], kind)
            self._last_tokenizer = saved, edited
        for name, content in self._last_tokenizer[1].items():
            if content != saved.get(name):
                (folder / name).write_bytes(content)

    @cached_property
    def _has_tokenizer(self) -> bool:
        return bool(self._files.keys() - {CONFIG, TOKENIZER_CONFIG, TEMPLATE})

    def _resave_base(self, kind: Any) -> Files | None:
        if kind not in self._resaved:
            with TemporaryDirectory() as given, TemporaryDirectory() as saved:
                for name, content in self._files.items():
                    Path(given, name).write_bytes(content)
                try:
                    kind.from_pretrained(given).save_pretrained(saved)
                    self._resaved[kind] = _read(Path(saved), bool)
                except (OSError, ValueError, TypeError, KeyError, AttributeError, ImportError):
                    # As when a user's Trainer has another model's tokenizer.
                    logger.info(
                        "The files in %s do not load as a %s, so it is saved in transformers' own format.",
                        self._base,
                        kind.__name__,
                    )
                    self._resaved[kind] = None
        return self._resaved[kind]


def edited_config(original: Settings, before: Settings, after: Settings) -> Settings:
    """Applies what changed from `before` to `after`, both in transformers' schema, to a config in its own schema."""
    edited = dict(original)
    for key in _changed(before, after):
        value = after.get(key)
        if isinstance(value, dict) and isinstance(before.get(key), dict) and key.endswith("_config"):
            if key == "text_config" and key not in original:  # an older schema has these at the top
                edited = edited_config(edited, before[key], value)
            else:
                edited[key] = edited_config(original.get(key) or {}, before[key], value)
        elif key not in after:
            edited.pop(key, None)
        elif key == "dtype":
            edited |= dict.fromkeys(
                [name for name in ("dtype", "torch_dtype") if name in original] or ["torch_dtype"], value
            )
        elif key == "rope_parameters" and value and "rope_theta" in value:
            scaling = {name: setting for name, setting in value.items() if name != "rope_theta"}
            older = {"rope_theta": value["rope_theta"], "rope_scaling": scaling if len(scaling) > 1 else None}
            edited |= ({key: value} if key in original else {}) | (
                older if key not in original or "rope_theta" in original else {}
            )
        else:
            edited[key] = value
    return edited


def _edited_tokenizer(original: Files, before: Files, after: Files) -> Files:
    files = {name: content for name, content in original.items() if name != CONFIG}
    if any(
        before.get(name) != after[name] for name in after.keys() - {TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, ADDED_TOKENS}
    ):
        return {}
    old, new = (json.loads(saved[TOKENIZER_CONFIG]) for saved in (before, after))
    added = new.get("added_tokens_decoder", {}) if "added_tokens_decoder" in _changed(old, new) else {}
    if before.get(TOKENIZER) != after.get(TOKENIZER):
        old_rules, rules = (json.loads(saved.get(TOKENIZER, b"{}")) for saved in (before, after))
        # The last call leaves its padding and truncation behind.
        changed = set(_changed(old_rules, rules)) - {"padding", "truncation"}
        if "model" in changed:
            return {}
        if changed and TOKENIZER in original:
            files[TOKENIZER] = _to_json(json.loads(original[TOKENIZER]) | {key: rules.get(key) for key in changed})
        if "added_tokens" in changed:
            added = {str(token["id"]): {k: v for k, v in token.items() if k != "id"} for token in rules["added_tokens"]}

    original_settings = json.loads(original.get(TOKENIZER_CONFIG, b"{}"))
    changes = {key: new.get(key) for key in _changed(old, new)}
    if isinstance(changes.get("extra_special_tokens"), list) and not isinstance(
        original_settings.get("extra_special_tokens"), list
    ):
        changes["additional_special_tokens"] = changes.pop("extra_special_tokens")
    if TOKEN_MAP in original and (
        tokens := {k: v for k, v in changes.items() if k.endswith(("_token", "_special_tokens"))}
    ):
        files[TOKEN_MAP] = _to_json(
            {k: v for k, v in (json.loads(original[TOKEN_MAP]) | tokens).items() if v is not None}
        )
    if added and ("added_tokens_decoder" in original_settings or TOKENIZER not in original):
        changes["added_tokens_decoder"] = added
    if added and ADDED_TOKENS in original:
        known = json.loads(original[ADDED_TOKENS])
        first = min(known.values(), default=0)
        files[ADDED_TOKENS] = _to_json(known | {t["content"]: int(n) for n, t in added.items() if int(n) >= first})
    if TEMPLATE in after and before.get(TEMPLATE) != after[TEMPLATE]:
        files[TEMPLATE] = after[TEMPLATE]
        if TEMPLATE not in original or "chat_template" in original_settings:
            named, template = original_settings.get("chat_template"), after[TEMPLATE].decode()
            others = [entry for entry in named if entry["name"] != "default"] if isinstance(named, list) else []
            changes["chat_template"] = [{"name": "default", "template": template}, *others] if others else template
    if changes or TOKENIZER_CONFIG not in original:
        files[TOKENIZER_CONFIG] = _to_json(original_settings | changes)
    return files


def _with_tokenizer_class(content: bytes, kind: type) -> bytes:
    """Adds `tokenizer_class`. A base may leave that to its model type, which an adapter's folder does not have."""
    settings = json.loads(content)
    # transformers 4 and 5 both know the old name.
    name = "PreTrainedTokenizerFast" if kind.__name__ == "TokenizersBackend" else kind.__name__
    if (settings.get("tokenizer_class") or "").removesuffix("Fast") == name.removesuffix("Fast"):
        return content
    return _to_json(settings | {"tokenizer_class": name})


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key) and key not in LOAD_TIME_KEYS]


def _read(folder: Path, is_wanted: Callable[[str], object]) -> Files:
    return {path.name: path.read_bytes() for path in folder.iterdir() if is_wanted(path.name) and path.is_file()}


def _to_json(settings: Settings) -> bytes:
    return json.dumps(settings, indent=2, ensure_ascii=False).encode() + b"\n"
