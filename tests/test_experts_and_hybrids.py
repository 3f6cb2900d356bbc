"""Mixtures of experts and state-space hybrids through the commands, against plain transformers and PEFT."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import tiny
from ftswift import sft_main
from ftswift.arguments.model import LoraOptions
from ftswift.models.lora import attach_lora

pytestmark = pytest.mark.slow
KINDS = [*tiny.MIXTURES, *tiny.HYBRIDS]


def load(folder, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **settings)


def labelled(chats):
    tokenizer, rows = tiny.tokenizer(), []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(chat[-1]["content"] + "<|im_end|>", add_special_tokens=False)
        rest = tokenizer.encode("\n", add_special_tokens=False)
        rows.append({"input_ids": prompt + answer + rest, "labels": [-100] * len(prompt) + answer + [-100] * len(rest)})
    return rows


def second_step(chats, *flags):
    """Trains two steps on the same rows, so that B is no longer zero. Returns the second's loss and gradients."""
    recorder = tiny.StepRecorder()
    words = [
        *("--model", "base", "--dataset", tiny.write_rows(Path("rows.jsonl"), chats), "--output_dir", "out"),
        *("--batch_size", len(chats), "--max_steps", 2, "--save_steps", 1, "--logging_steps", 1, "--lora_rank", 2),
        *("--learning_rate", 0.003, "--warmup_ratio", 0, "--max_grad_norm", 0, "--report_to", "none", *flags),
    ]
    log = sft_main([str(word) for word in words], callbacks=[recorder])["log_history"]
    return [entry["loss"] for entry in log if "loss" in entry][1], recorder.gradients[1]


@pytest.mark.parametrize("kind", KINDS)
def test_lora_trains_as_in_stock_peft_and_merges_by_streaming(kind, cli):
    tiny.save("base", kind)
    chats = tiny.colour_rows()[::5]

    step = second_step(chats)
    merging = cli("export", "--ckpt_dir", "out/checkpoint-1", "--merge_lora", "true", "--output_dir", "merged").err

    stock = PeftModel.from_pretrained(load("base"), "out/checkpoint-1", is_trainable=True)
    tiny.assert_same_step(step, tiny.plain_step(stock, labelled(chats)), 1e-3)
    assert any(re.search(r"self_attn|q_proj", name) for name in step[1])
    assert any(".experts." in name for name in step[1]) == (kind != "falcon_h1")
    assert not [name for name in step[1] if re.search(r"\.(gate|router|shared_expert_gate)\.", name)]
    assert "Verified" in merging and "through PEFT" not in merging
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    torch.testing.assert_close(load("merged").state_dict(), stock.merge_and_unload().state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_checkpoint_has_every_tensor_of_the_base(kind, sft):
    tiny.save("base", kind)

    sft("--model", "base", "--sft_type", "full", "--max_steps", 1, "--batch_size", 2, "--fast_path", "false")

    saved, base = (load_file(f"{folder}/model.safetensors") for folder in ("out/checkpoint-1", "base"))
    assert {name: each.shape for name, each in saved.items()} == {name: each.shape for name, each in base.items()}


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_that_are_stored_stacked_merge_too(kind, cli):
    base = tiny.model(kind, intermediate_size=32, moe_intermediate_size=32)  # square, so no shape shows a transposition
    base.save_pretrained("base", save_original_format=False)
    tiny.tokenizer().save_pretrained("base")
    model = attach_lora(load("base"), LoraOptions(lora_target_modules=("experts",), use_rslora=True), [])
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    model.save_pretrained("adapter")

    merging = cli("export", "--ckpt_dir", "adapter", "--merge_lora", "true", "--output_dir", "merged").err

    assert "through PEFT" not in merging
    torch.testing.assert_close(load("merged").state_dict(), model.merge_and_unload().state_dict())


def test_the_routers_balance_loss_is_added_with_its_weight(cli):
    tiny.save("base", "qwen3_moe")
    chats = tiny.colour_rows()[::5]

    step = second_step(chats, "--router_aux_loss_coef", 0.5)

    base = load("base", output_router_logits=True, router_aux_loss_coef=0.5)
    stock = PeftModel.from_pretrained(base, "out/checkpoint-1", is_trainable=True)
    tiny.assert_same_step(step, tiny.plain_step(stock, labelled(chats)), 1e-3)


def test_a_full_model_that_trained_with_that_loss_answers(sft, cli):
    tiny.save("base", "qwen3_moe")
    validation = ["--dataset_test_ratio", 0.2, "--predict_with_generate", "--max_new_tokens", 3]

    sft("--model", "base", "--sft_type", "full", "--max_steps", 1, "--router_aux_loss_coef", 0.5, *validation)

    load("out/checkpoint-1").generate(
        torch.tensor([[5, 6]]), attention_mask=torch.ones(1, 2), min_new_tokens=3, max_new_tokens=3
    )
    cli("infer", "--ckpt_dir", "out", "--prompt", "sky?", "--max_new_tokens", 3)


def test_that_weight_is_refused_for_a_model_without_the_loss(sft):
    assert "no load-balancing loss for llama" in sft("--router_aux_loss_coef", 0.1, code=2).err


def test_qlora_says_that_the_experts_stay_unquantized(sft, cli):
    tiny.save("base", "qwen3_moe", num_experts=16)

    trained = sft("--model", "base", "--quantization_bit", 4, "--lora_dropout", 0.05, "--max_steps", 2).err

    assert "93% of the weights stay unquantized" in trained and "stacked experts" in trained
    assert "through PEFT" not in cli("export", "--ckpt_dir", "out", "--merge_lora", "true").err
