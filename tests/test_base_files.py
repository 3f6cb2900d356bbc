"""What is saved from a base that transformers 4 wrote keeps that base's schema.

With FTSWIFT_TRANSFORMERS_4 naming a `pip install --target` folder of that version, it loads the results too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import runs
import tiny

TEXT = "<|im_start|>What colour is <new> sky?<|im_end|></s>"
DESCRIBE = f"""
import sys, torch, transformers
found = dict(version=transformers.__version__)
for folder in sys.argv[2:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer({TEXT!r}, return_tensors="pt").input_ids
    chat = tokenizer.apply_chat_template([dict(role="user", content="Hi")], tokenize=False)
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits.detach()
    plain = tokenizer.decode(ids[0], skip_special_tokens=True)
    found[folder] = (ids.tolist(), chat, tokenizer.eos_token, plain), logits
torch.save(found, sys.argv[1])
"""


def read(*parts):
    return json.loads(Path(*parts).read_text())


@pytest.fixture
def base(tmp_path):
    folder = tiny.save(tmp_path / "base", "llama", template=None)
    config = read(folder, "config.json")
    del config["rope_parameters"]
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": 1e6, "transformers_version": "4.45.0"}
    tokens = {"bos_token": "<s>", "eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    added = {str(token.pop("id")): token for token in read(folder, "tokenizer.json")["added_tokens"]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHATML}
    files = {"config": config, "special_tokens_map": tokens}
    for name, content in (files | {"tokenizer_config": tokens | settings | {"added_tokens_decoder": added}}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.slow
def test_checkpoints_and_merges_keep_the_bases_schema(base, sft, cli):
    training = ["--model", base, "--max_steps", 1, "--learning_rate", 0.01]
    changing = ["--new_special_tokens", "<new>", "--save_eos_token", "</s>"]
    sft(*training, "--sft_type", "full", "--output_dir", "plain")
    sft(*training, *changing, "--sft_type", "full", "--output_dir", "full")
    sft(*training, *changing)
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged")
    saved = ["plain/checkpoint-1", "full/checkpoint-1", "merged"]

    assert read(saved[0], "config.json") == read(base, "config.json")
    settings, original = read(saved[0], "tokenizer_config.json"), read(base, "tokenizer_config.json")
    assert settings.pop("chat_template").endswith(original.pop("chat_template"))  # after the run's system prompt
    assert settings == original
    for folder in saved[1:]:
        assert read(folder, "config.json").keys() == read(base, "config.json").keys()
    for folder in (*saved[1:], "out/checkpoint-1"):
        assert read(folder, "tokenizer_config.json").keys() == read(base, "tokenizer_config.json").keys()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.tokenize("<new>"), tokenizer.eos_token) == (["<new>"], "</s>")

    if older := os.environ.get("FTSWIFT_TRANSFORMERS_4"):
        for name, environment in {"new.pt": {}, "old.pt": {"PYTHONPATH": older}}.items():
            subprocess.run([sys.executable, "-c", DESCRIBE, name, *saved], env=os.environ | environment, check=True)
        new, old = torch.load("new.pt"), torch.load("old.pt")
        assert old["version"].startswith("4.")
        for folder in saved:
            assert old[folder][0] == new[folder][0]
            torch.testing.assert_close(old[folder][1], new[folder][1], rtol=1e-4, atol=1e-4)


def test_a_users_own_change_is_written_in_the_bases_schema(base, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, rope_parameters=dict(rope))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<new>"], "pad_token": "</s>"})
    trainer = runs.MyTrainer(model, tiny.training_arguments(tmp_path / "out"), processing_class=tokenizer)

    trainer.save_model()

    config, settings = read(tmp_path, "out/config.json"), read(tmp_path, "out/tokenizer_config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, {"rope_type": "linear", "factor": 2.0})
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == rope
    assert settings["additional_special_tokens"] == ["<|im_start|>", "<new>"]
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (again.get_vocab(), again.pad_token) == (tokenizer.get_vocab(), "</s>")


@pytest.mark.parametrize(("kind", "named"), [("gpt2", {}), ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"})])
def test_an_adapters_tokenizer_is_the_bases_though_its_folder_has_no_model_type(kind, named, tmp_path):
    base = tiny.save(tmp_path / "base", kind)
    (base / "tokenizer_config.json").write_text(json.dumps(named))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained(base))

    runs.MyTrainer(model, tiny.training_arguments(tmp_path / "out"), processing_class=tokenizer).save_model()

    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (type(again), again.eos_token, again(TEXT)) == (type(tokenizer), tokenizer.eos_token, tokenizer(TEXT))
