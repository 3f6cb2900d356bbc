"""A run's record, `sft_args.json`, and the other files that the run keeps beside its checkpoints."""

import logging
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume.repeat import describe_differences, read_original
from ftswift.data.file_hashes import hash_dataset
from ftswift.data.pipeline import PreparedData
from ftswift.models.weight_files import sample_stored_weights
from ftswift.run.context import RunContext
from ftswift.storage.file_names import RECORD_FILE, SKIPPED_FILE
from ftswift.storage.lineage import DataFile, Lineage, installed_versions
from ftswift.storage.lookup import Checkpoint, try_read_record
from ftswift.storage.run_record import RunRecord
from ftswift.storage.run_rows import write_run_rows
from ftswift.utils.durable_writes import write_text_atomically
from ftswift_hub import Repo

logger = logging.getLogger(__name__)


def build_record(run: RunContext, date: datetime, token_budget: int | None) -> RunRecord:
    """Collects the run's flags and what was worked out from them. Every rank must call it.

    A repeat logs how that differs from the original.
    """
    inputs, data, backend = run.inputs, run.data, run.backend
    args, preprocessor, earlier = inputs.args, data.preprocessor, inputs.inherited.resumed_record
    system, system_share = inputs.rows.train.default_system_prompt(args.system)
    record = RunRecord(
        recipe=inputs.recipe.name,
        base_model=inputs.source.identity,
        run_id=run.run_id,
        parent=inputs.inherited.parent,
        dtype=run.dtype,
        template_type=preprocessor.template_type,
        template_date=date.isoformat(),
        system=system,
        system_share=system_share,
        enable_thinking=preprocessor.encoder.template.enable_thinking,
        token_budget=token_budget,
        devices=backend.devices,
        data_digest=data.digest,
        validation_digest=data.validation_digest,
        files_digest=inputs.rows.files_digest,
        holds_out_by_hash=earlier is None or earlier.holds_out_by_hash,
        dropped_rows=data.examples.dropped,
        new_tokens=inputs.new_tokens,
        base_sample=sample_stored_weights(inputs.source.folder) if args.sft_type == "lora" else {},
        images=preprocessor.vision.settings if preprocessor.vision else None,
        lineage=backend.ranks.on_main_process(lambda: _build_lineage(run)),
        flags=args.to_dict(),
    )
    if backend.ranks.is_main_process and (original := read_original(args)):
        if differences := describe_differences(original, record, args):
            logger.warning("This repeats the run %s, with differences: %s.", original.run_id, "; ".join(differences))
        else:
            logger.info("This repeats the run %s, with the same flags, data, software and devices.", original.run_id)
    return record


def start_date(args: TrainArguments) -> datetime:
    """Returns the date that a new run's chat template sees. A repeat takes the original's, to get the same tokens."""
    return original.date if (original := read_original(args)) else datetime.now().replace(microsecond=0)


def _build_lineage(run: RunContext) -> Lineage:
    inputs = run.inputs
    args, base, ancestors = inputs.args, inputs.source.identity, inputs.inherited.ancestors
    if inputs.inherited.record is None and (base_record := try_read_record(inputs.source.folder)):
        name = str(Repo(base.hub, base.name, base.revision)) if base.hub else base.name
        ancestors = [*ancestors, *Checkpoint(inputs.source.folder, base_record).ancestry(name)]  # another run's model
    return Lineage(
        train_data=[  # a stream's files may be too large to read once more
            DataFile(dataset=str(spec)) if args.streaming else hash_dataset(spec, for_training=True)
            for spec in args.dataset
        ],
        validation_data=[hash_dataset(spec, for_training=False) for spec in args.val_dataset],
        ancestors=ancestors,
        frozen_models=run.frozen_models,
        versions=installed_versions(),
        hardware=_describe_device(run.backend.device),
    )


def _describe_device(device: torch.device) -> str:
    """Names what decides the order of a device's sums."""
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()})"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class RunRecorder(TrainerCallback):
    """Keeps the run's record up to date, and writes the run's own files."""

    def __init__(self, record: RunRecord, data: PreparedData) -> None:
        self._record, self._data = record, data
        self._step: int | None = None

    def current_record(self) -> RunRecord:
        """Returns the record for a checkpoint. A stream's count of dropped rows grows as it is read."""
        dropped = 0 if self._data.stream is None else self._data.stream.dropped
        lineage = replace(self._record.lineage, step=self._step)
        return replace(self._record, dropped_rows=max(dropped, self._record.dropped_rows), lineage=lineage)

    def set_token_budget(self, budget: int) -> None:
        """Notes a lower token budget, so that a resume starts with it."""
        self._record = replace(self._record, token_budget=budget)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Writes the files only now, so that a refused resume changes nothing."""
        if state.is_world_process_zero:
            run_dir = Path(args.output_dir)
            write_run_rows(run_dir, self._record, self._data.held_out_lines(), self._data.rows.trained)
            write_text_atomically(run_dir / RECORD_FILE, self._record.to_json())
        self.on_step_end(args, state, control)
        self.on_save(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Notes the step, for the record of a checkpoint that may follow."""
        self._step = state.global_step

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Rewrites the list of skipped rows, which grows as a stream is read."""
        if state.is_world_process_zero and (text := self._data.skipped_text()):
            write_text_atomically(Path(args.output_dir) / SKIPPED_FILE, text)
