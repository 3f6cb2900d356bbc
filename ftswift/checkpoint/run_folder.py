"""Choosing and locking a run's folder. Nothing in it is changed until every check has passed."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ftswift.arguments.saving import SaveOptions
from ftswift.checkpoint.resume.resume_point import AUTO, ResumePoint, choose_resume_point
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.storage.checkpoint_links import LINK_NAMES, is_checkpoint_link
from ftswift.storage.checkpoint_list import is_run_folder, list_checkpoints
from ftswift.storage.file_names import (
    BASELINE_FOLDER,
    CHECKPOINT_NAME,
    COMPLETIONS_FILE,
    CONFUSIONS_FILE,
    FINAL_MODEL,
    LOG_FILE,
    LOSS_CURVE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    QUEUE_FOLDER,
    RECORD_FILE,
    RESULTS_FOLDER,
    ROWS_FOLDER,
    SKIPPED_FILE,
    VAL_DATASET_FILE,
    VLLM_FOLDER,
)
from ftswift.storage.lookup import contains_model
from ftswift.storage.manifest import Manifest
from ftswift.storage.run_record import has_validation_rows
from ftswift.utils.disk_space import folder_size
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json
from ftswift.utils.paths import require_writable_folder
from ftswift_backends.ranks import Ranks

LOG_NAME, LOG_START = re.compile(rf"{re.escape(LOG_FILE)}(\.\d+)?"), b'{"global_step"'
RESULT_NAME = re.compile(
    rf"chkpt_\d+(-\d+)?/({BASELINE_FOLDER}/)?"
    rf"({PREDICTIONS_FILE}|{METRICS_FILE}|{CONFUSIONS_FILE}|(fixed|broken)\.jsonl|(grounding|trajectory_\d\w*)\.png)"
)


@dataclass(frozen=True)
class RunFolder:
    """A run's open folder: its checkpoint store, the checkpoint to resume, and what `--overwrite_output_dir` will
    remove.
    """

    store: CheckpointStore
    resumes_from: ResumePoint | None
    replaced: tuple[Path, ...] = ()

    @property
    def path(self) -> Path:
        """Returns the folder's path."""
        return self.store.run_dir

    @property
    def replaced_bytes(self) -> int:
        """Returns the disk space that `remove_replaced` will free."""
        return sum(folder_size(entry) for entry in self.replaced if entry.is_dir() and not entry.is_symlink())

    def remove_replaced(self) -> None:
        """Deletes the run that `--overwrite_output_dir` replaces.

        Its files are listed again, since the model may have taken minutes to load.
        """
        for entry in _run_entries(self.path) if self.replaced else ():
            if entry.is_dir():
                self.store.remove(entry)
                continue
            entry.unlink()
            for folder in entry.relative_to(self.path).parents[:-1]:
                if not any((self.path / folder).iterdir()) and not (self.path / folder).is_symlink():
                    (self.path / folder).rmdir()


@contextmanager
def open_run_folder(
    options: SaveOptions, model: str, inputs: Iterable[Path], ranks: Ranks, *, only_model: bool
) -> Iterator[RunFolder]:
    """Chooses, locks and checks the run's folder, on all ranks together.

    The main process's folder holds the run; another machine's holds only what it receives to resume.
    """
    path = ranks.on_main_process(lambda: choose_run_folder(options, model, only_model=only_model))
    with ExitStack() as stack:
        with ranks.together():
            if ranks.is_main_process:
                store = CheckpointStore(path)
                stack.enter_context(store.open())
                folder = inspect_run_folder(store, options, inputs, only_model=only_model)
            else:
                own = Path(options.output_dir or path)
                own = own / path.name if options.output_dir and options.add_version else own
                folder = RunFolder(CheckpointStore(require_writable_folder(own, "--output_dir")), None)
        starts_afresh = folder.resumes_from is None or folder.resumes_from.only_model
        if options.resume_from_checkpoint == AUTO and ranks.broadcast(starts_afresh):
            _reject_run_on_other_machine(folder.path, ranks)
        yield folder


def choose_run_folder(options: SaveOptions, model: str, *, only_model: bool) -> Path:
    """Returns `--output_dir`, else the folder of the run to resume, else a new `output/<model>/v<N>-<time>`.

    With `--add_version`, `--output_dir` stands for `output/<model>`.
    """
    if options.output_dir is not None and not options.add_version:
        return require_writable_folder(options.output_dir, "--output_dir")
    request, usual = (
        options.resume_from_checkpoint,
        Path("output", Path(model.rpartition(":")[2]).resolve().name or "model"),
    )
    parent = require_writable_folder(options.output_dir, "--output_dir") if options.output_dir else usual
    versions = {(int(match[1]), run) for run in parent.glob("v*") if (match := re.match(r"v(\d+)-", run.name))}
    newest, path = max(versions, default=(-1, None))
    if request != AUTO or path is None:
        path = parent / f"v{newest + 1}-{datetime.now():%Y%m%d-%H%M%S}"
    if options.add_version is False:
        path = parent
    if request and request != AUTO and not only_model and (named := Path(request).expanduser()).is_dir():
        if _checkpoint_folders(named):
            path = named
        elif CHECKPOINT_NAME.fullmatch(named.absolute().name):
            path = named.absolute().parent
    return require_writable_folder(path, "--output_dir")


def inspect_run_folder(
    store: CheckpointStore, options: SaveOptions, inputs: Iterable[Path], *, only_model: bool
) -> RunFolder:
    """Finds the checkpoint to resume or the run to overwrite, and refuses a folder that holds another run.

    `inputs` are the files and folders that the run reads, which it must not delete.
    """
    path, request = store.run_dir, options.resume_from_checkpoint
    point = choose_resume_point(request, store, only_model=only_model) if request else None
    if point and options.overwrite_output_dir:
        inputs = [point.folder, *inputs]
    elif point and point.folder.absolute().parent.resolve() == path.resolve():
        return RunFolder(store, point)
    if contains_model(path):
        raise InputError(f"--output_dir {path} holds a model's config, which would hide the run; choose another.")
    if not is_run_folder(path):
        if (path / VAL_DATASET_FILE).exists():
            raise InputError(f"{path / VAL_DATASET_FILE} has a name that runs use; choose another --output_dir.")
        return RunFolder(store, point)
    if request == AUTO:  # the run ended before its first save, so this is its parent or nothing
        return RunFolder(store, point)
    if point and not options.overwrite_output_dir:
        raise InputError(
            f"--output_dir {path} holds another run than the one to resume. Choose another folder, or continue "
            "that one with --resume_from_checkpoint auto."
        )
    if not options.overwrite_output_dir:
        raise InputError(
            f"--output_dir {path} already holds a run. Choose another folder, continue it with "
            "--resume_from_checkpoint auto, or replace it with --overwrite_output_dir."
        )
    if unreadable := next((saved.unreadable for saved in list_checkpoints(path) if saved.unreadable), None):
        raise unreadable
    replaced = _run_entries(path)
    for name in (VAL_DATASET_FILE, LOG_FILE):
        if (path / name).exists() and path / name not in replaced:
            raise InputError(f"{path / name} has a name that runs use, and is not this run's; move it elsewhere.")
    for needed in inputs:
        if any(needed.resolve().is_relative_to(entry.resolve()) for entry in replaced):
            raise InputError(f"--overwrite_output_dir would delete {needed}, which this run reads; copy it elsewhere.")
    return RunFolder(store, point, replaced)


def _reject_run_on_other_machine(path: Path, ranks: Ranks) -> None:
    """Refuses checkpoints on another machine than the first: after a scheduler renumbers them, `auto` would start again
    in silence.
    """
    for rank, has_checkpoints in enumerate(
        ranks.all_gather(not ranks.is_main_process and bool(list_checkpoints(path)))
    ):
        if has_checkpoints:
            raise InputError(
                f"The run's checkpoints are on the machine of rank {rank}, and rank 0 has none. Give that machine "
                "NODE_RANK=0, or copy its --output_dir to the first."
            )


def _checkpoint_folders(path: Path) -> list[Path]:
    return [entry for entry in path.glob("checkpoint-*") if CHECKPOINT_NAME.fullmatch(entry.name)]


def _run_entries(path: Path) -> tuple[Path, ...]:
    """Lists what a run and `eval` wrote.

    The record comes last, so that a deletion that was cut short can be repeated.
    """
    checkpoints = [saved.folder for saved in list_checkpoints(path)]
    named = [path / name for name in (SKIPPED_FILE, LOSS_CURVE, QUEUE_FOLDER, VLLM_FOLDER)]
    named += [path / FINAL_MODEL] * (Manifest.read_if_intact(path / FINAL_MODEL) is not None)
    records = [_recorded_flags(folder) for folder in (path, *checkpoints)]
    named += [path / VAL_DATASET_FILE] * any(map(has_validation_rows, records))
    named += [path / COMPLETIONS_FILE] * any(flags.get("log_completions") for flags in records)
    has_links = any(flags.get("create_checkpoint_symlink") for flags in records)
    return (
        *(path / name for name in LINK_NAMES if has_links and is_checkpoint_link(path / name)),
        *filter(Path.exists, named),
        *(log for log in path.glob(f"{LOG_FILE}*") if LOG_NAME.fullmatch(log.name) and _is_run_log(log)),
        *(
            file
            for file in path.glob(f"{RESULTS_FOLDER}/*/**/*")
            if RESULT_NAME.fullmatch(file.relative_to(path / RESULTS_FOLDER).as_posix())
        ),
        *path.glob("runs/*/events.out.tfevents.*"),
        *path.glob(f"{ROWS_FOLDER}/*"),
        *checkpoints,
        *filter(Path.exists, [path / RECORD_FILE]),
    )


def _recorded_flags(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / RECORD_FILE)
    except InputError:
        return {}  # nothing shows that a file is the run's


def _is_run_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(LOG_START)) in (LOG_START, b"")
