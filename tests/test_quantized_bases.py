"""Bases that are stored quantized. The tests pack MXFP4 and FP8 themselves, and so know the values."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

import tiny
from ftswift.arguments.model import LoadOptions, ModelSourceOptions
from ftswift.models.deferred_weights import DeferredWeights
from ftswift.models.loading import load_model
from ftswift.models.source import locate_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
BLOCK = 16
TRAIN = ["--model", "base", "--max_steps", 2, "--batch_size", 4, "--learning_rate", 0.003, "--dataset_test_ratio", 0.2]
EXPORT = ["export", "--ckpt_dir", "out", "--merge_lora", "true", "--output_dir", "merged"]
load = transformers.AutoModelForCausalLM.from_pretrained


def as_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return weight, {name: weight}
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(121, 125, codes.shape[:-1], dtype=torch.uint8)
    values = E2M1[(codes & 7).long()] * (1 - 2 * (codes >> 3).float()) * 2 ** (scales[..., None].float() - 127)
    packed = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    return values.flatten(2).transpose(1, 2).contiguous(), packed


def as_fp8(name, weight):
    """As in DeepSeek-V3, the rows of `kv_a_proj_with_mqa` are no multiple of the block."""
    if "_proj" not in name:
        return weight, {name: weight}
    codes = (weight * 100).to(torch.float8_e4m3fn)
    scales = (torch.rand([-(-size // BLOCK) for size in weight.shape]) + 0.5) / 100
    values = codes.float() * torch.kron(scales, torch.ones(BLOCK, BLOCK))[: len(weight), : weight.shape[1]]
    return values, {name: codes, f"{name}_scale_inv": scales}


FORMS = {
    "mxfp4": ("gpt_oss", as_mxfp4, {}),
    "fp8": ("deepseek_v3", as_fp8, {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}),
}


def declare(folder, **settings):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


def save_quantized(form):
    """Writes `base`, and `plain` with the same values."""
    kind, quantize, settings = FORMS[form]
    for folder in ("base", "plain"):
        tiny.save(folder, kind)
    both = {name: quantize(name, weight.clone()) for name, weight in load_file("base/model.safetensors").items()}
    save_file({name: values for name, (values, _) in both.items()}, "plain/model.safetensors")
    save_file({name: part for _, parts in both.values() for name, part in parts.items()}, "base/model.safetensors")
    declare("base", quant_method=form, **settings)


def save_bitsandbytes(**settings):
    tiny.save("plain", "llama", hidden_size=64, intermediate_size=128, initializer_range=0.05)
    load("plain", quantization_config=transformers.BitsAndBytesConfig(**settings)).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_loading_dequantizes(form, by_layer, cli):
    save_quantized(form)
    deferred = DeferredWeights([]) if by_layer else None

    model = load_model(
        locate_model(ModelSourceOptions(model="base")), LoadOptions(dtype="fp32"), None, deferred=deferred
    )
    if deferred:
        deferred.read_into(model)

    torch.testing.assert_close(model.state_dict(), load("plain").state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_lora_trains_answers_and_merges_by_streaming(form, sft, cli):
    save_quantized(form)

    assert f"(from {form.upper()})" in sft(*TRAIN).err
    cli("infer", "--ckpt_dir", "out", "--prompt", "sky?", "--max_new_tokens", 2)
    merging = cli(*EXPORT).err

    assert "Verified" in merging and "through PEFT" not in merging
    assert load_file("merged/model.safetensors").keys() == load_file("plain/model.safetensors").keys()
    expected = PeftModel.from_pretrained(load("plain"), "out/checkpoint-2").merge_and_unload()
    torch.testing.assert_close(load("merged").state_dict(), expected.state_dict())
    assert "quantization_config" not in Path("merged/config.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_full_checkpoint_is_a_plain_model(form, sft):
    save_quantized(form)

    sft(*TRAIN, "--sft_type", "full", "--learning_rate", 1e-6)

    assert "quantization_config" not in Path("out/checkpoint-2/config.json").read_text()
    saved, plain = (load_file(f"{folder}/model.safetensors") for folder in ("out/checkpoint-2", "plain"))
    torch.testing.assert_close(saved, plain, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_qlora_takes_an_fp8_base(sft, cli):
    save_quantized("fp8")

    sft(*TRAIN, "--quantization_bit", 4)

    assert "Verified" in cli(*EXPORT, "--dequantize", "true").err


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["4 bits", "8 bits"],
)
def test_an_adapter_on_a_bitsandbytes_base_answers_scores_and_merges(settings, sft, cli):
    save_bitsandbytes(**settings)

    sft(*TRAIN)
    cli("infer", "--ckpt_dir", "out", "--prompt", "sky?", "--max_new_tokens", 2)
    cli("eval", "--ckpt_dir", "out", "--max_new_tokens", 2)
    merging = cli(*EXPORT).err

    assert "Verified" in merging and "through PEFT" not in merging
    expected = PeftModel.from_pretrained(load("base").dequantize(torch.float32), "out/checkpoint-2").merge_and_unload()
    torch.testing.assert_close(load("merged").state_dict(), expected.state_dict())
    assert "stored in" in cli(*EXPORT[:-2], "--dequantize", "false", code=2).err
    assert "cannot train with --sft_type full" in sft(*TRAIN, "--sft_type", "full", "--output_dir", "full", code=2).err


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_other_methods_are_refused_by_name(method, sft, cli):
    declare(tiny.save("base", "llama"), quant_method=method, bits=4)

    for refusal in (
        sft("--model", "base", code=2),
        sft("--model", "base", "--dry_run", code=2),
        cli("infer", "--model", "base", "--prompt", "sky?", code=2),
    ):
        assert f"is quantized with {method.upper()}" in refusal.err


@pytest.mark.parametrize(("form", "suffix"), [("fp8", "_scale_inv"), ("mxfp4", "_scales")])
def test_a_missing_scale_is_refused(form, suffix, cli):
    save_quantized(form)
    stored = {name: tensor.clone() for name, tensor in load_file("base/model.safetensors").items()}
    del stored[next(name for name in stored if name.endswith(suffix))]
    save_file(stored, "base/model.safetensors")

    assert "is missing or does not fit" in cli("infer", "--model", "base", "--prompt", "sky?", code=2).err
