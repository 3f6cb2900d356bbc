"""Which modules and parameters get an adapter."""

import pytest

import tiny
from ftswift import InputError
from ftswift.arguments.model import LoraOptions
from ftswift.models.lora import attach_lora


@pytest.mark.parametrize("targets", [("all-linear",), ("ALL", "lm_head")])
@pytest.mark.parametrize("kind", ["mamba", *tiny.HYBRIDS])
def test_default_targets_leave_out_what_mambas_kernels_read_directly(kind, targets):
    model = attach_lora(tiny.model(kind, tie_word_embeddings=False), LoraOptions(lora_target_modules=targets), [])

    adapted = {name.rpartition(".")[2] for name in model.targeted_module_names}
    assert "in_proj" in adapted and "out_proj" not in adapted


def test_naming_one_of_those_gets_a_whole_sentence():
    with pytest.raises(InputError, match=r"'out_proj' is incompatible .*'falcon_h1'\)\. Check --lora_target_modules"):
        attach_lora(tiny.model("falcon_h1"), LoraOptions(lora_target_modules=("out_proj",)), [])
