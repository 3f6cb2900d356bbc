"""Choosing which local files a push uploads, and which must never leave the machine."""

import logging
import mmap
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

from ftswift.models.remote_code import find_remote_code_files
from ftswift.publishing.privacy import strip_local_paths
from ftswift.storage import file_names
from ftswift.storage.checkpoint_list import SavedCheckpoint, contains_run
from ftswift.storage.file_names import TRAINING_STATE
from ftswift.storage.holds import hold_run
from ftswift.storage.lookup import contains_model
from ftswift.utils.errors import InputError
from ftswift.utils.secrets import LOOKS_LIKE_A_TOKEN
from ftswift_hub.base import list_relative_files
from ftswift_hub.upload_queue import Content

logger = logging.getLogger(__name__)

NEVER_UPLOADED = re.compile(
    r".*\.(sagemaker-uploading|sagemaker-uploaded|lock)|(.*/)?(_ftswift|\.(?!gitattributes$)).*"
)
RUN_DATA = re.compile(
    rf"(runs|wandb|swanlog)/.*|.*predict.*|(?!{file_names.LOG_FILE}$).*\.(jsonl(\.\d+)?|csv|tsv|parquet|arrow|xlsx?)",
    re.I,
)
# MODEL_FILE and AUXILIARY_FILE list what may be uploaded, since anything else could be the user's data.
MODEL_FILE = re.compile(
    rf"{file_names.WEIGHTS_NAME.pattern}|(adapter_)?config\.json|.*\.gguf|Modelfile|{file_names.PROJECTOR_FILE}"
)
NEEDED_TO_LOAD = re.compile(
    rf"(adapter_|generation_)?config\.json|{file_names.WEIGHTS_NAME.pattern}"
    rf"|{file_names.TOKENIZER_FILE.pattern}|{file_names.PROCESSOR_FILE.pattern}"
)
AUXILIARY_FILE = re.compile(
    r"(generation_config|configuration|sft_args)\.json|README\.md|\.gitattributes|"
    + "|".join(kind.pattern for kind in (file_names.TOKENIZER_FILE, file_names.PROCESSOR_FILE, file_names.LICENCE_FILE))
)
WEIGHTS = re.compile(rf"(.*/)?({file_names.WEIGHTS_NAME.pattern}|.*\.gguf)")
TENSOR_SUFFIXES, SMALL_TENSOR_FILE = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".distcp"), 2**20


def checkpoint_files(checkpoint: Path, subfolder: str) -> dict[str, Content]:
    """Returns all that a resume needs, by its path under `subfolder` in the repo.

    Without a manifest, the pickled arguments are left out: they may hold a token.
    """
    manifest = SavedCheckpoint.from_folder(checkpoint).manifest
    listed = (
        [*manifest.files, file_names.MANIFEST_FILE]
        if manifest
        else set(list_relative_files(checkpoint)) - {file_names.ARGUMENTS_FILE}
    )
    return {
        f"{subfolder}/{name}": checkpoint / name for name in listed if manifest or not NEVER_UPLOADED.fullmatch(name)
    }


def model_files(folder: Path, listed: Iterable[str] | None = None) -> dict[str, Content]:
    """Returns a checkpoint's or a saved model's own files, without the training state."""
    manifest = SavedCheckpoint.from_folder(folder).manifest
    if not listed:
        code = find_remote_code_files(folder)
        listed = (
            manifest.files
            if manifest
            else [n for n in list_relative_files(folder) if n in code or _is_model_file(folder, n)]
        )
    return {
        name: folder / name
        for name in listed
        if not TRAINING_STATE.fullmatch(name) and not NEVER_UPLOADED.fullmatch(name)
    }


def report_left_out(folder: Path, sent: Collection[str]) -> None:
    """Logs the files in the folder that are not among those `sent`."""
    rest = [
        n
        for n in list_relative_files(folder)
        if not (n in sent or TRAINING_STATE.fullmatch(n) or NEVER_UPLOADED.fullmatch(n))
    ]
    if rest:
        logger.info(
            "Not part of the model, and not pushed: %s. ftswift hub sync --include sends any file.",
            join_first_names(rest),
        )


def join_first_names(files: Sequence[str]) -> str:
    """Joins the first five names, for a message."""
    return ", ".join(files[:5]) + ", ..." * (len(files) > 5)


def folder_files(folder: Path, held: ExitStack) -> dict[str, Content]:
    """Returns the files for a copy of a folder.

    Of each run in it, those are its checkpoints and what a push puts at a repo's root. A live run keeps those
    checkpoints until `held` closes.
    """
    files: dict[str, Content]
    if contains_run(folder):
        held.enter_context(hold_run(folder))
        files = strip_local_paths(model_files(folder))
        for entry in folder.iterdir():
            is_named = file_names.CHECKPOINT_NAME.fullmatch(entry.name) or entry.name == file_names.LAST_CHECKPOINT
            if is_named and (saved := SavedCheckpoint.from_folder(entry)).is_checkpoint:
                if damage := saved.find_damage():
                    raise InputError(f"{entry} is damaged: {damage}. Delete it, or move it out of the folder.")
                files |= checkpoint_files(entry, entry.name)
        return files
    files, is_model = {}, contains_model(folder)
    for entry in folder.iterdir():
        if entry.is_file():
            files[entry.name] = entry
        elif entry.is_dir() and not entry.is_symlink() and not NEVER_UPLOADED.fullmatch(entry.name):
            files |= {f"{entry.name}/{name}": content for name, content in folder_files(entry, held).items()}
    files = {
        name: content
        for name, content in files.items()
        if not (
            NEVER_UPLOADED.fullmatch(name) or TRAINING_STATE.fullmatch(name) or (is_model and RUN_DATA.fullmatch(name))
        )
    }
    return strip_local_paths(files) if is_model else files


def named_files(folder: Path, patterns: Iterable[str]) -> dict[str, Content]:
    """Returns the files that `--include` names, alone or by their folder."""
    present, files = [name for name in list_relative_files(folder) if not NEVER_UPLOADED.fullmatch(name)], set()
    for pattern in patterns:
        if not (found := [n for n in present if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern.rstrip('/')}/*")]):
            raise InputError(f"--include {pattern} matches no file that can be sent. Give a path from {folder}.")
        files.update(found)
    return {name: folder / name for name in files}


def run_files(run: Path) -> dict[str, Content]:
    """Returns what a run's folder adds to the repo's root.

    The files are read now, since the run goes on writing them.
    """
    beside = [path.name for path in run.iterdir() if AUXILIARY_FILE.fullmatch(path.name)]
    chosen = [file_names.LOG_FILE, file_names.LOSS_CURVE, *beside]
    return {name: (run / name).read_bytes() for name in chosen if (run / name).is_file()}


def ignore_rules(folder: Path) -> GitIgnoreSpec:
    """Parses the folder's `.gitignore`. git skips an invalid line, but here that would publish what the line was meant
    to keep back, so it is an error.
    """
    path = folder / ".gitignore"
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
    for number, line in enumerate(lines, start=1):
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error) as error:
            raise InputError(f"{path}, line {number}: {line!r} is not a valid pattern. Folders end with /.") from error
    return GitIgnoreSpec.from_lines(lines)


def refuse_ignoring_all_weights(folder: Path) -> None:
    """Raises if `.gitignore` would leave out the weights, before a run has saved any."""
    rules = ignore_rules(folder)
    if all(rules.match_file(name) for name in ("model.safetensors", file_names.ADAPTER_FILES[0])):
        raise InputError(f"{folder / '.gitignore'} names the weights, so no push could hold them. Remove that line.")


def drop_private_files(files: Mapping[str, Content], folder: Path, tokens: Collection[str]) -> dict[str, Content]:
    """Returns `files` without those that the folder's `.gitignore` names or that hold a token.

    Raises if the model would not load without one.
    """
    ignored = ignore_rules(folder)
    reasons = {name: f"{folder / '.gitignore'} names it" for name in files if ignored.match_file(name)}
    with_a_token = [name for name, content in files.items() if name not in reasons and _contains_token(content, tokens)]
    reasons |= dict.fromkeys(with_a_token, "it has a token in it")
    kept = {name: content for name, content in files.items() if name not in reasons}
    weights, subfolders = (
        [name for name in kept if WEIGHTS.fullmatch(name)],
        {name.rpartition("/")[0] for name in kept},
    )
    for name, reason in sorted(reasons.items()):
        subfolder, _, base_name = name.rpartition("/")
        is_model = any(
            f"{subfolder}/{config}".lstrip("/") in files for config in ("config.json", file_names.ADAPTER_CONFIG)
        )
        is_needed = NEEDED_TO_LOAD.fullmatch(base_name) or f"{subfolder}/{file_names.TRAINER_STATE_FILE}" in files
        if is_model and ((is_needed and subfolder in subfolders) or (WEIGHTS.fullmatch(name) and not weights)):
            raise InputError(f"{name} cannot be pushed, since {reason}, and the model would not load without it.")
    for name in with_a_token:
        logger.warning("%s has a token in it, and is not pushed.", name)
    return kept


def _is_model_file(folder: Path, name: str) -> bool:
    subfolder, _, base_name = name.rpartition("/")
    if subfolder and (
        subfolder.startswith(("checkpoint-", file_names.LAST_CHECKPOINT))
        or "/" in subfolder
        or not (folder / subfolder / file_names.ADAPTER_CONFIG).is_file()
    ):
        return name == file_names.LOSS_CURVE or (subfolder == "additional_chat_templates" and name.endswith(".jinja"))
    return bool(name == file_names.LOG_FILE or MODEL_FILE.fullmatch(base_name) or AUXILIARY_FILE.fullmatch(base_name))


def _contains_token(content: Content, tokens: Collection[str]) -> bool:
    def search(body: bytes | mmap.mmap) -> bool:
        return any(body.find(token.encode()) >= 0 for token in tokens) or LOOKS_LIKE_A_TOKEN.search(body) is not None

    if isinstance(content, bytes):
        return search(content)
    size = content.stat().st_size
    if not size or (content.suffix in TENSOR_SUFFIXES and size > SMALL_TENSOR_FILE):
        return False
    with content.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as body:
        return search(body)
