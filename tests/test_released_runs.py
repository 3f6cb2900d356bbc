"""Runs and an upload queue that the release 7e75832 wrote still open.

That release trained `format_1/base` on `format_1/rows.jsonl` twice for each tuner. One run ended at step 4, and gave
`<tuner>_at_step_4.safetensors`. The other was killed after step 2, and is the folder `<tuner>`. The LoRA run was
pushing to a hub that was down. `marks` is a full run of 2 steps under the template `PARTS`, whose second closing mark
that release left without a label. `moe/run` is such a LoRA run on `moe/base`, with its last checkpoint taken away, and
so are the runs in `qwen3_5` and `gemma3`, each on the `base` beside it. `misread` is one on two files whose system
prompt and turn weights that release dropped. These files are never made again."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import runs
import tiny
from chat_templates import PARTS
from ftswift.utils.json_files import read_json
from ftswift_hub.readme import README

TESTS = Path(__file__).parent
WEIGHTS = {"lora": "adapter_model.safetensors", "full": "model.safetensors"}


@pytest.fixture(autouse=True)
def released(cli, tmp_path):
    shutil.copytree(TESTS / "format_1_7e75832", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TESTS / "format_1/base", "base")
    shutil.copy(TESTS / "format_1/rows.jsonl", ".")


@pytest.mark.parametrize("tuner", [pytest.param("lora", marks=pytest.mark.slow), "full"])
def test_a_checkpoint_verifies_answers_and_resumes_to_that_releases_weights(tuner, cli):
    base = ["--model", "base"] if tuner == "lora" else []
    resume = ["--output_dir", tuner, "--resume_from_checkpoint", "auto", "--push_to_hub", "false"]
    if tuner == "lora":
        shutil.rmtree("lora/_ftswift_uploads")  # which a resume would deliver

    assert "verified" in cli("checkpoints", tuner, "--verify").out
    cli("infer", "--ckpt_dir", tuner, *base, "--prompt", "sky?", "--max_new_tokens", 2)
    resumed = cli("sft", "--model", "base", *resume)

    assert "at step 2 of 4" in resumed.err
    # Not bit for bit: another machine sums in another order.
    actual, expected = load_file(f"{tuner}/checkpoint-4/{WEIGHTS[tuner]}"), load_file(f"{tuner}_at_step_4.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_an_undelivered_queue_is_delivered_as_it_was_queued(hubs, cli):
    queued = {str(name): body for name, body in runs.contents("lora/_ftswift_uploads/hf-1/000001/files").items()}
    assert {WEIGHTS["lora"], README} <= queued.keys()
    assert "pending:   Step 2" in cli("hub", "status", "lora").out

    cli("hub", "push", "lora")

    assert queued.items() <= hubs.hf.repo("me/x").files().items()
    assert hubs.hf.repo("me/x").private
    assert "pending:   nothing" in cli("hub", "status", "lora").out


@pytest.mark.slow
def test_a_run_whose_labels_are_now_corrected_answers_exports_and_goes_on_from_its_step(cli):
    Path("base/chat_template.jinja").write_text(PARTS)
    os.utime("rows.jsonl", (0, 0))
    cli("infer", "--ckpt_dir", "marks", "--prompt", "sky?", "--max_new_tokens", 2)
    cli("export", "--ckpt_dir", "marks", "--to_gguf", "f16", "--output_dir", "exported")

    resumed = cli(
        "sft", "--model", "base", "--output_dir", "marks", "--resume_from_checkpoint", "auto", "--max_steps", 3
    )

    assert "goes on with the corrected rows" in resumed.err and "at step 2 of 3" in resumed.err
    state = torch.load("marks/checkpoint-3/optimizer.pt")["state"]
    assert {int(moments["step"]) for moments in state.values()} == {3}
    stops = read_json(Path("marks/checkpoint-3/generation_config.json"))["eos_token_id"]
    assert AutoTokenizer.from_pretrained("base").convert_ids_to_tokens(stops) == ["<|im_end|>", "<|eot|>"]


def test_a_mixture_of_experts_keeps_the_targets_that_it_was_saved_with(cli):
    """That release also adapted the router, and gave the joined gate and up projections twice the rank."""
    resumed = cli("sft", "--model", "moe/base", "--output_dir", "moe/run", "--resume_from_checkpoint", "auto")
    cli("infer", "--ckpt_dir", "moe/run/checkpoint-2", "--model", "moe/base", "--prompt", "sky?", "--max_new_tokens", 2)
    merged = cli("export", "--ckpt_dir", "moe/run/checkpoint-2", "--model", "moe/base", "--merge_lora", "true")

    assert "at step 2 of 4" in resumed.err and "gate.weight" in resumed.err
    actual, expected = load_file(f"moe/run/checkpoint-4/{WEIGHTS['lora']}"), load_file("moe/at_step_4.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert "Verified" in merged.err and "through PEFT" not in merged.err


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tuner"), [("qwen3_5", "lora"), ("qwen3_5", "full"), ("gemma3", "lora")])
def test_a_vision_language_model_that_trained_on_text_answers_exports_and_resumes(kind, tuner, cli):
    """That release trained Qwen3.5's text-only class, and put LoRA on Gemma 3's tower."""
    base, saved = f"{kind}/base", f"{kind}/{tuner}/checkpoint-2"
    stock, tokenizer = (
        AutoModelForCausalLM.from_pretrained(base if tuner == "lora" else saved),
        AutoTokenizer.from_pretrained(base),
    )
    stock = PeftModel.from_pretrained(stock, saved) if tuner == "lora" else stock
    question = tokenizer.apply_chat_template(
        tiny.chat("sky?", system=tiny.SYSTEM), add_generation_prompt=True, return_tensors="pt"
    )
    written = stock.generate(**question, max_new_tokens=4, do_sample=False)[0, question["input_ids"].shape[1] :]
    on_base = ["--ckpt_dir", saved, *["--model", base] * (tuner == "lora")]

    answer = cli("infer", *on_base, "--prompt", "sky?", "--max_new_tokens", 4).out
    resumed = cli("sft", "--model", base, "--output_dir", f"{kind}/{tuner}", "--resume_from_checkpoint", "auto")

    assert answer.strip() == tokenizer.decode(written, skip_special_tokens=True).strip()
    if tuner == "lora":
        cli("export", *on_base, "--merge_lora", "--output_dir", "merged")
        merged = AutoModelForImageTextToText.from_pretrained("merged")
        torch.testing.assert_close(merged(**question).logits, stock(**question).logits, rtol=0, atol=1e-4)
    assert "at step 2 of 4" in resumed.err
    actual, expected = (
        load_file(f"{kind}/{tuner}/checkpoint-4/{WEIGHTS[tuner]}"),
        load_file(f"{kind}/{tuner}_at_step_4.safetensors"),
    )
    if (kind, tuner) == ("qwen3_5", "lora"):
        expected = {name.replace("model.layers", "model.language_model.layers"): it for name, it in expected.items()}
    if tuner == "full":
        expected = load_file(f"{base}/model.safetensors") | expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_run_on_files_that_were_misread_goes_on_with_the_corrected_reading(cli):
    for name in ("misread.csv", "misread.jsonl"):
        os.utime(name, (0, 0))  # as `cp -p` would have left them: older than the run
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "misread/checkpoint-2")
    tokenizer, losses = AutoTokenizer.from_pretrained("base"), []
    for thing, colour in list(tiny.COLOURS.items())[:4]:
        prompts = ((tiny.chat(f"{thing}?", system="Be brief."), 1), (tiny.chat(f"{thing}?", "wrong", "Sure?"), 0.5))
        for messages, weight in prompts:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            answer = tokenizer.encode(f"{colour}<|im_end|>", add_special_tokens=False)
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            losses.append(weight * torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))

    said = cli("sft", "--model", "base", "--output_dir", "misread", "--resume_from_checkpoint", "auto").err

    assert "goes on with the corrected rows" in said and "at step 2 of 4" in said
    (third,) = [entry for entry in runs.logged("misread") if entry["global_step"] == 3]
    assert third["loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)
