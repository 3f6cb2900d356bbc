"""Turning a run's checkpoints and models into queued pushes, by each repo's `--push_hub_strategy`."""

import json
import logging
import shlex
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ftswift.publishing import file_selection
from ftswift.publishing.model_card import CardDetails, ModelCardData, render_card, write_card
from ftswift.publishing.privacy import strip_local_paths, warn_if_prompt_is_public
from ftswift.publishing.targets import refuse_moving_tag, refuse_other_runs
from ftswift.storage.checkpoint_list import SavedCheckpoint, best_checkpoint_name
from ftswift.storage.file_names import (
    ADAPTER_CONFIG,
    LAST_CHECKPOINT,
    LOSS_CURVE,
    MODEL_SHARDS,
    QUEUE_FOLDER,
    RUN_ID_FILE,
)
from ftswift.storage.lookup import Checkpoint, is_sharded
from ftswift.storage.manifest import HASH
from ftswift.storage.run_record import RunRecord
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import FtswiftError, InputError
from ftswift.utils.hubs import translate_hub_errors
from ftswift.utils.json_files import read_json
from ftswift.utils.secrets import known_tokens
from ftswift_hub import Repo, open_hub
from ftswift_hub.base import list_relative_files
from ftswift_hub.readme import README, is_replaceable
from ftswift_hub.upload_queue import Content, Target, UploadQueue
from ftswift_hub.upload_worker import UploadWorker, take_tag_errors, wait_for_uploads

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelToPush:
    """The model that a push puts at a repo's root."""

    folder: Path
    listed: Sequence[str] | None = None
    """Its files, when the folder holds others too."""
    trained: Path | None = None
    """The checkpoint that it was merged from."""
    state: Mapping[str, Any] | None = None
    consolidated: Path | None = None
    """The same model as plain safetensors, if `folder` is a sharded checkpoint."""


@dataclass
class Publisher:
    """Queues a folder's pushes to its target repos, and runs one upload worker for each.

    Nothing is written until `start`, so that a refused run leaves no folder.
    """

    folder: Path
    targets: Sequence[Target]
    timeout: float
    temp_queue_dir: Path | None = None
    """A temporary place for the queue, for a folder that is not a run's."""
    details: CardDetails = field(default_factory=CardDetails)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        file_selection.ignore_rules(self.folder)
        with translate_hub_errors():
            self._tokens = {target.repo.hub: open_hub(target.repo.hub).token for target in self.targets}
        self._workers: list[UploadWorker] = []
        self._queued_roots: dict[UploadWorker, Path] = {}
        self._warned: set[Repo] = set()
        self._is_claimed = False

    def claim_repos(self, *, resumes: bool, run: str | None = None) -> None:
        """Refuses, before training, a repo that holds another run and that the user did not name.

        `run` is the id of a resumed run.
        """
        if self._is_claimed:
            return
        file_selection.refuse_ignoring_all_weights(self.folder)
        queue_dir, our_run_ids = self.folder / QUEUE_FOLDER, []
        if resumes:
            our_run_ids = [run or self._folder_run_id()]
            # An earlier release left no id in a repo, but its queue tells where it pushed.
            delivered_to = [
                each for each in UploadQueue.list_in(queue_dir) if each.target.named and each.status().get("delivered")
            ]
            self.targets = [
                replace(target, named=True) if any(each.is_for(target.repo) for each in delivered_to) else target
                for target in self.targets
            ]
        refuse_other_runs(self.targets, our_run_ids)
        if not resumes:
            (queue_dir / RUN_ID_FILE).unlink(missing_ok=True)
        self._is_claimed = True

    def start(self) -> None:
        """Opens the upload queues, and starts sending what an earlier process left in them."""
        if not self._workers:
            queue_dir = self.temp_queue_dir or self.folder / QUEUE_FOLDER
            with translate_hub_errors():
                upload_queues = [UploadQueue.open(queue_dir, target) for target in self.targets]
            self._workers = [
                UploadWorker(each, self._tokens[each.target.repo.hub], self.timeout) for each in upload_queues
            ]
            if self._is_claimed:  # at step 0, while the user can still stop the run
                self._warn_of_public_prompt(Checkpoint(self.folder, RunRecord.read(self.folder)).system)
        for worker in self._workers:
            if worker.upload_queue.pending():
                worker.start()

    def push_checkpoint(
        self, latest: Path, *, final: bool = False, best_is_final: bool = False, tagged: bool = False
    ) -> None:
        """Queues what each repo's strategy wants after the save of `latest`.

        `best_is_final` says that the run ends with its best weights, not its last. A `tagged` push gets its
        target's tag, if that has one.
        """
        self.start()
        best, pushes = _best_checkpoint_path(latest), defaultdict(list)
        for worker in self._workers:
            strategy = worker.upload_queue.target.strategy
            root = best if best and (strategy == "push_best" or (strategy == "end" and best_is_final)) else latest
            has_changed = strategy != "end" and (root == latest or self._queued_roots.get(worker) != root)
            if final or has_changed:
                place = {"checkpoint": LAST_CHECKPOINT, "all_checkpoints": latest.name}.get(strategy or "")
                pushes[root].append((worker, {place: latest} if place else {}))
        for root, workers in pushes.items():
            if final or root != latest:  # else it was hashed a moment ago
                _require_intact(root)
            message = f"Step {SavedCheckpoint.from_folder(root).step}" + (", the best" if root == best else "")
            with self._consolidated(ModelToPush(folder=root)) as model:
                for worker, checkpoints in workers:
                    self._add(worker, model, message, checkpoints, tagged=tagged)
                    self._queued_roots[worker] = root

    def push_result(self, latest: Path, *, best_is_final: bool) -> None:
        """Queues the final push of a run that has ended, and waits for it."""
        try:
            self.push_checkpoint(latest, final=True, best_is_final=best_is_final, tagged=True)
        except FtswiftError:
            self.stop_and_warn()
            raise
        self.wait()

    def push_model(self, model: ModelToPush, message: str, *, tagged: bool = True) -> None:
        """Queues a model for every repo's root."""
        self.start()
        self._queued_roots.clear()
        with self._consolidated(model) as model:
            for worker in self._workers:
                self._add(worker, model, message, {}, tagged=tagged)

    def urls(self) -> list[str]:
        """Returns each repo's web address."""
        targets = [worker.upload_queue.target for worker in self._workers] or self.targets
        return [open_hub(target.repo.hub).url(target.repo) for target in targets]

    def results(self) -> list[dict[str, Any]]:
        """Returns each repo with its `url`, and the `commit` and `tag` of the last push that has arrived there."""
        results = []
        for worker in self._workers:
            repo, status = worker.upload_queue.target.repo, worker.upload_queue.status()
            url = open_hub(repo.hub).url(repo)
            results.append({"repo": str(repo), "url": url, "commit": status.get("commit"), "tag": status.get("tag")})
        return results

    def wait(self) -> None:
        """Waits until the queues are empty.

        Raises, with the command that finishes them, if a push is refused or stalls.
        """
        self.start()
        try:
            failures = wait_for_uploads(self._workers)
        except KeyboardInterrupt:
            self.stop_and_warn()
            raise
        if failures:
            raise FtswiftError(f"{'; '.join(failures)}. Nothing local is lost. To finish: {self._finishing_command()}")
        if untagged := take_tag_errors(self._workers):
            raise FtswiftError(f"{'. '.join(untagged)}.")

    def stop(self) -> None:
        """Stops the upload workers. Undelivered pushes stay queued."""
        for worker in self._workers:
            worker.stop()

    def stop_and_warn(self) -> None:
        """Stops without waiting, and warns if pushes are still queued."""
        self.stop()
        if any(worker.upload_queue.pending() for worker in self._workers):
            logger.warning("Not every push has arrived. To finish: %s", self._finishing_command())

    def _finishing_command(self) -> str:
        words = ["ftswift", "hub", "push", str(self.folder)]
        if self.temp_queue_dir:
            words += [str(target.repo) for target in self.targets]
            if (private := self.targets[0].private) is not None:
                words += ["--hub_private_repo", str(private).lower()]
            if tag := self.targets[0].tag:
                words += ["--hub_tag", tag.name, *["--overwrite_hub_tag"] * tag.overwrite]
        return shlex.join(words)

    @contextmanager
    def _consolidated(self, model: ModelToPush) -> Iterator[ModelToPush]:
        """A repo's root never holds shards. The queues link to the plain files, and so outlast this copy."""
        if not is_sharded(model.folder):
            yield model
            return
        from ftswift.models.consolidation import plain_model  # only this needs torch

        with plain_model(model.folder, (self.temp_queue_dir or self.folder / QUEUE_FOLDER) / "consolidated") as folder:
            yield replace(model, consolidated=folder, listed=list_relative_files(folder))

    def _add(
        self, worker: UploadWorker, model: ModelToPush, message: str, checkpoints: Mapping[str, Path], *, tagged: bool
    ) -> None:
        tag = self.targets[self._workers.index(worker)].tag if tagged else None
        target = replace(worker.upload_queue.target, tag=tag)
        files = self._root_files(model, target, writes_card=worker is self._workers[0])
        for place, checkpoint in checkpoints.items():
            files |= file_selection.checkpoint_files(checkpoint, place)
        files = file_selection.drop_private_files(files, self.folder, known_tokens(self._tokens.values()))
        if not any(file_selection.WEIGHTS.fullmatch(name) for name in files):
            raise InputError(f"{model.folder} has no weights to push. Name a checkpoint, or a saved model's folder.")
        if not self._is_claimed:  # a run's tag was checked before it trained, and its result is worth pushing anyway
            refuse_moving_tag(target, self._tokens[target.repo.hub], files)
        trained = Checkpoint(model.trained or model.folder, RunRecord.read(model.trained or model.folder))
        self._warn_of_public_prompt(trained.system)
        worker.upload_queue.add(
            files,
            message,
            places=("", *checkpoints),
            durable=self.temp_queue_dir is None or model.consolidated is not None,
            run=(trained.record and trained.record.run_id) or self._folder_run_id(),
            digests=_weights_digests(files, {"": model.consolidated or model.folder, **checkpoints}),
            tag=tag,
        )
        worker.start()

    def _warn_of_public_prompt(self, system: str | None) -> None:
        for target in self.targets:
            if target.repo not in self._warned and warn_if_prompt_is_public(target, system):
                self._warned.add(target.repo)

    def _folder_run_id(self) -> str:
        """Returns an id for a run that has no record, as in a user's own Trainer."""
        if self.temp_queue_dir and all(target.named for target in self.targets):
            return ""  # a new id at every push would make a commit of each
        path = (self.temp_queue_dir or self.folder / QUEUE_FOLDER) / RUN_ID_FILE
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text_atomically(path, uuid.uuid4().hex)
        return path.read_text("utf-8")

    def _root_files(self, model: ModelToPush, target: Target, *, writes_card: bool) -> dict[str, Content]:
        own = file_selection.model_files(model.consolidated or model.folder, model.listed)
        files = own if self.temp_queue_dir else file_selection.run_files(self.folder) | own
        card_data = ModelCardData.from_folders(model.folder, model.trained or model.folder, model.state, self.settings)
        repo = replace(target.repo, revision=target.tag.name) if target.tag else target.repo
        card = render_card(card_data, repo, self.details, has_curve=LOSS_CURVE in files)
        if writes_card and not self.temp_queue_dir:
            write_card(self.folder, card)
        readmes = [path.read_bytes() for path in (self.folder / README, model.folder / README) if path.is_file()]
        files[README] = next((readme for readme in readmes if not is_replaceable(readme)), card.encode())
        if card_data.is_adapter and card_data.base and card_data.base.hub == "ms":
            # On disk it names the base's folder in the cache, for stock PEFT, and that means nothing elsewhere.
            name = (
                card_data.base.repo_id if target.repo.hub == "ms" else f"./{card_data.base.repo_id.rpartition('/')[2]}"
            )
            config = read_json(model.folder / ADAPTER_CONFIG) | {"base_model_name_or_path": name}
            files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode() + b"\n"
        return strip_local_paths(files)


def _best_checkpoint_path(latest: Path) -> Path | None:
    """Returns where the run's best checkpoint should be. Of one that a resume found unusable, only the step is left."""
    state = (saved := SavedCheckpoint.from_folder(latest)).try_read_state() or {}
    step = state.get("best_global_step") if saved.manifest else None
    name = best_checkpoint_name(state) or (step and f"checkpoint-{step}")
    return latest.parent / name if name else None


def _require_intact(checkpoint: Path) -> None:
    """Raises if the weights are damaged. Pushing other weights instead would replace what may be the only good copy."""
    damage = (
        SavedCheckpoint.from_folder(checkpoint).find_damage(only_weights=True) if checkpoint.is_dir() else "it is gone"
    )
    if damage:
        raise FtswiftError(
            f"{checkpoint} is damaged, and was not pushed: {damage}. Push another checkpoint by name: "
            "ftswift hub push CHECKPOINT REPO"
        )


def _weights_digests(files: Mapping[str, Content], folders: Mapping[str, Path]) -> dict[str, str]:
    """Returns the manifests' hashes of the weights, by their path in the repo."""
    listed = {
        str(PurePosixPath(place, name)): entry[HASH]
        for place, folder in folders.items()
        if (manifest := SavedCheckpoint.from_folder(folder).manifest)
        for name, entry in manifest.files.items()
    }
    return {
        name: digest
        for name, digest in listed.items()
        if name in files and (file_selection.WEIGHTS.fullmatch(name) or f"{MODEL_SHARDS}/" in name)
    }
