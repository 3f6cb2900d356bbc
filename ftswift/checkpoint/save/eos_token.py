"""`--save_eos_token`. It rewrites the saved files, so the live model and tokenizer are never changed."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json, write_json


@dataclass(frozen=True)
class SavedEosToken:
    """The EOS token to write into saved files, and the one that it `replaced`."""

    text: str
    id: int
    replaced: str | None

    @classmethod
    def from_flag(cls, text: str | None, processing_class: Any) -> Self | None:
        """Looks `--save_eos_token` up in the tokenizer. Returns None if the flag is unset."""
        if text is None:
            return None
        if (tokenizer := getattr(processing_class, "tokenizer", processing_class)) is None:
            raise InputError("save_eos_token needs the tokenizer; give the Trainer a processing_class.")
        if text not in tokenizer.get_added_vocab():
            raise InputError(
                f"--save_eos_token {text!r} is not a special or added token. Name one, or add it with "
                "--new_special_tokens."
            )
        return cls(text, tokenizer.convert_tokens_to_ids(text), tokenizer.eos_token)

    def write(self, folder: Path) -> None:
        """Sets the EOS token in the folder's config, generation config and tokenizer files."""
        self.write_id(folder)
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if (path := folder / name).is_file():
                write_json(path, read_json(path) | {"eos_token": self.text})
        for path in folder.glob("chat_template.jinja"):
            if "eos_token" in (template := path.read_text("utf-8")) and self.replaced not in (None, self.text):
                # Conversations must still be written as they were in training.
                pinned = f"{{% set eos_token = {json.dumps(self.replaced, ensure_ascii=False)} %}}"
                path.write_text(pinned + template, encoding="utf-8")

    def write_id(self, folder: Path) -> None:
        """Sets `eos_token_id` in the folder's config and generation config."""
        for name in ("config.json", "generation_config.json"):
            if (path := folder / name).is_file():
                settings = read_json(path)
                settings.pop("_from_model_config", None)
                if "eos_token_id" in settings or "text_config" not in settings:
                    settings["eos_token_id"] = self.id
                settings.get("text_config", {})["eos_token_id"] = self.id
                write_json(path, settings)
