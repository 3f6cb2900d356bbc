"""What a checkpoint holds, and how it comes to exist."""

import errno
import json
import os
import shutil
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
import transformers
import xxhash
from peft import PeftModel
from safetensors.torch import load_file
from transformers.utils import PushInProgress

import runs
import tiny
from ftswift import FtswiftError, InputError, SwiftMixin
from ftswift.checkpoint.full_state_dict import gather_full_state_dict
from ftswift.storage.checkpoint_list import SavedCheckpoint
from ftswift_backends.base import Backend

ALWAYS = {
    *("ftswift_manifest.json", "ftswift_state.json", "sft_args.json", "training_args.bin", "configuration.json"),
    *("trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state.pth", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
}


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def base(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "base")
    (folder / "configuration.json").write_text('{"task": "chat", "allow_remote": true}')
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "assets").mkdir()
    (folder / "assets/vocabulary.txt").write_text("words")
    return folder


def test_an_adapters_checkpoint_describes_its_base_and_lists_every_file(sft, base):
    sft("--model", base)

    checkpoint = Path("out/checkpoint-2")
    files = runs.contents(checkpoint)
    assert set(map(str, files)) == ALWAYS | {"adapter_model.safetensors", "adapter_config.json", "README.md"}
    manifest = json.loads(files.pop(Path("ftswift_manifest.json")))
    assert (manifest["format_version"], manifest["step"], manifest["sequence"]) == (1, 2, 1)
    assert manifest["files"] == {
        str(name): {"size": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)} for name, data in files.items()
    }
    assert read(checkpoint / "configuration.json") == {
        "framework": "pytorch",
        "task": "chat",
        "allow_remote": True,
        "adapter_cfg": {
            "model_id_or_path": str(base),
            "model_revision": None,
            "sft_type": "lora",
            "tuner_backend": "peft",
            "template_type": "auto",
            "dtype": "fp32",
            "system": tiny.SYSTEM,
        },
    }
    assert sorted(path.name for path in Path("out").iterdir()) == [
        *("README.md", "_ftswift_rows", "checkpoint-2", "images", "logging.jsonl", "runs", "sft_args.json")
    ]


def test_a_full_checkpoint_copies_the_auxiliary_files(sft, base):
    Path("notes.md").write_text("mine")

    sft("--model", base, "--sft_type", "full", "--additional_saved_files", "assets", "notes.md")

    extra = {"model.safetensors", "config.json", "preprocessor_config.json", "assets/vocabulary.txt", "notes.md"}
    assert set(map(str, runs.contents("out/checkpoint-2"))) == ALWAYS | extra
    assert set(read("out/checkpoint-2/ftswift_manifest.json")["files"]) >= extra
    assert "adapter_cfg" not in read("out/checkpoint-2/configuration.json")


@pytest.mark.parametrize("model", runs.MODELS)
def test_bin_files_load_with_the_stock_libraries(model, tmp_path):
    trained = runs.trained(tmp_path, model, options={"save_safetensors": False}, max_steps=1).model

    checkpoint = tmp_path / "checkpoint-1"
    assert not list(checkpoint.glob("*.safetensors"))
    if model == "lora":
        loaded = PeftModel.from_pretrained(tiny.model("llama"), checkpoint)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_quantized_base_is_described(tmp_path):
    model = runs.MODELS["lora"]()
    trainer = runs.trainer(tmp_path, model)
    model.config.quantization_config = {
        **{"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        **{"bnb_4bit_compute_dtype": "bfloat16", "bnb_4bit_use_double_quant": True},
    }

    trainer.save_model()

    described = read(tmp_path / "configuration.json")["adapter_cfg"]
    assert (described["quantization_bit"], described["bnb_4bit_comp_dtype"]) == (4, "bfloat16")
    assert (described["bnb_4bit_quant_type"], described["bnb_4bit_use_double_quant"]) == ("nf4", True)


@pytest.mark.slow
def test_a_modelscope_model_is_saved_resumed_and_opened_by_modelscope(tmp_path):
    from modelscope.models import MODELS, Model, TorchModel

    @MODELS.register_module("text-generation", module_name="tiny-wrapper")
    class Wrapper(TorchModel):
        def __init__(self, model_dir, **kwargs):
            super().__init__(model_dir, **kwargs)
            self.model = tiny.model("llama")
            if (weights := Path(model_dir, "model.safetensors")).exists():
                self.load_state_dict(load_file(weights))

        def forward(self, input_ids, attention_mask, labels):
            return self.model(input_ids, attention_mask, labels=labels)

    (base := tmp_path / "base").mkdir()
    configuration = {"framework": "pytorch", "task": "text-generation", "model": {"type": "tiny-wrapper"}}
    (base / "configuration.json").write_text(json.dumps(configuration))
    (base / "vocab.txt").write_text("words")
    whole = runs.trained(tmp_path / "whole", Model.from_pretrained(str(base), device="cpu"))

    resumed = runs.trained(tmp_path / "interrupted", Wrapper(str(base)), resume=tmp_path / "whole/checkpoint-6")

    runs.assert_identical(resumed, whole)
    assert (tmp_path / "interrupted/checkpoint-12/vocab.txt").read_text() == "words"
    opened = Model.from_pretrained(str(tmp_path / "interrupted/checkpoint-12"), device="cpu")
    torch.testing.assert_close(opened.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_no_file_holds_the_token_or_a_scratch_path(tmp_path):
    trainer = runs.trained(
        tmp_path, hub_token="hf_secretsecret", max_steps=2, **{"eval_strategy": "steps"}, metric_for_best_model="loss"
    )

    files = runs.contents(tmp_path)
    assert Path("checkpoint-2/sft_args.json") in files
    assert not [name for name, data in files.items() if b"secretsecret" in data or b"ftswift_scratch" in data]
    assert trainer.args.hub_token == "hf_secretsecret"


def test_everything_is_flushed_before_the_rename_and_that_before_any_deletion(tmp_path, monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), events.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "rename", lambda old, new: (rename(old, new), events.append(Path(new).name)))

    runs.trained(tmp_path, max_steps=2, save_steps=1, save_total_limit=1, callbacks=[runs.At({2: events.clear})])

    checkpoint, published = tmp_path / "checkpoint-2", events.index("checkpoint-2")
    assert {path.stat().st_ino for path in (checkpoint, *checkpoint.iterdir())} <= set(events[:published])
    assert events[published + 1 : published + 3] == [tmp_path.stat().st_ino, "checkpoint-1"]


def test_what_subclasses_and_callbacks_write_is_kept_and_is_not_damage(tmp_path):
    def note(folder, step, name):
        Path(folder, f"checkpoint-{step}").mkdir(exist_ok=True)
        Path(folder, f"checkpoint-{step}", name).write_text("\n")

    class Below(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            note(self.args.output_dir, self.state.global_step, "below")

    class Above(SwiftMixin, Below):
        def _save_checkpoint(self, model, trial):
            note(self.args.output_dir, self.state.global_step, "before")
            super()._save_checkpoint(model, trial)

    class Rewrites(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            note(args.output_dir, state.global_step, "README.md")

    runs.trained(tmp_path, kind=Above, callbacks=[Rewrites()], max_steps=1)

    saved = SavedCheckpoint.from_folder(tmp_path / "checkpoint-1")
    assert saved.find_damage() is None
    assert {"below", "before"} <= set(saved.manifest.files)


def test_saving_a_step_again_replaces_it(tmp_path):
    runs.trained(tmp_path, max_steps=3)

    second = runs.trained(tmp_path, "full", max_steps=3)

    assert not (tmp_path / "checkpoint-3/adapter_config.json").exists()
    assert torch.equal(
        load_file(tmp_path / "checkpoint-3/model.safetensors")["model.norm.weight"], second.model.model.norm.weight
    )
    assert [entry["global_step"] for entry in runs.logged(tmp_path)] == [1, 2, 3]
    assert (tmp_path / "logging.jsonl.1").exists()


def test_a_checkpoint_that_is_being_uploaded_outlives_the_limit(tmp_path):
    upload, seen = Future(), {}

    class Uploads(runs.MyTrainer):
        def init_hf_repo(self, *args, **kwargs):
            self.push_in_progress = None

        def _push_from_checkpoint(self, checkpoint_folder):
            assert SavedCheckpoint.from_folder(Path(checkpoint_folder)).manifest
            self.push_in_progress = PushInProgress([upload])

    watch = runs.At({3: lambda: (seen.update(busy=runs.steps(tmp_path)), upload.set_result(None))})
    runs.trained(
        tmp_path, kind=Uploads, callbacks=[watch], push_to_hub=True, save_steps=1, save_total_limit=1, max_steps=3
    )

    assert (seen["busy"], runs.steps(tmp_path)) == ([1, 2], [3])


def test_save_minutes_saves_by_the_clock(tmp_path):
    for name, minutes in (("often", 1e-9), ("never", 600)):
        runs.trained(tmp_path / name, options={"save_minutes": minutes}, save_strategy="no", max_steps=3)

    assert (runs.steps(tmp_path / "often"), runs.steps(tmp_path / "never")) == ([1, 2, 3], [3])


def test_a_tensor_that_an_engine_left_ungathered_is_never_saved():
    class Forgetful(Backend):
        def full_tensor(self, tensor):
            return tensor.new_empty(0) if tensor.ndim == 1 else super().full_tensor(tensor)  # as ZeRO-3 shows it

    model = tiny.with_lora(tiny.model("llama"), modules_to_save=["norm"])

    with pytest.raises(FtswiftError, match=r"modules_to_save.* as \[0\], so nothing is saved"):
        gather_full_state_dict(model, Forgetful(torch.device("cpu")))


def test_weights_that_overflowed_are_not_saved(tmp_path):
    model = runs.MODELS["full"]()
    overflow = runs.At({2: lambda: model.model.norm.weight.data.fill_(torch.inf)})

    with pytest.raises(FtswiftError, match="A weight became NaN or infinite by step 2"):
        runs.trained(tmp_path, model, callbacks=[overflow], save_steps=1, save_total_limit=1)

    assert runs.steps(tmp_path) == [1]


@pytest.mark.parametrize(("call", "message"), [("rename", "cannot rename a folder"), ("chmod", "a file's mode")])
def test_a_mount_that_cannot_hold_checkpoints_is_refused_before_step_1(call, message, tmp_path, monkeypatch):
    def unsupported(*args, **kwargs):
        raise OSError(errno.ENOSYS, "Function not implemented")

    trainer = runs.trainer(tmp_path)
    monkeypatch.setattr(os, call, unsupported)

    with pytest.raises(InputError, match=message):
        trainer.train()

    assert not list(tmp_path.iterdir())


def test_a_mount_without_locks_trains_with_a_warning(tmp_path, monkeypatch, caplog):
    import fcntl

    def unsupported(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)

    assert runs.trained(tmp_path, max_steps=1).state.global_step == 1
    assert "cannot be locked" in caplog.text
