"""`PushToHubMixin`: a Trainer's pushes, to either hub or both, through a queue on disk."""

import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import broadcast_object_list
from torch.nn import Parameter
from transformers import TrainerCallback

from ftswift.arguments.hub import HubOptions, RepoOptions
from ftswift.checkpoint.save.finite_weights import check_weights_are_finite
from ftswift.publishing.model_card import CardDetails, ModelCardData, render_card, write_card
from ftswift.publishing.publisher import ModelToPush, Publisher
from ftswift.publishing.targets import connect_targets, parse_targets
from ftswift.storage.file_names import SAVED_MODEL_FOLDER
from ftswift.utils import compat
from ftswift.utils.errors import FtswiftError, InputError, TrainingInterrupted, one_line
from ftswift.utils.hubs import use_hub_token
from ftswift.utils.secrets import without_secrets
from ftswift_hub.base import list_relative_files
from ftswift_hub.readme import README
from ftswift_hub.upload_queue import Target

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

logger = logging.getLogger(__name__)


class PushToHubMixin(_Trainer):
    """Pushes a Trainer's checkpoints and model to Hugging Face, ModelScope or both, set by the keyword `hub_options`.

    Put it first: `class MyTrainer(PushToHubMixin, SwiftMixin, transformers.Trainer)`. It also works alone.
    `hub_model_id` may hold several repos, with spaces between.
    """

    def __init__(
        self, *args: Any, hub_options: HubOptions | None = None, run_publisher: Publisher | None = None, **kwargs: Any
    ) -> None:
        # Before the Trainer's own, which calls `init_hf_repo`.
        self._hub_options = hub_options or HubOptions()
        self._publisher: Publisher | None = None
        self._last_publisher: Publisher | None = None
        self._connected_id: str | None = None
        self._card_details = CardDetails()
        self._latest_checkpoint: Path | None = None
        super().__init__(*args, **kwargs)
        self.add_callback(_OnTrainBegin(self._begin_pushes))
        self._default_best_metric()
        # A run has connected its repos already, and pushes its result itself, after the loss curve and the card.
        self._pushes_result = run_publisher is None
        if run_publisher is not None:
            self._publisher, self.args.push_to_hub = run_publisher, True

    @property
    def hub_pushes(self) -> list[dict[str, Any]]:
        """Each `repo` with its `url`, and the `commit` and `tag` of the last push that has arrived there."""
        publisher = self._last_publisher or self._publisher
        return publisher.results() if publisher else []

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Checks the token and creates the repos, on whichever hubs they are."""
        self.push_in_progress = None
        if self.is_world_process_zero():
            self._publisher = self._connect(token, private, None)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains. With `push_to_hub`, it ends by pushing the result, and raises if a push has not arrived."""
        self._latest_checkpoint = self._last_publisher = None
        if not self.args.push_to_hub:
            return super().train(*args, **kwargs)
        hubs = [target.repo.hub for target in self._targets(None, None)] if self.args.hub_token else []
        try:
            with use_hub_token(self.args.hub_token, hubs):  # a checkpoint to resume may come from there
                output = super().train(*args, **kwargs)
            # A run that saved no last checkpoint has not been checked. FSDP2's shards, of another type, are left out.
            trained = (weight for weight in self.model.parameters() if weight.requires_grad)
            check_weights_are_finite((each for each in trained if type(each) is Parameter), self.state, self.args)
        except BaseException as error:
            self._end_pushes_after(error)
            raise
        if self._pushes_result:
            self._push_result()
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model without the hub token, and without touching the folder's README."""
        folder = Path(output_dir or self.args.output_dir)
        with compat.without_tokens(self.args), _preserving_readme(folder / README, self.args.should_save):
            super().save_model(output_dir, _internal_call=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> str | Future[str] | None:
        """Saves the model in `output_dir` and pushes it. Returns the first repo's address, or a future of it."""
        self._card_details = replace(self._card_details, **card)
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        listed = self._save_at_root()
        if not self.is_world_process_zero():
            return None
        publisher = self._publisher
        if self.hub_model_id not in (None, self._connected_id):  # the stock way to change the repo
            self.args.hub_model_id, self._publisher = self.hub_model_id, None
        is_usual = (token, private) == (None, None) and revision in (None, self.args.hub_revision)
        if publisher is None or self._publisher is None or not is_usual:
            if publisher is not None:
                publisher.stop()
            publisher = self._connect(token, private, revision)
        self._update_card(publisher)
        self._last_publisher = publisher
        model = ModelToPush(folder=Path(self.args.output_dir), listed=listed, state=asdict(self.state))
        publisher.push_model(model, commit_message or "End of training", tagged=not self.is_in_train)
        if blocking:
            return _wait_for_url(publisher)
        pool = ThreadPoolExecutor(1)
        future = pool.submit(_wait_for_url, publisher)
        pool.shutdown(wait=False)
        return future

    def create_model_card(self, **details: Any) -> None:
        """Writes the card from the Trainer's keywords, which later pushes use too. A user's README is left alone."""
        self._card_details = replace(self._card_details, **details)
        if self.is_world_process_zero():
            folder = Path(self.args.output_dir)
            card_data = ModelCardData.from_folders(folder, folder, asdict(self.state), self._card_settings())
            repo = self._publisher.targets[0].repo if self._publisher else None
            write_card(folder, render_card(card_data, repo, self._card_details, has_curve=False))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._latest_checkpoint = Path(checkpoint_folder)
        if self._publisher is not None:
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            self._update_card(self._publisher)
            with _warning_if_not_queued():
                self._publisher.push_checkpoint(self._latest_checkpoint)

    def _finish_current_push(self) -> None:
        """`train` waits instead, once the run's results are all on disk."""

    def _default_best_metric(self) -> None:
        """Without a metric the Trainer keeps no best, and `push_best` would push the last."""
        args = self.args
        if self._strategy() == "push_best" and args.eval_strategy != "no" and not args.metric_for_best_model:
            if isinstance(self.eval_dataset, dict):
                raise InputError("push_best needs to know which validation set decides; set metric_for_best_model.")
            args.metric_for_best_model, args.greater_is_better = "loss", False

    def _begin_pushes(self) -> None:
        """A kill may have come between a save and its push, so a resumed run pushes its checkpoint again."""
        if self.args.push_to_hub and self._publisher is None and self.is_world_process_zero():
            self.init_hf_repo()
        if self.args.push_to_hub and self._publisher is not None:
            self._publisher.claim_repos(resumes=bool(self.state.global_step))
            with _warning_if_not_queued():
                self._publisher.start()
            resumed = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            if self.state.global_step and resumed.is_dir():
                self._push_from_checkpoint(str(resumed))

    def _push_result(self) -> None:
        latest = self._latest_checkpoint or Path(getattr(self.state, "last_model_checkpoint", None) or "")
        is_final = latest.name == f"checkpoint-{self.state.global_step}"
        # Under a limit of 1, the stock Trainer ends by deleting the last checkpoint, which `end` has not pushed.
        saves_again = [not is_final or (not latest.is_dir() and self._strategy() == "end")]
        if broadcast_object_list(saves_again)[0]:  # all ranks take part in a save
            self.push_to_hub()
        elif self._publisher is not None:
            self._update_card(self._publisher)
            if latest.is_dir():
                self._publisher.push_result(latest, best_is_final=self.args.load_best_model_at_end)
            else:
                self._publisher.wait()

    def _end_pushes_after(self, error: BaseException) -> None:
        """A stopped run may go on elsewhere, so its checkpoint is worth waiting for."""
        if self._publisher is None:
            return
        if not isinstance(error, TrainingInterrupted):
            self._publisher.stop_and_warn()
            return
        try:
            self._publisher.wait()
        except FtswiftError as failure:
            logger.warning("%s", failure)

    def _save_at_root(self) -> list[str]:
        """Saves to a subfolder first, to learn which files are the model's."""
        root = Path(self.args.output_dir)
        self.save_model(str(root / SAVED_MODEL_FOLDER), _internal_call=True)
        listed = [name for name in list_relative_files(root / SAVED_MODEL_FOLDER) if name != README]
        if self.args.should_save:
            for name in listed:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / SAVED_MODEL_FOLDER / name).replace(root / name)
            shutil.rmtree(root / SAVED_MODEL_FOLDER)
        return listed

    def _connect(self, token: str | None, private: bool | None, revision: str | None) -> Publisher:
        targets = self._targets(private, revision)
        with use_hub_token(token or self.args.hub_token, [target.repo.hub for target in targets]):
            publisher = Publisher(Path(self.args.output_dir), connect_targets(targets), self._hub_options.push_timeout)
        self._connected_id = publisher.targets[0].repo.repo_id
        self.hub_model_id: str | None = self._connected_id
        return publisher

    def _targets(self, private: bool | None, revision: str | None) -> list[Target]:
        named = self.args.hub_model_id or []
        options = RepoOptions(
            hub_private_repo=self.args.hub_private_repo if private is None else private,
            hub_revision=revision or self.args.hub_revision,
            hub_tag=self._hub_options.hub_tag,
            overwrite_hub_tag=self._hub_options.overwrite_hub_tag,
        )
        references = named.split() if isinstance(named, str) else named
        return parse_targets(references, self._hub_options.use_hf, options, self._strategy(), self.args.output_dir)

    def _strategy(self) -> str | None:
        return (
            self._hub_options.push_hub_strategy
            or HubOptions(push_hub_strategy=self.args.hub_strategy.value).push_hub_strategy
        )

    def _update_card(self, publisher: Publisher) -> None:
        publisher.details, publisher.settings = self._card_details, self._card_settings()

    def _card_settings(self) -> dict[str, Any]:
        arguments = {name: getattr(value, "value", value) for name, value in vars(self.args).items()}
        plain = without_secrets(arguments)
        return plain | {"base_model": getattr(self.model, "name_or_path", None)}


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._action()


def _wait_for_url(publisher: Publisher) -> str:
    publisher.wait()
    return publisher.urls()[0]


@contextmanager
def _warning_if_not_queued() -> Iterator[None]:
    try:
        yield
    except (OSError, FtswiftError) as error:
        logger.warning(
            "A push could not be queued (%s). Training goes on, and the next save tries again.", one_line(error, 1000)
        )


@contextmanager
def _preserving_readme(readme: Path, is_writer: bool) -> Iterator[None]:
    """PEFT rewrites a README that it finds."""
    before = readme.read_bytes() if is_writer and readme.is_file() else None
    try:
        yield
    finally:
        if before is not None:
            readme.write_bytes(before)
