"""Turning a run's checkpoints and models into pushes, by each repo's strategy."""

import json
import logging
import shlex
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ftswift.publishing import file_selection
from ftswift.publishing.model_card import CardDetails, ModelCardData, render_card, write_card
from ftswift.publishing.privacy import strip_local_paths, warn_if_prompt_is_public
from ftswift.publishing.targets import refuse_other_runs
from ftswift.storage.checkpoint_list import SavedCheckpoint, best_checkpoint_name
from ftswift.storage.file_names import ADAPTER_CONFIG, LAST_CHECKPOINT, LOSS_CURVE, QUEUE_FOLDER, RUN_ID_FILE
from ftswift.storage.lookup import Checkpoint
from ftswift.storage.manifest import HASH
from ftswift.storage.run_record import RunRecord
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import FtswiftError, InputError
from ftswift.utils.hubs import translate_hub_errors
from ftswift.utils.json_files import read_json
from ftswift.utils.secrets import known_tokens
from ftswift_hub import Repo, open_hub
from ftswift_hub.readme import README, is_replaceable
from ftswift_hub.upload_queue import Content, Target, UploadQueue
from ftswift_hub.upload_worker import UploadWorker, deliver

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelToPush:
    """What goes at a repo's root."""

    folder: Path
    listed: Sequence[str] | None = None
    """Its files, when the folder holds others too."""
    trained: Path | None = None
    """The checkpoint that it was merged from."""
    state: Mapping[str, Any] | None = None


@dataclass
class Publisher:
    """Nothing is written until `start`, so that a refused run leaves no folder."""

    folder: Path
    targets: Sequence[Target]
    timeout: float
    elsewhere: Path | None = None
    """A temporary place for the queue, for a folder that is not a run's."""
    details: CardDetails = field(default_factory=CardDetails)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        file_selection.ignore_rules(self.folder)
        with translate_hub_errors():
            self._tokens = {target.repo.hub: open_hub(target.repo.hub).token for target in self.targets}
        self._couriers: list[UploadWorker] = []
        self._queued_roots: dict[UploadWorker, Path] = {}
        self._announced: set[Repo] = set()
        self._is_claimed = False

    def claim_repos(self, *, resumes: bool, run: str | None = None) -> None:
        """Before training: refuses a repo that holds another run and was not named. `run` is a resumed record's id."""
        if self._is_claimed:
            return
        file_selection.refuse_ignoring_all_weights(self.folder)
        queue, ours = self.folder / QUEUE_FOLDER, []
        if resumes:
            ours = [run or self._folders_run()]
            # An earlier release left no id in a repo, but its queue tells where it pushed.
            served = [box for box in UploadQueue.all_in(queue) if box.target.named and box.news().get("delivered")]
            self.targets = [
                replace(target, named=True) if any(box.serves(target.repo) for box in served) else target
                for target in self.targets
            ]
        refuse_other_runs(self.targets, ours)
        if not resumes:
            (queue / RUN_ID_FILE).unlink(missing_ok=True)
        self._is_claimed = True

    def start(self) -> None:
        """Also goes on with what an earlier process left in the queue."""
        if not self._couriers:
            queue = self.elsewhere or self.folder / QUEUE_FOLDER
            with translate_hub_errors():
                outboxes = [UploadQueue.open(queue, target) for target in self.targets]
            self._couriers = [UploadWorker(box, self._tokens[box.target.repo.hub], self.timeout) for box in outboxes]
            if self._is_claimed:  # at step 0, while the user can still stop the run
                self._announce(Checkpoint(self.folder, RunRecord.read(self.folder)).system)
        for courier in self._couriers:
            if courier.outbox.pending():
                courier.start()

    def push_checkpoint(self, latest: Path, *, final: bool = False, best_is_final: bool = False) -> None:
        """`best_is_final` says that the run ends with its best weights, not its last."""
        self.start()
        best = _best_beside(latest)
        for courier in self._couriers:
            strategy = courier.outbox.target.strategy
            root = best if best and (strategy == "push_best" or (strategy == "end" and best_is_final)) else latest
            has_news = strategy != "end" and (root == latest or self._queued_roots.get(courier) != root)
            if final or has_news:
                if final or root != latest:  # else it was hashed a moment ago
                    _require_whole(root)
                place = {"checkpoint": LAST_CHECKPOINT, "all_checkpoints": latest.name}.get(strategy or "")
                message = f"Step {SavedCheckpoint.from_folder(root).step}" + (", the best" if root == best else "")
                self._add(courier, ModelToPush(folder=root), message, {place: latest} if place else {})
                self._queued_roots[courier] = root

    def push_result(self, latest: Path, *, best_is_final: bool) -> None:
        """Pushes a run that has ended, and waits."""
        try:
            self.push_checkpoint(latest, final=True, best_is_final=best_is_final)
        except FtswiftError:
            self.stop_and_warn()
            raise
        self.wait()

    def push_model(self, model: ModelToPush, message: str, checkpoints: Mapping[str, Path] | None = None) -> None:
        self.start()
        self._queued_roots.clear()
        for courier in self._couriers:
            self._add(courier, model, message, checkpoints or {})

    def urls(self) -> list[str]:
        targets = [courier.outbox.target for courier in self._couriers] or self.targets
        return [open_hub(target.repo.hub).url(target.repo) for target in targets]

    def wait(self) -> None:
        self.start()
        try:
            failures = deliver(self._couriers)
        except KeyboardInterrupt:
            self.stop_and_warn()
            raise
        if failures:
            raise FtswiftError(f"{'; '.join(failures)}. Nothing local is lost. To finish: {self._finishing_command()}")

    def stop(self) -> None:
        for courier in self._couriers:
            courier.stop()

    def stop_and_warn(self) -> None:
        """Stops without waiting, and says what is left."""
        self.stop()
        if any(courier.outbox.pending() for courier in self._couriers):
            logger.warning("Not every push has arrived. To finish: %s", self._finishing_command())

    def _finishing_command(self) -> str:
        words = ["ftswift", "hub", "push", str(self.folder)]
        if self.elsewhere:
            words += [str(target.repo) for target in self.targets]
            if (private := self.targets[0].private) is not None:
                words += ["--hub_private_repo", str(private).lower()]
        return shlex.join(words)

    def _add(self, courier: UploadWorker, model: ModelToPush, message: str, checkpoints: Mapping[str, Path]) -> None:
        files = self._root_files(model, courier.outbox.target, writes_card=courier is self._couriers[0])
        for place, checkpoint in checkpoints.items():
            files |= file_selection.checkpoint_files(checkpoint, place)
        files = file_selection.drop_private_files(files, self.folder, known_tokens(self._tokens.values()))
        if not any(file_selection.WEIGHTS.fullmatch(name) for name in files):
            raise InputError(f"{model.folder} has no weights to push. Name a checkpoint, or a saved model's folder.")
        trained = Checkpoint(model.trained or model.folder, RunRecord.read(model.trained or model.folder))
        self._announce(trained.system)
        courier.outbox.add(
            files,
            message,
            places=("", *checkpoints),
            lasting=self.elsewhere is None,
            run=(trained.record and trained.record.run_id) or self._folders_run(),
            digests=_weights_digests(files, {"": model.folder, **checkpoints}),
        )
        courier.start()

    def _announce(self, system: str | None) -> None:
        for target in self.targets:
            if target.repo not in self._announced and warn_if_prompt_is_public(target, system):
                self._announced.add(target.repo)

    def _folders_run(self) -> str:
        """The id of a run that has no record, as in a user's own Trainer."""
        if self.elsewhere and all(target.named for target in self.targets):
            return ""  # a new id at every push would make a commit of each
        path = (self.elsewhere or self.folder / QUEUE_FOLDER) / RUN_ID_FILE
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text_atomically(path, uuid.uuid4().hex)
        return path.read_text("utf-8")

    def _root_files(self, model: ModelToPush, target: Target, *, writes_card: bool) -> dict[str, Content]:
        own = file_selection.model_files(model.folder, model.listed)
        files = own if self.elsewhere else file_selection.run_files(self.folder) | own
        facts = ModelCardData.from_folders(model.folder, model.trained or model.folder, model.state, self.settings)
        card = render_card(facts, target.repo, self.details, has_curve=LOSS_CURVE in files)
        if writes_card and not self.elsewhere:
            write_card(self.folder, card)
        readmes = [path.read_bytes() for path in (self.folder / README, model.folder / README) if path.is_file()]
        files[README] = next((readme for readme in readmes if not is_replaceable(readme)), card.encode())
        if facts.is_adapter and facts.base and facts.base.hub == "ms":
            # On disk it names the base's folder in the cache, for stock PEFT, and that means nothing elsewhere.
            name = facts.base.repo_id if target.repo.hub == "ms" else f"./{facts.base.repo_id.rpartition('/')[2]}"
            config = read_json(model.folder / ADAPTER_CONFIG) | {"base_model_name_or_path": name}
            files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode() + b"\n"
        return strip_local_paths(files)


def _best_beside(latest: Path) -> Path | None:
    """Where the run's best checkpoint should be. One that a resume found unusable has only its step left."""
    state = (saved := SavedCheckpoint.from_folder(latest)).try_read_state() or {}
    step = state.get("best_global_step") if saved.manifest else None
    name = best_checkpoint_name(state) or (step and f"checkpoint-{step}")
    return latest.parent / name if name else None


def _require_whole(checkpoint: Path) -> None:
    """Another in its place would replace, on the hub, what may be the only good copy."""
    fault = (
        SavedCheckpoint.from_folder(checkpoint).find_damage(only_weights=True) if checkpoint.is_dir() else "it is gone"
    )
    if fault:
        raise FtswiftError(
            f"{checkpoint} is damaged, and was not pushed: {fault}. Push another checkpoint by name: "
            "ftswift hub push CHECKPOINT REPO"
        )


def _weights_digests(files: Mapping[str, Content], folders: Mapping[str, Path]) -> dict[str, str]:
    """By the name in the repo, as the manifests have them."""
    listed = {
        str(PurePosixPath(place, name)): entry[HASH]
        for place, folder in folders.items()
        if (manifest := SavedCheckpoint.from_folder(folder).manifest)
        for name, entry in manifest.files.items()
    }
    return {name: digest for name, digest in listed.items() if name in files and file_selection.WEIGHTS.fullmatch(name)}
