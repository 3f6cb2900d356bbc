"""Keeping a private run private, and the paths of the user's machine off a repo's root."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ftswift.storage import file_names
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import HUB_ID, is_repo_reference, translate_hub_errors
from ftswift.utils.json_files import read_json
from ftswift_hub import HubUnreachableError, Repo, open_hub, parse_reference, split_hub_prefix
from ftswift_hub.origin import find_origin
from ftswift_hub.readme import README
from ftswift_hub.upload_queue import Content, Target, UploadQueue

logger = logging.getLogger(__name__)

SETTINGS_FILE = re.compile(r"([^/]+/)?(\w*config|configuration|sft_args)\.json")
MODEL_KEY = re.compile(r"((ref|teacher|reward)_)?model|\w*_or_path")
PATH_KEY = re.compile(
    r"\w*_(dir|file|files)|(val_)?dataset|eval_trajectories|resume_from_checkpoint|parent|run_name|deepspeed"
    r"|pretrain_mm_mlp_adapter|(fsdp|accelerator)_config|eval_metrics|repeat_run|\w*adapters"
    r"|external_plugins|reward_funcs"
)
TEXT_KEY = re.compile(r"system|\w*template|\w*tokens?(_decoder)?|\w*_(modules|pattern)")
ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\)[^\n]*\w[^\n]*")
FRONT_MATTER = re.compile(rb"\A(\xef\xbb\xbf)?---\r?\n.*?\n---", re.DOTALL)
PEFT_BASE_LINE = re.compile(rb"^(base_model: |- '?base_model:adapter:)(?P<name>[^\[\n].*)\n", re.MULTILINE)


def is_private_run(folder: Path) -> bool:
    """Says whether this run, checkpoint or export was pushed to a private repo or pulled from one.

    The local runs that it was trained from count too.
    """
    to_visit, seen = [folder.resolve()], set()
    while to_visit:
        if (folder := to_visit.pop()) not in seen and folder.is_dir():
            if _is_marked_private(folder):
                return True
            seen.add(folder)
            to_visit += _trained_from(folder)
    return False


def _trained_from(folder: Path) -> list[Path]:
    try:
        record = RunRecord.read(folder)
    except InputError:
        return []  # whatever needs the record will report it
    sources = (record.parent, record.base_model.name) if record else ()
    return [Path(source) for source in sources if source and Path(source).is_absolute()]


def _is_marked_private(folder: Path) -> bool:
    if (folder / file_names.EXPORT_LIST).is_file() and read_json(folder / file_names.EXPORT_LIST, "delete it").get(
        "private"
    ):
        return True
    for place in (folder, *folder.parents[:2]):  # a named adapter is two folders below its run
        is_its_run = place == folder or file_names.CHECKPOINT_NAME.match(folder.relative_to(place).parts[0])
        record = place / file_names.RECORD_FILE
        if is_its_run and (
            (record.is_file() and read_json(record).get("hub_private_repo"))
            or ((origin := find_origin(place)) and origin.is_private)
            or any(
                upload_queue.target.is_private for upload_queue in UploadQueue.list_in(place / file_names.QUEUE_FOLDER)
            )
        ):
            return True
    return False


def is_private_repo(repo: Repo) -> bool:
    """Says whether a repo is private. One that is missing or cannot be reached counts as private."""
    with translate_hub_errors():
        try:
            return open_hub(repo.hub).is_private(repo) is not False
        except HubUnreachableError:
            return True  # a cached copy is used, which does not tell


def is_private_source(location: str) -> bool:
    """Says whether a folder or a prefixed repo that a command reads is private."""
    if not is_repo_reference(location):
        return (folder := Path(location).expanduser()).is_dir() and is_private_run(folder)
    with translate_hub_errors():
        return is_private_repo(parse_reference(location)[0])


def keep_targets_private(targets: Sequence[Target], is_private: bool, run: Path | None = None) -> list[Target]:
    """Returns targets that refuse a public repo if `is_private`, unless the user allowed one, now or when `run` was
    pushed there.
    """
    queued = UploadQueue.list_in(run / file_names.QUEUE_FOLDER) if run else []
    return [
        replace(target, private=True)
        if is_private
        and target.private is None
        and not any(upload_queue.is_for(target.repo) for upload_queue in queued)
        else target
        for target in targets
    ]


def warn_if_prompt_is_public(target: Target, system: str | None) -> bool:
    """Warns that the system prompt goes to a repo that may be public. Returns whether it warned."""
    if not system or target.private or target.found_private:
        return False
    logger.warning(
        "%s %s public, and the system prompt goes there with the model, which needs it: %r",
        *(target.repo, "may be" if target.found_private is None else "is", system[:60] + "..." * (len(system) > 60)),
    )
    return True


def strip_local_paths(files: Mapping[str, Content]) -> dict[str, Content]:
    """Returns `files` with each local path in a model's settings cut to its last part.

    Checkpoints stay as their manifests list them.
    """
    cleaned = dict(files)
    for name, content in files.items():
        place, _, base_name = name.rpartition("/")
        if f"{place}/{file_names.TRAINER_STATE_FILE}" in files:
            continue
        if base_name == README:
            card = content if isinstance(content, bytes) else content.read_bytes()
            cleaned[name] = FRONT_MATTER.sub(lambda head: PEFT_BASE_LINE.sub(_keep_if_hub_id, head[0]), card)
        elif SETTINGS_FILE.fullmatch(name):
            try:
                settings = json.loads(content if isinstance(content, bytes) else content.read_bytes())
            except ValueError:
                continue  # not a file of settings after all
            if (public := _strip_paths(settings, "")) != settings:
                cleaned[name] = json.dumps(public, indent=2).encode() + b"\n"
    return cleaned


def _keep_if_hub_id(line: re.Match[bytes]) -> bytes:
    name = line["name"].decode(errors="replace").strip("'\"\r ")
    return line[0] if _is_hub_id(name) else b""


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).exists()


def _strip_paths(value: Any, key: str) -> Any:
    if key == "new_special_tokens" and isinstance(value, list):
        return [_last_part(word) if word.lower().endswith(".txt") else word for word in value]
    if key == "vllm_server_base_url":  # a machine of the user's
        return None
    if TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        if key == "base_model" and "name" in value:
            return value if value.get("hub") else value | {"name": _as_folder(value["name"])}
        return {_strip_paths(name, ""): _strip_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_strip_paths(item, key) for item in value]
    if not value or not isinstance(value, str) or split_hub_prefix(value)[0]:
        return value
    if MODEL_KEY.fullmatch(key):
        return value if _is_hub_id(value) else _as_folder(value)
    return _last_part(value) if PATH_KEY.fullmatch(key) or ABSOLUTE_PATH.fullmatch(value) else value


def _as_folder(path: str) -> str:
    """Returns `./name`, since a bare name would be taken for a hub id, which may be a stranger's."""
    return f"./{_last_part(path)}"


def _last_part(path: str) -> str:
    return PureWindowsPath(path).name or "."
