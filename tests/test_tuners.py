"""Each way of choosing what trains: exact on the tuned path, resumable, and loadable without ftswift."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import runs
import tiny
from ftswift import sft_main

IDS = torch.randint(tiny.VOCABULARY, (2, 20), generator=torch.Generator().manual_seed(0))
TOKENS = "--new_special_tokens " + " ".join(f"<{number}>" for number in range(60))
TUNERS = {
    "dora": "--use_dora",
    "rslora": "--use_rslora",
    "pissa": "--init_lora_weights pissa",
    "fast pissa, rs and dora": "--init_lora_weights pissa_niter_2 --use_rslora --use_dora",
    "olora": "--init_lora_weights olora",
    "whole modules": "--lora_modules_to_save embed_tokens norm",
    "new tokens": TOKENS,
    "new tokens, whole embedding": f"{TOKENS} --lora_modules_to_save embed_tokens",
    "4 bits": "--quantization_bit 4",
    "fp4": "--quantization_bit 4 --bnb_4bit_quant_type fp4 --bnb_4bit_use_double_quant false",
    "frozen": "--sft_type full --freeze_parameters 0.7 --additional_trainable_parameters model.layers.0.mlp",
}


class Keep(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.model = model


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [*tiny.colour_rows()[:7], tiny.chat("Say <59>", "<59> and <0>")]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)

    def run(flags, *callbacks, folder="out", model=model_folder):
        words = f"--model {model} --dataset {data} --output_dir {folder} --report_to none --warmup_ratio 0"
        words += f" --max_steps 4 --save_steps 2 --batch_size 4 --learning_rate 0.01 --dataset_test_ratio 0.1 {flags}"
        sft_main(words.split(), callbacks=[kept := Keep(), *callbacks])
        return kept.model.eval()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("tuner", TUNERS)
def test_the_tuned_path_is_exact_and_a_resume_is_the_same_run(tuner, train, caplog):
    tuned, plain = tiny.StepRecorder(), tiny.StepRecorder()
    gentle = f"{TUNERS[tuner]} --optim sgd --max_grad_norm 0"
    train(gentle, tuned, folder="tuned")
    assert "Tuned path" not in caplog.text
    train(f"{gentle} --fast_path false", plain, folder="plain")
    for ours, theirs in zip(tuned.gradients, plain.gradients, strict=True):
        tiny.assert_same_step((1, ours), (1, theirs), 2e-4)

    whole = train(TUNERS[tuner], folder="whole")
    with pytest.raises(runs.Killed):
        train(TUNERS[tuner], runs.KillAt(3))
    resumed = train(f"{TUNERS[tuner]} --resume_from_checkpoint auto")

    assert torch.equal(resumed(IDS).logits, whole(IDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tuner", [name for name, flags in TUNERS.items() if "bit" not in flags and "full" not in flags]
)
def test_stock_peft_and_the_merge_give_the_trained_logits_on_the_original_base(tuner, train, model_folder, cli):
    trained = train(TUNERS[tuner])
    rows = len(trained.get_input_embeddings().weight)
    ids = torch.cat([IDS, torch.full((2, 1), rows - 1)], dim=1)

    said = cli("export", "--ckpt_dir", "out/checkpoint-4", "--merge_lora", "--output_dir", "merged").err

    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(rows)
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    for loaded in (PeftModel.from_pretrained(base, "out/checkpoint-4"), merged):
        torch.testing.assert_close(loaded(ids).logits, trained(ids).logits, rtol=1e-4, atol=1e-4)
    assert "Verified" in said
    assert "through PEFT" not in said


@pytest.mark.slow
def test_pissa_starts_as_the_base_and_its_weights_outlive_another_seed(train, model_folder):
    flags = "--init_lora_weights pissa_niter_0"
    still = train(f"{flags} --learning_rate 0", folder="still")
    trained = train(flags)
    again = train(f"{flags} --learning_rate 0 --seed 1 --resume_only_model --resume_from_checkpoint out", folder="b")

    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    torch.testing.assert_close(still(IDS).logits, base(IDS).logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(again(IDS).logits, trained(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_only_the_new_tokens_rows_are_saved_and_they_show_in_answers(kind, train, cli, tmp_path):
    base = tiny.save(tmp_path / "base", kind)
    Path("tokens.txt").write_text("\n".join(TOKENS.split()[1:]))

    train(
        "--new_special_tokens tokens.txt --max_steps 60 --save_steps 60 --batch_size 8 --dataset_test_ratio 0 "
        "--learning_rate 0.02",
        model=base,
    )

    saved = load_file("out/checkpoint-60/adapter_model.safetensors")
    assert [tuple(t.shape) for name, t in saved.items() if "lora_" not in name] == [(60, 32)] * (1 + (kind == "qwen2"))
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged")
    for source in (["--ckpt_dir", "out"], ["--model", "merged"]):
        asked = cli("infer", *source, "--prompt", "Say <59>", "--system", "", "--max_new_tokens", 9)
        assert asked.out.startswith("<59>")


def test_freezing_by_prefix_and_by_fraction(train):
    def trains(flags, folder):
        model = train(f"--sft_type full {flags}", folder=folder)
        return {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    by_prefix = trains(
        "--freeze_parameters model.layers lm_head --additional_trainable_parameters model.layers.1.mlp", "a"
    )
    assert by_prefix == {"model.norm.weight", *(f"model.layers.1.mlp.{n}_proj.weight" for n in ("up", "gate", "down"))}
    by_fraction = trains("--freeze_parameters 0.7", "b")
    assert {name.split(".")[2] for name in by_fraction if "_proj" in name} == {"1"}


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--quantization_bit 4"])
def test_what_trains_and_its_state_are_fp32_over_a_half_precision_base(flags, train):
    model = train(f"--dtype bf16 --lora_modules_to_save norm {TOKENS} {flags}")

    assert model.get_input_embeddings().token_adapter.base_layer.weight.dtype == torch.bfloat16
    saved = load_file("out/checkpoint-4/adapter_model.safetensors")
    state = torch.load("out/checkpoint-4/optimizer.pt")["state"]
    assert {t.dtype for t in (*saved.values(), *(each["exp_avg"] for each in state.values()))} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_qlora_learns_and_merges_into_either_base(bits, kind, train, cli, tmp_path, caplog):
    base = tiny.save(tmp_path / "base", kind)
    trained = train(f"--quantization_bit {bits} --max_steps 8 --logging_steps 1", model=base)
    assert ("8-bit layers choose" in caplog.text) == (bits == 8)
    losses = [entry["loss"] for entry in runs.logged("out") if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    shutil.copytree("out/checkpoint-8", "moved")
    assert json.loads(Path("moved/configuration.json").read_text())["adapter_cfg"]["quantization_bit"] == bits

    def distance(*flags):
        said = cli("export", "--ckpt_dir", "moved", "--merge_lora", "--output_dir", "m", "--exist_ok", *flags).err
        assert f"on its {bits}-bit base by" in said
        assert "quantization_config" not in Path("m/config.json").read_text()
        logits, wanted = transformers.AutoModelForCausalLM.from_pretrained("m")(IDS).logits, trained(IDS).logits
        return (logits - wanted).norm() / wanted.norm()

    assert distance("--dequantize") < {4: 1e-4, 8: 0.1}[bits]
    assert distance() > 1e-3
    assert f"in {bits} bits" in cli("infer", "--ckpt_dir", "moved", "--prompt", "Hi", "--max_new_tokens", 2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantization_bit 3", "choose from 4, 8"),
        ("--quantization_bit 4 --sft_type full", "cannot be trained"),
        ("--quantization_bit 8 --bnb_4bit_quant_type fp4", "without --quantization_bit 4"),
        ("--quantization_bit 4 --init_lora_weights pissa", "give one of the two"),
        ("--quantization_bit 4 --lora_modules_to_save mlp", "is quantized"),
        ("--init_lora_weights loftq", "choose from true"),
        ("--init_lora_weights pissa --lora_target_modules lm_head", "cannot adapt lm_head"),
        ("--lora_modules_to_save nothing", "has no 'nothing'"),
        ("--use_dora --sft_type full", "no effect"),
        ("--freeze_parameters 0.5", "no effect with --sft_type lora"),
        ("--sft_type full --freeze_parameters 2", "between 0 and 1"),
        ("--sft_type full --freeze_parameters 1", "nothing to train"),
        ("--sft_type full --freeze_parameters model.layer", "no parameter's name starts"),
        ("--sft_type full --freeze_parameters 0.1 --new_special_tokens <a>", "freezes the rows"),
        ("--new_special_tokens missing.txt", "no such file"),
        ("--new_special_tokens a", "ordinary text"),
        ("--new_special_tokens <a>,<b>", "not commas"),
        ("--new_special_tokens <a> --lora_modules_to_save lm_head", "add model.embed_tokens"),
        ("--init_lora_weights pissa --lora_rank 24", "only rank 16"),
        ("--module_lr head=1", "matches no trainable"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, sft, tmp_path):
    assert message in sft(*flags.split(), code=2).err.splitlines()[-1]
    assert not list(tmp_path.iterdir())
