"""`sft_args.json`, a run's record: its flags, and the settings that were resolved from them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from ftswift.arguments.vision import ImageSettings
from ftswift.storage.file_names import RECORD_FILE
from ftswift.storage.lineage import Lineage
from ftswift.storage.migrations import migrate_record
from ftswift.storage.model_identity import ModelIdentity
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json

FORMAT_VERSION = 1
LINEAGE_KEY = "ftswift_lineage"
"""It lies among the flags, where earlier releases pass over it. Under `ftswift` they would take it for damage."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The contents of `sft_args.json`. The field names are its keys; see docs/checkpoint-format.md."""

    recipe: str = "sft"
    """The command that trained it. Stored only if it is not `sft`, so that older releases still open those runs."""
    base_model: ModelIdentity
    run_id: str = ""
    """The same through every resume. A warm start is a new run."""
    parent: str | None = None
    """The checkpoint whose weights a warm start took: an absolute path, or a repo."""
    dtype: str
    template_type: str
    template_date: str
    system: str | None
    system_share: float = 1.0
    """The fraction of the training rows whose system prompt is `system`."""
    enable_thinking: bool | None
    token_budget: int | None
    data_digest: str
    validation_digest: str | None = None
    files_digest: str | None = None
    """A hash of the data files' bytes. It stays the same when a release reads or labels them differently."""
    holds_out_by_hash: bool = True
    dropped_rows: int = 0
    """Training rows that `--max_length` left out."""
    devices: int = 1
    new_tokens: Sequence[str] = ()
    base_sample: dict[str, list[float]] = field(default_factory=dict)
    """The first values of a few matrices in the base's files, by which `export` recognises it."""
    images: ImageSettings | None = None
    lineage: Lineage = field(default_factory=Lineage)
    flags: dict[str, Any] = field(default_factory=dict)

    @property
    def date(self) -> datetime:
        """Returns when the run began, which is also the date that its chat template sees."""
        return datetime.fromisoformat(self.template_date)

    def image_settings(self, max_pixels: int | None = None) -> ImageSettings:
        """Returns the run's image settings, with `max_pixels` replaced if one is given."""
        settings = self.images or ImageSettings()
        return replace(settings, max_pixels=max_pixels or settings.max_pixels)

    def to_json(self) -> str:
        """Returns the file's text: the flags at the top level, and the rest under `ftswift`."""
        resolved = asdict(self)
        if self.images is None:
            del resolved["images"]
        if self.recipe == "sft":
            del resolved["recipe"]
        beside = {**resolved.pop("flags"), LINEAGE_KEY: resolved.pop("lineage")}
        content = {**beside, "ftswift": {"format_version": FORMAT_VERSION, **resolved}}
        return json.dumps(content, indent=2) + "\n"

    def write(self, folder: Path) -> None:
        """Writes the record into `folder`."""
        (folder / RECORD_FILE).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Reads and migrates the folder's record.

        Returns None if there is none, or if it is ms-swift's, which has the same file name.
        """
        return cls.read_file(folder / RECORD_FILE) if (folder / RECORD_FILE).is_file() else None

    @classmethod
    def read_file(cls, path: Path) -> Self | None:
        """Does the same for a record under any name."""
        flags = read_json(path)
        if "ftswift" not in flags:
            return None
        try:
            resolved = dict(flags.pop("ftswift"))
            if resolved.pop("format_version") > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer ftswift; upgrade to open it.")
            resolved["lineage"] = Lineage.from_dict(flags.pop(LINEAGE_KEY, {}))
            resolved, flags = migrate_record(resolved, flags)
            datetime.fromisoformat(resolved["template_date"])
            resolved["images"] = ImageSettings(**resolved["images"]) if "images" in resolved else None
            return cls(**{**resolved, "base_model": ModelIdentity(**resolved["base_model"])}, flags=flags)
        except InputError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f'{path} is damaged: its "ftswift" section has a missing or unknown key, or a bad value. '
                "Copy the file from another checkpoint of the run."
            ) from error


def has_validation_rows(flags: Mapping[str, Any]) -> bool:
    """Says whether a run with these recorded flags has a validation set."""
    return bool(flags.get("val_dataset") or flags.get("dataset_test_ratio"))
