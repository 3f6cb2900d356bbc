"""The names of the files and folders in a run's folder and in a checkpoint."""

import os
import re
from itertools import chain, count
from pathlib import Path

LOG_FILE = "logging.jsonl"
VAL_DATASET_FILE = "val_dataset.jsonl"
SKIPPED_FILE = "skipped_rows.jsonl"
COMPLETIONS_FILE = "completions.jsonl"
LOSS_CURVE = "images/loss.png"
RESULTS_FOLDER, PREDICTIONS_FILE, METRICS_FILE = "eval_results", "predictions.jsonl", "metrics.json"
BASELINE_FOLDER, CONFUSIONS_FILE = "baseline", "confusions.png"
# The stock Trainer's pushes leave out names that begin with an underscore.
LOCK_FILE = "_ftswift.lock"
SCRATCH_FOLDER = "_ftswift_scratch"
QUEUE_FOLDER = "_ftswift_uploads"
ROWS_FOLDER = "_ftswift_rows"
VLLM_FOLDER = "_ftswift_vllm"
SAVED_MODEL_FOLDER = "_ftswift_model"
RECEIVED_FOLDER = "_ftswift_received_"
EXPORT_LIST = ".ftswift_export.json"
RUN_ID_FILE = "run_id"
LAST_CHECKPOINT = "last-checkpoint"
FINAL_MODEL = "final-model"

CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")
MANIFEST_FILE = "ftswift_manifest.json"
RESUME_STATE_FILE = "ftswift_state.json"
RECORD_FILE = "sft_args.json"
TRAINER_STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.bin"
CONFIGURATION_FILE = "configuration.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
EXTRA_WEIGHTS = "ftswift_extra.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
UNLOADED_WEIGHTS = "model-00000-of-00000.safetensors"
PROJECTOR_FILE = "mm_projector.bin"
OPTIMIZER_FILE, SCHEDULE_FILE, RNG_FILE = RESUME_FILES = ("optimizer.pt", "scheduler.pt", "rng_state.pth")
RANK0_RNG_FILE = "rng_state_0.pth"
MODEL_SHARDS, OPTIMIZER_SHARDS, SHARD_INDEX = "model_shards", "optimizer_shards", "index.json"
# A checkpoint's files that are no part of a plain model.
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state)(_\d+)?\.(pt|pth|bin)|global_step\d+/.*|latest|"
    rf"({MODEL_SHARDS}|{OPTIMIZER_SHARDS})/.*|"
    + "|".join(map(re.escape, (TRAINER_STATE_FILE, ARGUMENTS_FILE, MANIFEST_FILE, RESUME_STATE_FILE)))
)
# What the stock Trainer leaves under DeepSpeed or FSDP, in place of optimizer.pt.
ENGINE_STATE_FILES = ("latest", "optimizer.bin", "optimizer_0")
WEIGHTS_NAME = re.compile(
    r"(adapter_model|pytorch_model|model|ftswift_extra)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|vocab|special_tokens_map|added_tokens|tekken)\.json|(vocab|merges)\.txt"
    r"|(\w*token\w*|spiece|spm|sentencepiece(\.bpe)?|ice_text)\.model|.*\.(tiktoken|spm)|chat_template\.jinja"
)
SETTINGS_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", "LICENSE", "NOTICE")
PROCESSOR_FILE = re.compile(r"(video_)?(pre)?processor_config\.json|chat_template\.json")
LICENCE_FILE = re.compile(r"(LICEN[CS]E([-_.](MODEL|CODE|MIT|APACHE|model|code))?|NOTICE)(\.(txt|md|rst))?")


def is_weights_file(name: str) -> bool:
    """Says whether a path within a checkpoint holds weights, whole or in shards."""
    return name.startswith(f"{MODEL_SHARDS}/") or WEIGHTS_NAME.fullmatch(name.rpartition("/")[2]) is not None


def results_folder(run: Path, step: int) -> Path:
    """Returns the folder for the evaluation results of one step."""
    return run / RESULTS_FOLDER / f"chkpt_{step}"


def unused_path(path: Path) -> Path:
    """Returns `path` if nothing is there, else the first free one of `path-2`, `path-3` and so on."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered) if not os.path.lexists(candidate))
