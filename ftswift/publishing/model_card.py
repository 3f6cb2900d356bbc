"""Writing the model card, with metadata in each hub's own keys and no local path."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import yaml

from ftswift.arguments.task import ClassifierHead, Task
from ftswift.storage.eval_results import StoredResult, find_results
from ftswift.storage.file_names import (
    ADAPTER_CONFIG,
    LOCK_FILE,
    LOSS_CURVE,
    QUEUE_FOLDER,
    RECORD_FILE,
    TRAINER_STATE_FILE,
)
from ftswift.storage.lineage import DataFile, Lineage
from ftswift.storage.lookup import Checkpoint, resolve_model_folder, try_read_record
from ftswift.storage.run_record import RunRecord
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.escaping import printable
from ftswift.utils.hubs import HUB_ID
from ftswift.utils.json_files import read_json
from ftswift_hub import Repo, split_hub_prefix
from ftswift_hub.readme import README, add_signature, is_replaceable
from ftswift_hub.upload_queue import UploadQueue

VISION_TASK, CLASSIFIER_TASK = "image-text-to-text", "text-classification"
LOADERS = {
    "text2text-generation": "AutoModelForSeq2SeqLM",
    VISION_TASK: "AutoModelForImageTextToText",
    CLASSIFIER_TASK: "AutoModelForSequenceClassification",
}
SHOWN_SETTINGS = (
    *("rlhf_type", "loss_type", "beta", "problem_type", "num_labels"),
    *("learning_rate", "lr_scheduler_type", "num_train_epochs", "max_steps", "batch_size"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "weight_decay", "max_length", "seed"),
)
SHOWN_ADAPTER = ("r", "lora_alpha", "lora_dropout")
HASH_DIGITS = 12


@dataclass(frozen=True, kw_only=True)
class CardDetails:
    """What a user may add to the card, under the keywords of `Trainer.create_model_card`."""

    language: Any = None
    license: str | None = None
    tags: Any = None
    model_name: str | None = None
    finetuned_from: str | None = None
    tasks: Any = None
    dataset_tags: Any = None
    dataset: Any = None
    dataset_args: Any = None


@dataclass(frozen=True, kw_only=True)
class ModelCardData:
    """What the card says of a model, as read from its files."""

    base: Repo | None = None
    """Its hub is "" when only the name is known."""
    base_name: str | None = None
    is_adapter: bool = False
    task: str | None = None
    head: ClassifierHead | None = None
    has_template: bool = False
    has_new_tokens: bool = False
    system: str | None = None
    thinking: bool | None = None
    data: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    step: int | None = None
    dropped_rows: int = 0
    lineage: Lineage = field(default_factory=Lineage)
    tests: Sequence[StoredResult] = ()

    @classmethod
    def from_folders(
        cls, model: Path, trained: Path, state: Mapping[str, Any] | None, settings: Mapping[str, Any]
    ) -> Self:
        """Reads the card's data from a `model` folder and the `trained` checkpoint that it came from.

        `state` replaces the checkpoint's Trainer state, and `settings` fill in what its record lacks.
        """
        record, adapter = RunRecord.read(trained), _read_if_present(trained / ADAPTER_CONFIG)
        flags = {**settings, **_read_if_present(trained / RECORD_FILE)}
        state = state or _read_if_present(trained / TRAINER_STATE_FILE)
        name: Any
        if record is not None:
            name, hub, revision = record.base_model.name, record.base_model.hub, record.base_model.revision
        else:
            name, revision = adapter.get("base_model_name_or_path") or flags.get("base_model"), adapter.get("revision")
            hub = "hf" if name and HUB_ID.fullmatch(name) and not Path(name).exists() else None
        config = _read_if_present(model / "config.json")
        is_seq2seq = config.get("is_encoder_decoder") or adapter.get("task_type") == "SEQ_2_SEQ_LM"
        generates = (model / "generation_config.json").is_file() or adapter.get("task_type") == "CAUSAL_LM"
        task = "text2text-generation" if is_seq2seq else "text-generation" if generates else None
        head = (Task.of(record.flags).head if record else None) or ClassifierHead.from_config(config)
        is_plain = head is not None and record is not None and record.template_type == "default-generation"
        card_settings = {key: flags.get(key) for key in SHOWN_SETTINGS} | {
            key: adapter.get(key) for key in SHOWN_ADAPTER
        }
        return cls(
            base=Repo(hub, name, revision) if hub else None,
            base_name=name if hub or not name else PureWindowsPath(name).name,
            is_adapter=(model / ADAPTER_CONFIG).is_file(),
            task=CLASSIFIER_TASK if head else VISION_TASK if record and record.images else task,
            head=head,
            has_template=not is_plain
            and any((folder / "chat_template.jinja").is_file() for folder in (model, trained)),
            has_new_tokens=bool(record and (record.new_tokens or record.image_settings().use_im_start_end)),
            system=record.system if record else None,
            thinking=record.enable_thinking if record else None,
            data=flags.get("dataset") or () if record else (),
            settings={key: value for key, value in card_settings.items() if value not in (None, -1, [])},
            metrics=_latest_metrics(state.get("log_history", [])),
            step=state.get("global_step") or (record.lineage.step if record else None),
            dropped_rows=record.dropped_rows if record else 0,
            lineage=record.lineage if record else Lineage(),
            tests=_test_results(Checkpoint(trained, record)),
        )


def render_card(card_data: ModelCardData, repo: Repo | None, details: CardDetails, *, has_curve: bool) -> str:
    """Returns the card's Markdown for `repo`, or without one for the local folder."""
    title = details.model_name or (repo.repo_id.rpartition("/")[2] if repo else "Fine-tuned model")
    base = details.finetuned_from or card_data.base_name
    data = [*(_data_name(spec) for spec in card_data.data), *_as_list(details.dataset), *_as_list(details.dataset_args)]
    summary = "An adapter" if card_data.is_adapter else "A model"
    summary += f" fine-tuned from {_code(base)}" if base else " trained"
    summary += f" on {', '.join(map(_code, data))}" if data else ""
    summary += f", at step {card_data.step}," if card_data.step else ""
    metadata = yaml.safe_dump(_metadata(card_data, repo, details, title), allow_unicode=True, sort_keys=False)
    parts = [f"---\n{metadata}---", f"# {_escape(title)}", f"{summary} with ftswift."]
    if card_data.dropped_rows:
        parts += [f"Training rows left out for being longer than `max_length`: {card_data.dropped_rows}."]
    if card_data.task:
        snippet = _usage_snippet(card_data, repo)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", snippet))])
        parts += ["## Use", f"{fence}python\n{snippet}\n{fence}"]
    if card_data.tests:
        parts += ["## Test scores", *(part for result in card_data.tests for part in _test_section(result))]
    if card_data.metrics:
        parts += ["## Results", _table("metric", {name: f"{value:.4f}" for name, value in card_data.metrics.items()})]
    parts += [f"![Loss curve]({LOSS_CURVE})"] if has_curve else []
    parts += ["## Settings", _table("setting", card_data.settings)] if card_data.settings else []
    parts += ["## Lineage", *_lineage_section(card_data)] if card_data.lineage.versions else []
    return add_signature("\n\n".join(parts) + "\n")


def write_card(folder: Path, card: str) -> None:
    """Writes the card as the folder's README, unless the user wrote or edited that."""
    if not (folder / README).exists() or is_replaceable((folder / README).read_bytes()):
        write_text_atomically(folder / README, card)


def refresh_card(checkpoint: Path) -> None:
    """Writes a finished run's card again, with any new test scores, if this is the checkpoint that it describes."""
    run = checkpoint.resolve().parent
    is_finished = (run / README).is_file() and not (run / LOCK_FILE).exists()
    if is_finished and try_read_record(run) and resolve_model_folder(run) == checkpoint.resolve():
        repo = next((queue.target.repo for queue in UploadQueue.list_in(run / QUEUE_FOLDER)), None)
        card_data = ModelCardData.from_folders(checkpoint, checkpoint, None, {})
        write_card(run, render_card(card_data, repo, CardDetails(), has_curve=(run / LOSS_CURVE).is_file()))


def _test_results(checkpoint: Checkpoint) -> list[StoredResult]:
    """Returns the latest scores of these very weights on each set of rows, from their run's folder or this one."""
    run_id = checkpoint.record.run_id if checkpoint.record else None
    found = find_results([checkpoint.folder.resolve().parent, Path()])
    found = [result for result in found if result.weights and result.run_id == run_id and not result.allows_overlap]
    weights = checkpoint.hash_weights() if found else None
    return list({result.rows_digest: result for result in found if result.weights == weights}.values())


def _test_section(result: StoredResult) -> list[str]:
    scores = {name: f"{value:.4f}" for name, value in result.metrics.items()}
    return [f"The checkpoint on {result.rows} rows of {_data_list(result.data)}:", _table("metric", scores)]


def _model_index(card_data: ModelCardData, title: str) -> list[dict[str, Any]]:
    results = []
    for result in card_data.tests:
        name = ", ".join(_data_name(each.dataset) for each in result.data)
        hub, reference = split_hub_prefix(result.data[0].dataset)
        kind = _repo_id(reference) if hub == "hf" else re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)
        metrics = [{"type": metric, "value": value} for metric, value in result.metrics.items()]
        task = {"type": card_data.task or "text-generation"}
        results.append({"task": task, "dataset": {"name": name, "type": kind}, "metrics": metrics})
    return [{"name": title, "results": results}] if results else []


def _lineage_section(card_data: ModelCardData) -> list[str]:
    """Lists the runs that led to the model, oldest first."""
    lineage = card_data.lineage
    rows = [
        (_escape(f"{_data_name(each.parent)} ({each.weights[:HASH_DIGITS]})"), each.step, each.train_data)
        for each in reversed(lineage.ancestors)
    ]
    rows.append(("This model", card_data.step, lineage.train_data))
    lines = [f"| {name} | {_escape(step or '')} | {_data_list(data)} |" for name, step, data in rows]
    software = _escape(", ".join(f"{name} {version}" for name, version in lineage.versions.items()))
    order = "Each run starts from the one above it. " * bool(lineage.ancestors)
    return [
        "\n".join(["| checkpoint | step | trained on |", "| --- | --- | --- |", *lines]),
        f"{order}In brackets are the first digits of the files' XXH3-128. Trained with {software}.",
    ]


def _data_list(data: Sequence[DataFile]) -> str:
    names = (_data_name(each.dataset) + (f" ({each.xxh3_128[:HASH_DIGITS]})" if each.xxh3_128 else "") for each in data)
    return _escape(", ".join(names))


def _repo_id(reference: str) -> str:
    return "/".join(re.split("[/#@:]", reference)[:2])


def _metadata(card_data: ModelCardData, repo: Repo | None, details: CardDetails, title: str) -> dict[str, Any]:
    """Returns the front matter. A hub's keys may name only that hub's repos."""
    hub = repo.hub if repo else "hf"
    base = details.finetuned_from or (card_data.base.repo_id if card_data.base and card_data.base.hub == hub else None)
    on_hub = [split_hub_prefix(spec) for spec in card_data.data]
    data = [_repo_id(name) for prefix, name in on_hub if prefix == hub]
    data = [*dict.fromkeys([*data, *_as_list(details.dataset_tags)])]
    tasks = _as_list(details.tasks or card_data.task)
    content: dict[str, Any] = {
        "license": details.license,
        "language": _as_list(details.language),
        "tags": [*dict.fromkeys(["ftswift", *_as_list(details.tags)])],
    }
    if hub == "hf":
        content |= {
            "base_model": base,
            "library_name": "peft" if card_data.is_adapter else "transformers",
            # Hugging Face has retired its tag for encoder-decoder generation.
            "pipeline_tag": next((task for task in tasks if task != "text2text-generation"), None),
            "datasets": data,
            "model-index": _model_index(card_data, title),
        }
    else:
        content |= {"base_model": _as_list(base), "frameworks": ["Pytorch"], "tasks": tasks, "datasets": data}
    return {key: value for key, value in content.items() if value}


def _usage_snippet(card_data: ModelCardData, repo: Repo | None) -> str:
    loader, is_vision = LOADERS.get(card_data.task or "", "AutoModelForCausalLM"), card_data.task == VISION_TASK
    sources = [repo, card_data.base if card_data.is_adapter else None]
    lines = ["from modelscope import snapshot_download"] if any(s and s.hub == "ms" for s in sources) else []
    lines += ["from peft import PeftModel"] if card_data.is_adapter else []
    location = _load_arguments(repo) if repo else repr("CHECKPOINT_FOLDER")
    lines += [
        f"from transformers import {loader}, {'AutoProcessor, ' * is_vision}AutoTokenizer",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({location})",
    ]
    if card_data.is_adapter:
        base = _load_arguments(card_data.base) if card_data.base else repr("BASE_MODEL_FOLDER")
        if card_data.head:
            base += f", num_labels={card_data.head.num_labels}, pad_token_id=tokenizer.pad_token_id"
        lines += [f"base = {loader}.from_pretrained({base})"]
        if card_data.has_new_tokens:
            config = "base.config.text_config" if is_vision else "base.config"
            lines += [f"base.resize_token_embeddings(max(len(tokenizer), {config}.vocab_size))"]
        lines += [f"model = PeftModel.from_pretrained(base, {location})"]
    else:
        lines += [f"model = {loader}.from_pretrained({location})"]
    if is_vision:
        return "\n".join([*lines, f"processor = AutoProcessor.from_pretrained({location})"])
    if card_data.has_template:
        system = [{"role": "system", "content": card_data.system}] if card_data.system else []
        thinking = "" if card_data.thinking is None else f", enable_thinking={card_data.thinking}"
        is_reward_model = card_data.head is not None and card_data.head.problem_type is None
        answer = [{"role": "assistant", "content": "Hello! How can I help?"}] * is_reward_model
        lines += [
            f"messages = {[*system, {'role': 'user', 'content': 'Hello!'}, *answer]!r}",
            f"options = dict(add_generation_prompt={not answer}, return_tensors='pt'{thinking})",
            "inputs = tokenizer.apply_chat_template(messages, **options)",
        ]
    else:
        lines += ["inputs = tokenizer('Hello!', return_tensors='pt')"]
    if card_data.head:
        return "\n".join([*lines, "print(model(**inputs).logits[0].tolist())"])
    start = "0" if card_data.task == "text2text-generation" else "0, inputs['input_ids'].shape[1] :"
    lines += ["output = model.generate(**inputs, max_new_tokens=64)"]
    return "\n".join([*lines, f"print(tokenizer.decode(output[{start}], skip_special_tokens=True))"])


def _load_arguments(repo: Repo) -> str:
    arguments = repr(repo.repo_id) + (f", revision={repo.revision!r}" if repo.revision else "")
    return f"snapshot_download({arguments})" if repo.hub == "ms" else arguments


def _latest_metrics(history: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    timings = ("_runtime", "_per_second", "_time")
    return {
        name: value
        for entry in history
        for name, value in entry.items()
        if (name in ("loss", "acc") or name.startswith("eval_"))
        and isinstance(value, int | float)
        and not name.endswith(timings)
    }


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _data_name(spec: str) -> str:
    return spec if split_hub_prefix(spec)[0] else PureWindowsPath(spec).name


def _as_list(value: Any) -> list[str]:
    return [] if not value else [value] if isinstance(value, str) else list(map(str, value))


def _table(heading: str, rows: Mapping[str, Any]) -> str:
    cells = (f"| {_escape(name)} | {_escape(value)} |" for name, value in rows.items())
    return "\n".join([f"| {heading} | value |", "| --- | --- |", *cells])


def _escape(value: Any) -> str:
    """Escapes Markdown and HTML, so that the value shows as text."""
    return re.sub(r"([\\`*\[\]<>|&~#$!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", _one_line(str(value)))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _code(text: str) -> str:
    text = _one_line(text)
    mark = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{mark} {text} {mark}" if "`" in text else f"`{text}`"
