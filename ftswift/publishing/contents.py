"""Which local files a push takes, and which must never leave the machine."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from ftswift.checkpoint import names
from ftswift.checkpoint.catalog import Saved
from ftswift_hub.base import files_under
from ftswift_hub.delivery import ATTRIBUTES, LEDGER
from ftswift_hub.outbox import Content

logger = logging.getLogger(__name__)

TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state)(_\d+)?\.(pt|pth|bin)|global_step\d+/.*|latest|"
    + "|".join(map(re.escape, (names.STATE_FILE, names.ARGUMENTS_FILE, names.MANIFEST_FILE, names.CONTINUATION_FILE)))
)
NEVER = re.compile(r".*\.(sagemaker-uploading|sagemaker-uploaded|lock)|(.*/)?(_ftswift|\.(?!gitattributes$)).*")
RUN_ONLY = re.compile(rf"(runs|wandb|swanlog|checkpoint-[^/]*)/.*|_.*|{re.escape(LEDGER)}|{names.LOG_FILE}\.\d+")
USERS_DATA = re.compile(
    r".*\.(jsonl|csv|tsv|parquet|arrow|xlsx?|gz|zip|npy|npz|pkl|log|out)|.*predict.*", re.IGNORECASE
)
BESIDE_A_MODEL = (".md", ".py", ".json", ".jinja", ".model", ".tiktoken")
ALSO_BESIDE_A_MODEL = re.compile(rf"(LICEN[CS]E|NOTICE).*|(vocab|merges|requirements)\.txt|{re.escape(ATTRIBUTES)}")
LOOKS_LIKE_A_TOKEN = re.compile(rb"hf_[A-Za-z]{34}|ms-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
SEARCHED_UP_TO = 2**24


def checkpoint_files(checkpoint: Path, place: str) -> dict[str, Content]:
    """All that resuming needs. Without a manifest, the pickled arguments may hold a token."""
    manifest = Saved.at(checkpoint).manifest
    listed = (
        [*manifest.files, names.MANIFEST_FILE] if manifest else set(files_under(checkpoint)) - {names.ARGUMENTS_FILE}
    )
    return {f"{place}/{name}": checkpoint / name for name in listed if manifest or not NEVER.fullmatch(name)}


def model_files(folder: Path, listed: Iterable[str] | None = None) -> dict[str, Content]:
    """A checkpoint's or a saved model's own files, without the state of its training."""
    manifest = Saved.at(folder).manifest
    listed = listed or (
        manifest.files if manifest else [name for name in files_under(folder) if _may_leave(folder, name)]
    )
    return {name: folder / name for name in listed if not TRAINING_STATE.fullmatch(name) and not NEVER.fullmatch(name)}


def folder_files(folder: Path) -> dict[str, Content]:
    """For a plain copy of a folder: all but hidden files, a run's own data and state, and unfinished writes."""
    skipped = (names.HELD_OUT_FILE, names.ARGUMENTS_FILE)
    listed = [
        name for name in files_under(folder) if not NEVER.fullmatch(name) and PurePosixPath(name).name not in skipped
    ]
    return {
        name: folder / name for name in listed if not name.startswith("runs/") and not TRAINING_STATE.fullmatch(name)
    }


def run_files(run: Path) -> dict[str, Content]:
    """What a run's folder adds to the repo's root. Only kinds of file that are known not to be the user's data."""
    chosen = [name for name in (names.LOG_FILE, names.LOSS_CURVE) if (run / name).is_file()]
    for path in run.iterdir():
        is_a_models = names.WEIGHTS_NAME.fullmatch(path.name) or path.name in (names.ADAPTER_CONFIG, "config.json")
        is_known = path.suffix in BESIDE_A_MODEL or ALSO_BESIDE_A_MODEL.fullmatch(path.name)
        if path.is_file() and is_known and not is_a_models and not TRAINING_STATE.fullmatch(path.name):
            chosen += [path.name] if _may_leave(run, path.name) else []
    # Read now, since the run goes on writing them.
    return {name: (run / name).read_bytes() for name in chosen}


def without_private(files: Mapping[str, Content], folder: Path, tokens: Collection[str]) -> dict[str, Content]:
    """Leaves out what the folder's .gitignore names, and any file with a token in it."""
    rules = folder / ".gitignore"
    ignored = GitIgnoreSpec.from_lines(rules.read_text("utf-8-sig", "replace").splitlines() if rules.is_file() else [])
    kept = {name: content for name, content in files.items() if not ignored.match_file(name)}
    for name in files.keys() - kept.keys():
        if names.WEIGHTS_NAME.fullmatch(PurePosixPath(name).name) or name.endswith(names.RESUME_FILES):
            logger.warning("%s keeps %s out of the push.", rules, name)
    for name in [name for name, content in kept.items() if _holds_token(content, tokens)]:
        logger.warning("%s has a token in it, and is not pushed.", name)
        del kept[name]
    return kept


def _may_leave(folder: Path, name: str) -> bool:
    if name == names.LOG_FILE:
        return True
    if NEVER.fullmatch(name) or RUN_ONLY.fullmatch(name) or USERS_DATA.fullmatch(name):
        return False
    if name.endswith(".json"):
        with (folder / name).open("rb") as file:
            start = file.read(2**16).lstrip(b"\xef\xbb\xbf \t\r\n")
        is_rows = start.startswith(b"[") and not name.endswith("modules.json")
        return not is_rows and not re.search(rb"\}\s*\n\{", start)
    return True


def _holds_token(content: Content, tokens: Collection[str]) -> bool:
    if isinstance(content, Path):
        if content.suffix == ".safetensors" or content.stat().st_size > SEARCHED_UP_TO:
            return False
        content = content.read_bytes()
    return any(token.encode() in content for token in tokens) or LOOKS_LIKE_A_TOKEN.search(content) is not None
