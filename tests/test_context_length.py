"""`--rope_scaling` and `--max_model_len` hold in training, on resuming, in `infer` and in an export."""

from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

import tiny
from ftswift import load_generator
from ftswift.utils.json_files import read_json

pytestmark = pytest.mark.slow

IDS = torch.arange(20, 320)[None]  # past the tiny model's 256 positions
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 256}


def stock(folder, rope):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.rope_parameters = config.rope_parameters | rope
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config)


@pytest.mark.parametrize(
    ("flags", "rope", "positions"),
    [
        (["yarn", "--max_model_len", 600], YARN, 600),
        (['{"type": "linear", "factor": 2}'], {"rope_type": "linear", "factor": 2.0}, 512),
        (["dynamic", "--max_model_len", 512], {"rope_type": "dynamic", "factor": 2.0}, 256),
    ],
)
def test_an_adapter_keeps_its_scaling(flags, rope, positions, sft, cli, model_folder):
    rows = tiny.write_rows(Path("long.jsonl"), [tiny.chat("zq " * 100, "blue")])
    (example,) = tiny.read_lines(cli("data", rows, "--model", model_folder, "--tokens", "--rope_scaling", *flags).out)
    sft("--rope_scaling", *flags, "--max_steps", 1, "--learning_rate", 0.01, "--report_to", "none", data=rows)
    sft("--resume_from_checkpoint", "auto", "--max_steps", 2, data=rows)
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged")

    first_loss = tiny.read_lines(Path("out/logging.jsonl").read_text())[0]["loss"]
    assert len(example["input_ids"]) > 256
    assert first_loss == pytest.approx(stock(model_folder, rope)(**tiny.padded([example])).loss.item(), abs=1e-4)
    expected = PeftModel.from_pretrained(stock(model_folder, rope), "out/checkpoint-2")(IDS).logits
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    for model in (merged, load_generator(ckpt_dir="out").model):
        torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-3, atol=1e-3)
    assert merged.config.max_position_embeddings == positions


def test_a_full_checkpoint_has_it_in_its_config(sft):
    sft("--sft_type", "full", "--rope_scaling", "yarn", "--max_model_len", 600, "--max_steps", 1)

    config = read_json(Path("out/checkpoint-1/config.json"))
    assert config["rope_parameters"].items() >= YARN.items() and config["max_position_embeddings"] == 600
    assert "--max_model_len is 700" in sft("--resume_from_checkpoint", "auto", "--max_model_len", 700, code=2).err


def test_a_scaling_that_cannot_be_applied_is_refused(sft, tmp_path):
    assert "add --max_model_len" in sft("--rope_scaling", "yarn", code=2).err
    assert "choose from linear" in sft("--rope_scaling", '{"type": "yarn", "factor": 0.5}', code=2).err
    assert (
        "no rotary positions" in sft("--model", tiny.save(tmp_path / "m", "gpt2"), "--max_model_len", 999, code=2).err
    )
