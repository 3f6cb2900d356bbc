"""Fused layers in bf16 and fp16, with LoRA dropout and over a 4-bit base, against plain PEFT and fp32."""

import copy
import random

import pytest
import torch
import transformers

import tiny
from ftswift import SwiftOptions
from ftswift.fast import layers
from ftswift.fast.kernels import eager, onednn
from ftswift.fast.kernels.attention_cpu import BLOCKWISE
from ftswift.fast.path import build_tuned_path
from ftswift.models.quantization import disable_cpu_weight_repacking
from ftswift_backends.base import Backend

# The proportions of SmolLM2-135M and of Qwen3-0.6B.
SMOL = {"hidden_size": 96, "intermediate_size": 256, "head_dim": 32, "num_attention_heads": 3, "num_key_value_heads": 1}
SHAPES = {"llama": SMOL, "qwen2": SMOL, "qwen3": {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32}}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
IDS = random.Random(0).choices(range(20, tiny.VOCABULARY), k=160)
ROW = tiny.padded([{"input_ids": IDS, "labels": IDS}])


def stored(kind, dtype, depth=3):
    """Its weights are exact in that dtype and in fp32."""
    base = tiny.model(kind, num_hidden_layers=depth, initializer_range=0.05, **SHAPES[kind]).to(dtype)
    base.model.rotary_emb = type(base.model.rotary_emb)(base.config)  # a loaded model keeps these in fp32
    base.set_attn_implementation("sdpa")
    return base


def adapted(base, dropout=0.0):
    torch.manual_seed(1)
    return tiny.with_lora(base, lora_dropout=dropout, r=2, lora_alpha=2)


def tuned_path(model, dtype, folder):
    arguments = tiny.training_arguments(folder)
    with torch.autocast("cpu", dtype):
        path = build_tuned_path(model, SwiftOptions(), arguments, Backend(torch.device("cpu")), sample_rows=[IDS])
    assert path.tuned_model.optimizations.attention is BLOCKWISE
    assert path.activations.fused_layers == model.config.num_hidden_layers
    return path


def plain_step(model, dtype=None):
    """With the masks that `same_masks` gives the tuned path."""
    hooks = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            seed = torch.tensor(PROJECTIONS.index(name.split(".")[-3]), dtype=torch.int32) * 1000

            def drop(module, inputs, output, seed=seed):
                mask = eager.dropout(torch.ones_like(inputs[0][0]), seed, module.p)
                return inputs[0] * mask / (1 - module.p)

            hooks.append(module.register_forward_hook(drop))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = model.train()(**ROW).loss
    for hook in hooks:
        hook.remove()
    return flat_gradient(model, loss)


def tuned_step(model, dtype, path):
    model.train()
    (one,) = path.split(ROW)
    with path.patched(one):
        with torch.autocast("cpu", dtype):
            loss = path.tuned_model(one.micro_batch).total / one.labels
        return flat_gradient(model, loss)


def flat_gradient(model, loss):
    scale = 2**10  # as fp16 training does
    gradients = torch.autograd.grad(loss * scale, [weight for weight in model.parameters() if weight.requires_grad])
    return torch.cat([gradient.flatten().float() for gradient in gradients]) / scale


@pytest.fixture
def same_masks(monkeypatch):
    monkeypatch.setattr(layers, "draw_seeds", lambda count, device: torch.arange(count, dtype=torch.int32) * 1000)


def assert_as_near_as_plain(model, exact_model, dtype, folder):
    exact, plain = plain_step(exact_model), plain_step(model, dtype)
    tuned = tuned_step(model, dtype, tuned_path(model, dtype, folder))

    assert 0 < (tuned - exact).norm() <= 1.5 * (plain - exact).norm() < 0.1 * exact.norm()


@pytest.mark.usefixtures("same_masks")
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("qwen3", torch.bfloat16),
        pytest.param("qwen2", torch.float16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_adapters_gradient_is_as_near_to_fp32_as_plain_pefts(kind, dtype, dropout, tmp_path):
    model = adapted(stored(kind, dtype), dropout)

    assert_as_near_as_plain(model, copy.deepcopy(model).float(), dtype, tmp_path)


@pytest.mark.parametrize(("weights", "processor"), [(torch.float32, "avx2"), (torch.bfloat16, "avx512_bf16")], ids=str)
def test_so_is_that_of_full_training_on_any_processor(weights, processor, tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "_processor", lambda: processor)
    model = stored("qwen3", weights)

    assert_as_near_as_plain(model, copy.deepcopy(model).float(), torch.bfloat16, tmp_path)


@pytest.mark.usefixtures("same_masks")
def test_so_is_that_over_a_4_bit_base(tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    stored("qwen3", torch.bfloat16).save_pretrained(tmp_path / "base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=config, dtype=torch.bfloat16
    )
    disable_cpu_weight_repacking(base)
    exact_base = stored("qwen3", torch.bfloat16).float()
    for name, weight in base.named_parameters():
        if hasattr(weight, "quant_state"):
            exact_base.get_parameter(name).data = dequantize_4bit(weight.data, weight.quant_state).float()

    assert_as_near_as_plain(adapted(base, 0.2), adapted(exact_base, 0.2), torch.bfloat16, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 0.05])
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_bf16_keeps_under_45_percent_of_plain_pefts_bytes_for_backward(kind, dropout, tmp_path):
    """Of the decoder alone: plain logits would flatter the ratio."""
    model = adapted(stored(kind, torch.bfloat16, depth=28), dropout).train()
    path = tuned_path(model, torch.bfloat16, tmp_path)
    (one,) = path.split(ROW)

    with tiny.saved_for_backward(model) as plain, torch.autocast("cpu", torch.bfloat16):
        model.get_decoder()(ROW["input_ids"], use_cache=False)
    with tiny.saved_for_backward(model) as tuned, path.patched(one), torch.autocast("cpu", torch.bfloat16):
        path.tuned_model(one.micro_batch)

    assert 0 < tuned.bytes <= 0.45 * plain.bytes
    assert tuned.bytes == pytest.approx(len(IDS) * path.activations.layers * path.activations.saved_per_layer, rel=0.05)


def test_dropout_masks_have_the_rate_asked_for_and_no_pattern():
    torch.manual_seed(0)
    masks = torch.stack([eager.dropout(torch.ones(512, 512), seed, 0.1) for seed in layers.draw_seeds(4, "cpu")])
    centred = masks - 0.9

    assert (masks.mean((1, 2)) - 0.9).abs().max() < 0.003
    assert max((masks.mean(dim) - 0.9).abs().max() for dim in (1, 2)) < 0.07
    for neighbours in (centred.roll(1, dim) for dim in range(3)):
        assert (centred * neighbours).mean().abs() / 0.09 < 0.005
