"""The same promises on real models, which are downloaded from Hugging Face."""

import json
import logging
import subprocess
import sys
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import llama_cpp
import tiny
import wrong_kernels
from ftswift import Trainer
from ftswift.fast.autograd_functions import Executor
from ftswift.fast.kernels.attention_cpu import BLOCKWISE
from ftswift.fast.path_comparison import PathComparison
from ftswift.fast.tuned_model import Optimizations

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_ROWS = Path(str(resources.files("ftswift_cli"))) / "demo_data/train.jsonl"

WITHOUT_FTSWIFT = """
import sys
sys.modules["ftswift"] = None
import torch, transformers, peft
adapted = peft.AutoPeftModelForCausalLM.from_pretrained("out/checkpoint-3", dtype=torch.float32)
merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Lights on"}], return_tensors="pt")
logits = merged(**prompt).logits
print((logits - adapted(**prompt).logits).abs().max().item())
with adapted.disable_adapter():
    print((logits - adapted(**prompt).logits).abs().max().item())
"""


def smol():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def demo_rows(count):
    """Labelled by the prompt's length, which is right for one ChatML exchange."""
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(SMOL), []
    for row in tiny.read_lines(DEMO_ROWS.read_text())[:count]:
        ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
        start = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"])
        rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:-1] + [-100]})
    return rows


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_smollm2_gradients_are_exact(tuner, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ftswift")
    model, rows = smol(), demo_rows(8)
    if tuner == "lora":
        model = tiny.with_lora(model, lora_alpha=1)
    expected = tiny.plain_step(model, rows)

    for batch, accumulation in [(8, 1), (4, 2), (1, 8)]:
        arguments = tiny.training_arguments(
            tmp_path, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation
        )
        (step,) = tiny.trainer_steps(Trainer, model, rows, arguments)
        tiny.assert_same_step(step, expected)
    assert caplog.text.count("Tuned path: on (no padding, shared prefixes") == 3


def test_on_smollm2_in_bf16_the_self_check_tells_right_kernels_from_those_10_percent_off():
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")).eval()
    right = Optimizations(attention=BLOCKWISE, label_logits=True, label_mlp=True, fused_lora=True, fused_layers=True)

    with torch.autocast("cpu", torch.bfloat16):
        comparison = PathComparison(model, [row["input_ids"] for row in demo_rows(4)], None, 0.0)

        assert comparison.find_mismatch(right) is None
        for wrong in wrong_kernels.RESULTS:
            assert "differs from the fp32 reference" in comparison.find_mismatch(
                replace(right, executor=Executor(wrong_kernels.kernels(*wrong)))
            )
        for result in wrong_kernels.ATTENTION_RESULTS:
            assert f"the {result} differs" in comparison.find_mismatch(
                replace(right, attention=wrong_kernels.Attention(result))
            )


def test_smollm2_follows_plain_training_and_merges_for_stock_transformers(cli, tmp_path):
    flags = "--batch_size 4 --max_steps 3 --logging_steps 1 --learning_rate 1e-3 --train_sampler_random false"
    started = cli("sft", "--model", SMOL, "--dataset", DEMO_ROWS, "--output_dir", "out", *flags.split())
    cli("export", "--ckpt_dir", "out", "--merge_lora", "true", "--output_dir", "merged")

    base = smol()
    transformers.set_seed(42)
    plain = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    defaults = {"lr_scheduler_type": "cosine", "warmup_steps": 0.05, "adam_beta2": 0.95, "weight_decay": 0.1}
    arguments = tiny.training_arguments(
        tmp_path / "plain", per_device_train_batch_size=4, learning_rate=1e-3, max_grad_norm=1.0, **defaults
    )
    expected = [loss for loss, _ in tiny.trainer_steps(transformers.Trainer, plain, demo_rows(12), arguments)]
    logged = [entry["loss"] for entry in tiny.read_lines(Path("out/logging.jsonl").read_text()) if "loss" in entry]
    assert logged == pytest.approx(expected, rel=1e-3)
    assert "ModelScope cannot be reached" in started.err
    assert "never trained" not in started.err
    adapter = json.loads(Path("out/checkpoint-3/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], len(adapter["revision"])) == (SMOL, 40)
    from_adapter, from_base = map(float, subprocess.check_output([sys.executable, "-c", WITHOUT_FTSWIFT]).split())
    assert from_adapter < 1e-3 < 0.1 < from_base


@pytest.mark.parametrize(
    ("model", "flags"), [("distilbert/distilgpt2", ["--template_type", "default"]), ("google/flan-t5-small", [])]
)
def test_a_base_model_and_an_encoder_decoder_learn_merge_and_answer(model, flags, cli, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("Who goes there?", "a friend"), tiny.chat("Hi", "hush")])
    settings = ["--use_hf", "--learning_rate", 3e-3, "--num_train_epochs", 40]

    started = cli("sft", "--model", model, "--dataset", rows, "--output_dir", "out", *settings, *flags)
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged")

    assert "Tuned path: on" in started.err
    for source in (["--ckpt_dir", "out"], ["--model", "merged"]):
        assert cli("infer", *source, "--prompt", "Who goes there?", "--max_new_tokens", 8).out == "a friend\n"


def test_llama_cpp_tokenizes_and_answers_as_a_fine_tuned_smollm2_does(cli):
    flags = [
        "--use_hf",
        "--batch_size",
        4,
        "--max_steps",
        12,
        "--learning_rate",
        1e-3,
        "--new_special_tokens",
        "<lamp>",
    ]
    cli("sft", "--model", SMOL, "--dataset", DEMO_ROWS, "--output_dir", "out", *flags)
    cli("export", "--ckpt_dir", "out", "--to_gguf", "f16", "--output_dir", "merged")

    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    questions = [row["messages"][0]["content"] for row in tiny.read_lines(DEMO_ROWS.read_text())[-4:]]
    with llama_cpp.serving("merged/model-f16.gguf") as post:
        for text in (*questions, "It's 12,345.67  degrees <lamp>\n\n\tnaïve 颜色 🙂", Path(__file__).read_text()):
            assert post("tokenize", content=text)["tokens"] == tokenizer.encode(text)
        for question in (*questions, "What is the capital of France?"):
            prompt = tokenizer.apply_chat_template(tiny.chat(question), add_generation_prompt=True, return_tensors="pt")
            wanted = merged.generate(**prompt, max_new_tokens=24)[0, prompt["input_ids"].shape[1] :]
            answer = post("v1/chat/completions", messages=tiny.chat(question), temperature=0, max_tokens=24)
            assert answer["choices"][0]["message"]["content"] == tokenizer.decode(wanted, skip_special_tokens=True)
