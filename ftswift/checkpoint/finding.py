"""From `--ckpt_dir` to one checkpoint and the model that it needs."""

import re
from dataclasses import dataclass
from pathlib import Path

from ftswift.arguments.model import SourceOptions
from ftswift.checkpoint.record import RunRecord, read_json
from ftswift.errors import InputError
from ftswift_hub import choose_hub

CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")
STATE_FILE = "trainer_state.json"
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: RunRecord | None

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    def weights_source(self, given: SourceOptions) -> SourceOptions:
        """Where the model's own weights are. Trust in remote code is never inherited from a file."""
        trust = given.trust_remote_code
        if given.model and not self.is_adapter:
            raise InputError(f"{self.folder} is a whole model, so --model has no effect; leave it out.")
        if given.model:
            return given
        if given.model_revision:
            raise InputError("--model_revision has no effect without --model; the checkpoint names its base.")
        if not self.is_adapter:
            return SourceOptions(model=str(self.folder.resolve()), trust_remote_code=trust)
        if self.record is not None:
            hub = self.record.base_model.hub
            if hub and given.use_hf is not None and choose_hub(given.use_hf) != hub:
                raise InputError(f"--use_hf names another hub than the run's base came from ({hub}:); add --model too.")
            return self.record.base_model.as_options(trust_remote_code=trust)
        adapter = read_json(self.folder / ADAPTER_CONFIG)
        if not adapter.get("base_model_name_or_path"):
            raise InputError(f"The adapter in {self.folder} does not name its base model; add --model.")
        return SourceOptions(
            model=adapter["base_model_name_or_path"],
            model_revision=adapter.get("revision"),
            use_hf=given.use_hf,
            trust_remote_code=trust,
        )


def holds_model(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file()


def finished_checkpoints(run: Path) -> list[Path]:
    """By step. The Trainer writes its state file last, so a save that was cut short has none."""
    steps = {
        int(match[1]): folder
        for folder in run.iterdir()
        if (match := CHECKPOINT_NAME.fullmatch(folder.name)) and (folder / STATE_FILE).is_file()
    }
    return [steps[step] for step in sorted(steps)]


def best_checkpoint(run: Path) -> Path | None:
    """Looked up by name, so that a run can be moved."""
    checkpoints = finished_checkpoints(run)
    best = read_json(checkpoints[-1] / STATE_FILE).get("best_model_checkpoint") if checkpoints else None
    return next((folder for folder in checkpoints if best and folder.name == Path(best).name), None)


def find_checkpoint(location: str, *, flag: str = "--ckpt_dir", prefer_best: bool = True) -> Checkpoint:
    folder = Path(location).expanduser()
    if not folder.is_dir():
        raise InputError(f"{flag} {location}: no such folder. Name a run's --output_dir or one of its checkpoints.")
    checkpoints = finished_checkpoints(folder)
    if checkpoints and not (holds_model(folder) and prefer_best):
        folder = (best_checkpoint(folder) if prefer_best else None) or checkpoints[-1]
    elif not holds_model(folder):
        raise InputError(f"{flag} {location} holds no checkpoint. Name a run's --output_dir or one of its checkpoints.")
    return Checkpoint(folder, RunRecord.read(folder))
