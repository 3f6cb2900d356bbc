"""Which modules and parameters get an adapter."""

import json
import logging

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper

import tiny
from ftswift import InputError
from ftswift.arguments.model import LoraOptions
from ftswift.models.lora import attach_lora, describe_trainable


@pytest.mark.parametrize("targets", [("all-linear",), ("ALL", "lm_head")])
@pytest.mark.parametrize("kind", ["mamba", *tiny.HYBRIDS])
def test_default_targets_leave_out_what_mambas_kernels_read_directly(kind, targets):
    model = attach_lora(tiny.model(kind, tie_word_embeddings=False), LoraOptions(lora_target_modules=targets), [])

    adapted = {name.rpartition(".")[2] for name in model.targeted_module_names}
    assert "in_proj" in adapted and "out_proj" not in adapted


def test_naming_one_of_those_gets_a_whole_sentence():
    with pytest.raises(InputError, match=r"'out_proj' is incompatible .*'falcon_h1'\)\. Check --lora_target_modules"):
        attach_lora(tiny.model("falcon_h1"), LoraOptions(lora_target_modules=("out_proj",)), [])


ATTENTION = "k_proj, o_proj, q_proj"
DOWN, GATE_UP = "experts.down_proj", "experts.gate_up_proj"
CHOICES = {
    "default": ({}, f"down_proj, {DOWN}, {GATE_UP}, gate_proj, {ATTENTION}, up_proj, v_proj"),
    "attention": ({"lora_target_modules": ("q_proj", "v_proj")}, "q_proj, v_proj"),
    "experts": ({"lora_target_modules": ("experts",)}, f"{DOWN}, {GATE_UP}"),
    "a layer's name": ({"lora_target_modules": ("gate_proj",)}, f"{GATE_UP}, gate_proj"),
    "only the experts' layer": ({"lora_target_modules": ("experts.up_proj",)}, GATE_UP),
    "the router": ({"lora_target_modules": ("gate", "q_proj")}, "gate.weight, q_proj"),
    "parameters": ({"lora_target_modules": ("q_proj",), "target_parameters": (DOWN,)}, f"{DOWN}, q_proj"),
    "left out": ({"target_parameters": ("none",)}, f"down_proj, gate_proj, {ATTENTION}, up_proj, v_proj"),
    "dora": ({"use_dora": True}, f"down_proj, gate_proj, {ATTENTION}, up_proj, v_proj"),
    "dropout": ({"lora_target_modules": ("q_proj", "experts"), "lora_dropout": 0.05}, f"{DOWN}, {GATE_UP}, q_proj"),
    "trained whole": ({"lora_modules_to_save": ("mlp",)}, f"{ATTENTION}, v_proj"),
}


def mixture():
    """With a dense layer and shared experts, and enough targets for PEFT to shorten their names."""
    return tiny.model("glm4_moe", num_hidden_layers=3)


@pytest.mark.parametrize(("options", "adapted"), CHOICES.values(), ids=CHOICES)
def test_experts_can_be_named_or_left_out_and_stock_peft_loads_the_same(options, adapted, tmp_path):
    model = attach_lora(mixture(), LoraOptions(**options), [])
    model.save_pretrained(tmp_path)

    assert describe_trainable(model).endswith(f"LoRA on {adapted}")
    torch.testing.assert_close(PeftModel.from_pretrained(mixture(), tmp_path).state_dict(), model.state_dict())
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    again = attach_lora(mixture(), LoraOptions(**options), [], saved_config=saved)
    assert again.state_dict().keys() == model.state_dict().keys()


def test_what_the_experts_cannot_have_is_said_and_the_other_layers_have_it(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ftswift"), "propagate", True)
    with caplog.at_level(logging.INFO, "ftswift"):
        model = attach_lora(mixture(), LoraOptions(lora_dropout=0.05), [])
        attach_lora(mixture(), LoraOptions(init_lora_weights="pissa", lora_rank=2), [])

    layers = [each for each in model.modules() if isinstance(each, LoraLayer) and not isinstance(each, ParamWrapper)]
    assert {layer.lora_dropout["default"].p for layer in layers} == {0.05}
    assert f"--lora_dropout to {DOWN} and {GATE_UP}" in caplog.text
    assert f"--init_lora_weights pissa to {DOWN} and {GATE_UP}, which get no adapter" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_parameters": ("q_proj.weight",)}, f"no matrix 'q_proj.weight', only {DOWN} and"),
        ({"lora_target_modules": ("experts",), "use_dora": True}, "cannot apply --use_dora"),
        ({"lora_target_modules": ("expert",)}, "has no 'expert'"),
    ],
)
def test_targets_that_cannot_be_adapted_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        attach_lora(mixture(), LoraOptions(**options), [])
