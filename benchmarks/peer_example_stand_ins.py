"""Tiny models, rows and checkpoints in place of an example's own. Every other flag stays as it is."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import transformers
import yaml

import current_vlms
import tiny
import tiny_vlm
from chat_templates import CHATML
from loopback.server import USER
from peer_example_files import Example

KINDS = {
    "scorer": r"bert|reward|-prm-",
    "vlm": r"vl\d?\b|vl\d|[-_.]vl|ocr|minicpm-v|ovis|emu3|llava|multimodal|gemma-4|llama-4|qwen3\.5",
    "moe": r"-a\d+b|gpt-oss",
}
"""The kind of model, by what its name or the example's path has. Any other is dense."""
STORED_QUANTIZED = re.compile(r"-(awq|gptq|aqlm)", re.IGNORECASE)
THINKING_SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
DATASET_FLAGS = ("dataset", "val_dataset", "cached_dataset", "cached_val_dataset")
FEWER = {"max_steps": 2, "max_new_tokens": 4, "dataloader_num_workers": 1}


def write_models(folder: Path) -> None:
    """Writes a model of each kind."""
    tiny.save(folder / "dense", "qwen2", CHATML + THINKING_SWITCH)
    tiny.save(folder / "moe", "qwen3_moe")
    tiny_vlm.save(folder / "vlm", "qwen2_5_vl")
    current_vlms.save(folder / "vlm_moe", "qwen3_5_moe")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder / "scorer")
    tiny.tokenizer(None).save_pretrained(folder / "scorer")


class StandIns:
    """Rewrites one example, and writes the files that it then names into the current folder."""

    def __init__(self, example: Example, models: Path, checkout: Path) -> None:
        self._example, self._models, self._checkout = example, models, checkout
        named = example.flags.get("model") or example.flags.get("model_name_or_path") or ""
        self._name = named[0] if isinstance(named, list) else named
        about = f"{self._name} {example.name} {example.flags.get('adapters', '')}".lower()
        self.kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, about)), "dense")
        if self.kind == "vlm" and "router_aux_loss_coef" in example.flags:
            self.kind = "vlm_moe"
        self.earlier_commands: list[list[str]] = []
        """What must run first: the training whose checkpoint the example names."""

    def swift_words(self, token: str) -> list[str]:
        """Returns an ms-swift example's flags."""
        flags = dict(self._example.flags)
        for name in flags.keys() & DATASET_FLAGS:
            flags[name] = [self._rows(f"{name}{n}", re.findall(r"#\d+$", it)) for n, it in enumerate(flags[name])]
        if "checkpoint" in self._name or "merged" in self._name:
            flags["model"] = [self._checkpoint("merged" if "merged" in self._name else "full")]
        elif self._name:
            flags["model"] = [self._model()]
        if "adapters" in flags:
            flags["adapters"] = [self._checkpoint("lora")]
        placeholders = {"output_dir": "result", "hub_model_id": f"{USER}/model", "hub_token": token, **FEWER}
        flags |= {name: [str(value)] for name, value in placeholders.items() if name in flags}
        if self._example.command == "infer" and not self._classifies:
            flags["max_new_tokens"] = [str(FEWER["max_new_tokens"])]
        if "num_labels" in flags and not flags["num_labels"][0].isdecimal():
            flags["num_labels"] = ["2"]
        return [word for name, values in flags.items() for word in (f"--{name}", *map(self._in_checkout, values))]

    def factory_words(self) -> list[str]:
        """Writes a LLaMA-Factory example's job and `dataset_info.json`, and returns the job's file."""
        job = {key: self._in_checkout(value) for key, value in self._example.flags.items()}
        job |= {key: self._model() for key in ("model_name_or_path", "model") if key in job}
        if "train_dataset" in job:
            Path("sets.yaml").write_text(yaml.safe_dump({"rows": {"path": self._rows("rows", []), "source": "local"}}))
            job["train_dataset"] = "sets.yaml"
        if "config_file" in job.get("dist_config", {}):
            job["dist_config"]["config_file"] = self._in_checkout(job["dist_config"]["config_file"])
        if "adapter_name_or_path" in job.get("peft_config", {}):
            job["peft_config"]["adapter_name_or_path"] = self._checkpoint("lora")
        if "adapter_name_or_path" in job:
            job["adapter_name_or_path"] = self._checkpoint("lora")
        elif "export_dir" in job and "saves/" in self._name:
            job["model_name_or_path"] = self._checkpoint("full")
        names = [name.strip() for key in ("dataset", "eval_dataset") for name in job.get(key, "").split(",") if name]
        chats = {"formatting": "sharegpt", "columns": {"messages": "messages"}}
        shape = {"columns": {"prompt": "text"}} if job.get("stage") == "pt" else chats
        info = {name: {"file_name": self._rows(name, []), **shape} for name in names}
        Path("data").mkdir()
        Path("data/dataset_info.json").write_text(json.dumps(info))
        Path("job.yaml").write_text(yaml.safe_dump(job | {key: FEWER[key] for key in FEWER.keys() & job}))
        return ["job.yaml"]

    def _model(self) -> str:
        folder = self._models / self.kind
        if stored := STORED_QUANTIZED.search(self._name):
            folder = shutil.copytree(folder, Path("quantized").absolute(), dirs_exist_ok=True)
            config = json.loads((folder / "config.json").read_text())
            config["quantization_config"] = {"quant_method": stored[1].lower(), "bits": 4}
            (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def _checkpoint(self, form: str) -> str:
        """A `lora` or `full` checkpoint, or a `merged` one, of a run with validation rows."""
        words = ["sft", "--model", str(self._models / self.kind), "--dataset", self._rows("earlier", [])]
        words += ["--output_dir", "earlier", "--max_steps", "1", "--learning_rate", "0.01", "--report_to", "none"]
        words += ["--dataset_test_ratio", "0.2", "--sft_type", "full" if form == "full" else "lora"]
        self.earlier_commands.append(words + ["--task_type", "seq_cls", "--num_labels", "2"] * self._classifies)
        if form == "merged":
            self.earlier_commands.append(["export", "--ckpt_dir", "earlier", "--merge_lora"])
        return "earlier/checkpoint-1" + "-merged" * (form == "merged")

    @property
    def _classifies(self) -> bool:
        return "seq_cls" in self._example.text or self.kind == "scorer"

    def _rows(self, name: str, sample: list[str]) -> str:
        """Writes 8 rows of the example's kind, which no other file has. A sample of them is 6."""
        example, rows = self._example, []
        is_text = example.command == "pt" or example.flags.get("stage") == "pt" or "/pretrained" in example.name
        for number, colour in enumerate([*tiny.COLOURS.values(), "grey", "pink"]):
            question = "<image>" * (self.kind.startswith("vlm")) + f"Colour of {name} {number}?"
            row: dict[str, Any] = {"text": question} if is_text else {"messages": tiny.chat(question, colour)}
            if self._classifies:
                label = [number % 2] if "multi_label" in example.text and example.command == "sft" else number % 2
                row = {"messages": tiny.chat(question), "label": label}
            if self.kind.startswith("vlm"):
                tiny_vlm.noise(number).save(f"{number}.png")
                row["images"] = [f"{number}.png"]
            rows.append(json.dumps(row) + "\n")
        (file := Path(f"{name}.jsonl").absolute()).write_text("".join(rows))
        return str(file) + "#6" * bool(sample)

    def _in_checkout(self, value: Any) -> Any:
        return str(self._checkout / value) if isinstance(value, str) and value.startswith("examples/") else value
