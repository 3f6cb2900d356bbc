"""Which local files a push takes, and which must never leave the machine."""

import logging
import mmap
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from ftswift.checkpoint import names
from ftswift.checkpoint.catalog import Saved, list_checkpoints
from ftswift.checkpoint.finding import holds_model
from ftswift.errors import InputError
from ftswift_hub.base import files_under
from ftswift_hub.outbox import Content

logger = logging.getLogger(__name__)

TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state)(_\d+)?\.(pt|pth|bin)|global_step\d+/.*|latest|"
    + "|".join(map(re.escape, (names.STATE_FILE, names.ARGUMENTS_FILE, names.MANIFEST_FILE, names.CONTINUATION_FILE)))
)
NEVER = re.compile(r".*\.(sagemaker-uploading|sagemaker-uploaded|lock)|(.*/)?(_ftswift|\.(?!gitattributes$)).*")
RUNS_OWN = re.compile(
    rf"(runs|wandb|swanlog)/.*|.*predict.*|(?!{names.LOG_FILE}$).*\.(jsonl(\.\d+)?|csv|tsv|parquet|arrow|xlsx?)", re.I
)
# Both are lists of what may go, since anything else could be the user's data.
THE_MODEL = re.compile(rf"{names.WEIGHTS_NAME.pattern}|(adapter_)?config\.json|.*\.gguf|Modelfile")
BESIDE_A_MODEL = re.compile(
    r"((generation|tokenizer|(video_)?(pre)?processor)_config|configuration|sft_args|(all|train|eval|test)_results)\.json"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|chat_template|tekken)\.json|(vocab|merges|requirements)\.txt"
    r"|[^._].*\.(md|py|jinja|model|tiktoken|spm)|(LICEN[CS]E|NOTICE).*|\.gitattributes"
)
LOOKS_LIKE_A_TOKEN = re.compile(rb"hf_[A-Za-z]{34}|ms-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
TENSOR_SUFFIXES, SMALL_TENSOR_FILE = (".safetensors", ".gguf", ".bin", ".pt", ".pth"), 2**20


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
    listed = listed or (manifest.files if manifest else [n for n in files_under(folder) if _is_a_models(folder, n)])
    return {name: folder / name for name in listed if not TRAINING_STATE.fullmatch(name) and not NEVER.fullmatch(name)}


def report_left_out(folder: Path) -> None:
    expected = model_files(folder)
    rest = [n for n in files_under(folder) if not (n in expected or TRAINING_STATE.fullmatch(n) or NEVER.fullmatch(n))]
    if rest:
        shown = ", ".join(rest[:5]) + ", ..." * (len(rest) > 5)
        logger.info("Not part of the model, and not pushed: %s. ftswift hub sync copies any file.", shown)


def folder_files(folder: Path) -> dict[str, Content]:
    """For a plain copy of a folder. Its checkpoints go whole; a run's data, trackers and loose state stay."""
    is_run = holds_model(folder) or bool(list_checkpoints(folder))
    files: dict[str, Content] = {
        name: folder / name
        for name in files_under(folder)
        if not (NEVER.fullmatch(name) or TRAINING_STATE.fullmatch(name) or (is_run and RUNS_OWN.fullmatch(name)))
        and PurePosixPath(name).name != names.ARGUMENTS_FILE
    }
    for manifest in folder.glob(f"*/{names.MANIFEST_FILE}"):
        if not NEVER.fullmatch(manifest.parent.name):
            if fault := Saved.at(manifest.parent).fault(hashes=False):
                raise InputError(f"{manifest.parent} is damaged: {fault}. Delete it, or move it out of the folder.")
            files |= checkpoint_files(manifest.parent, manifest.parent.name)
    return files


def run_files(run: Path) -> dict[str, Content]:
    """What a run's folder adds to the repo's root. Read now, since the run goes on writing them."""
    beside = [path.name for path in run.iterdir() if BESIDE_A_MODEL.fullmatch(path.name)]
    chosen = [names.LOG_FILE, names.LOSS_CURVE, *beside]
    return {name: (run / name).read_bytes() for name in chosen if (run / name).is_file()}


def ignore_rules(folder: Path) -> GitIgnoreSpec:
    """git skips a line that it cannot read, but here that would publish what the line was meant to keep back."""
    path = folder / ".gitignore"
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
    for number, line in enumerate(lines, start=1):
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error) as error:
            raise InputError(f"{path}, line {number}: {line!r} is not a valid pattern. Folders end with /.") from error
    return GitIgnoreSpec.from_lines(lines)


def without_private(files: Mapping[str, Content], folder: Path, tokens: Collection[str]) -> dict[str, Content]:
    """Leaves out what the folder's .gitignore names, and any file with a token in it."""
    ignored = ignore_rules(folder)
    kept = {name: content for name, content in files.items() if not ignored.match_file(name)}
    for name in files.keys() - kept.keys():
        place = name.partition("/")[0]
        if THE_MODEL.fullmatch(name) or f"{place}/{names.STATE_FILE}" in files:
            logger.warning("%s keeps %s out of the push, which will not load without it.", folder / ".gitignore", name)
    for name in [name for name, content in kept.items() if _holds_token(content, tokens)]:
        logger.warning("%s has a token in it, and is not pushed.", name)
        del kept[name]
    return kept


def _is_a_models(folder: Path, name: str) -> bool:
    place, _, base_name = name.rpartition("/")
    if place and (place.startswith("checkpoint-") or not (folder / place / names.ADAPTER_CONFIG).is_file()):
        return name == names.LOSS_CURVE or place == "additional_chat_templates"
    return bool(name == names.LOG_FILE or THE_MODEL.fullmatch(base_name) or BESIDE_A_MODEL.fullmatch(base_name))


def _holds_token(content: Content, tokens: Collection[str]) -> bool:
    def search(body: bytes | mmap.mmap) -> bool:
        return any(body.find(token.encode()) >= 0 for token in tokens) or LOOKS_LIKE_A_TOKEN.search(body) is not None

    if isinstance(content, bytes):
        return search(content)
    size = content.stat().st_size
    if not size or (content.suffix in TENSOR_SUFFIXES and size > SMALL_TENSOR_FILE):
        return False
    with content.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as body:
        return search(body)
