"""Turning a run's checkpoints and models into pushes, by each repo's strategy."""

import json
import logging
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftswift.checkpoint.catalog import Saved, best_name
from ftswift.checkpoint.names import ADAPTER_CONFIG, LAST_CHECKPOINT, LOSS_CURVE, QUEUE_FOLDER
from ftswift.checkpoint.record import read_json
from ftswift.errors import FtswiftError
from ftswift.hubs import explained
from ftswift.publishing import contents
from ftswift.publishing.card import CardDetails, ModelFacts, render_card, write_card
from ftswift_hub import open_hub
from ftswift_hub.courier import Courier, deliver
from ftswift_hub.outbox import Content, Outbox, Target
from ftswift_hub.readme import README, is_replaceable

logger = logging.getLogger(__name__)

TOKEN_VARIABLES = ("HF_TOKEN", "MODELSCOPE_API_TOKEN")


@dataclass(frozen=True, kw_only=True)
class Model:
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
        contents.ignore_rules(self.folder)
        with explained():
            self._tokens = {target.repo.hub: open_hub(target.repo.hub).token for target in self.targets}
        self._couriers: list[Courier] = []
        self._queued_roots: dict[Courier, Path] = {}

    def start(self) -> None:
        """Also goes on with what an earlier process left in the queue."""
        if not self._couriers:
            queue = self.elsewhere or self.folder / QUEUE_FOLDER
            with explained():
                outboxes = [Outbox.open(queue, target) for target in self.targets]
            self._couriers = [Courier(box, self._tokens[box.target.repo.hub], self.timeout) for box in outboxes]
        for courier in self._couriers:
            if courier.outbox.pending():
                courier.start()

    def push_checkpoint(self, latest: Path, *, final: bool = False, best_is_final: bool = False) -> None:
        """`best_is_final` says that the run ends with its best weights, not its last."""
        self.start()
        name = best_name(Saved.at(latest).readable_state() or {})
        best = latest.parent / name if name and (latest.parent / name).is_dir() else latest
        for courier in self._couriers:
            strategy = courier.outbox.target.strategy
            root = best if strategy == "push_best" or (strategy == "end" and best_is_final) else latest
            has_news = strategy != "end" and (root == latest or self._queued_roots.get(courier) != root)
            if final or has_news:
                place = {"checkpoint": LAST_CHECKPOINT, "all_checkpoints": latest.name}.get(strategy or "")
                message = f"Step {Saved.at(root).step}" + (", the best" if root == best and name else "")
                self._add(courier, Model(folder=root), message, {place: latest} if place else {})
                self._queued_roots[courier] = root

    def push_model(self, model: Model, message: str, checkpoints: Mapping[str, Path] | None = None) -> None:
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
            self.leave()
            raise
        if failures:
            raise FtswiftError(f"{'; '.join(failures)}. Nothing local is lost. To finish: {self._finishing_command()}")

    def stop(self) -> None:
        for courier in self._couriers:
            courier.stop()

    def leave(self) -> None:
        """Stops without waiting, and says what is left."""
        self.stop()
        if any(courier.outbox.pending() for courier in self._couriers):
            logger.warning("Not every push has arrived. To finish: %s", self._finishing_command())

    def _finishing_command(self) -> str:
        words = ["ftswift", "hub", "push", str(self.folder)]
        if self.elsewhere:
            words += [str(target.repo) for target in self.targets]
            words += ["--hub_private_repo"] * any(target.private for target in self.targets)
        return shlex.join(words)

    def _add(self, courier: Courier, model: Model, message: str, checkpoints: Mapping[str, Path]) -> None:
        files = self._root_files(model, courier.outbox.target, writes_card=courier is self._couriers[0])
        for place, checkpoint in checkpoints.items():
            files |= contents.checkpoint_files(checkpoint, place)
        files = contents.without_private(files, self.folder, known_tokens(self._tokens.values()))
        courier.outbox.add(files, message, places=("", *checkpoints), lasting=self.elsewhere is None)
        courier.start()

    def _root_files(self, model: Model, target: Target, *, writes_card: bool) -> dict[str, Content]:
        own = contents.model_files(model.folder, model.listed)
        files = own if self.elsewhere else contents.run_files(self.folder) | own
        facts = ModelFacts.of(model.folder, model.trained or model.folder, model.state, self.settings)
        card = render_card(facts, target.repo, self.details, has_curve=LOSS_CURVE in files)
        if writes_card and not self.elsewhere:
            write_card(self.folder, card)
        readmes = [path.read_bytes() for path in (self.folder / README, model.folder / README) if path.is_file()]
        files[README] = next((readme for readme in readmes if not is_replaceable(readme)), card.encode())
        if facts.is_adapter and facts.base and facts.base.hub == target.repo.hub == "ms":
            # On disk it names the base's folder in the cache, for stock PEFT, and that means nothing elsewhere.
            config = read_json(model.folder / ADAPTER_CONFIG) | {"base_model_name_or_path": facts.base.repo_id}
            files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode() + b"\n"
        return files


def known_tokens(in_use: Iterable[str | None]) -> list[str]:
    """A very short one is no real token, and would be found in every file."""
    tokens = (*in_use, *map(os.environ.get, TOKEN_VARIABLES))
    return [token.strip() for token in tokens if token and len(token.strip()) >= 8]
