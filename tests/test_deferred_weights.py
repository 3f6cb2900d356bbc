"""Loading a layer at a time, as under FSDP2, against transformers' own `from_pretrained`."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny
from ftswift import InputError
from ftswift.arguments.model import LoadOptions, LoraOptions, ModelSourceOptions
from ftswift.models.deferred_weights import DeferredWeights
from ftswift.models.loading import load_model
from ftswift.models.lora import attach_lora
from ftswift.models.source import locate_model
from ftswift.models.weight_files import StoredTensor
from ftswift_backends.layers import repeated_layers


def load(folder, deferred=None, dtype="fp32"):
    source = locate_model(ModelSourceOptions(model=str(folder)))
    return load_model(source, LoadOptions(dtype=dtype), None, deferred=deferred)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "t5"])
def test_no_layer_is_read_before_its_turn_and_the_model_is_the_same(kind, tmp_path, monkeypatch):
    stock = tiny.model(kind).bfloat16()
    stock.generation_config.max_new_tokens = 7
    stock.save_pretrained(tmp_path / "base")
    read, original = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda self: read.append(self) or original(self))

    model = load(tmp_path / "base", deferred := DeferredWeights([]))

    assert not [each.name for each in read if len(each.shape) > 1 and ".0." in each.name]
    for layer in repeated_layers(model):
        read.clear()
        deferred.read_into(layer)
        matrices = sum(weight.numel() for weight in layer.parameters() if weight.ndim > 1)
        assert sum(torch.Size(each.shape).numel() for each in read) == matrices
    expected = type(stock).from_pretrained(tmp_path / "base", dtype=torch.float32)
    for tensors in ("state_dict", "named_buffers"):
        torch.testing.assert_close(dict(getattr(model, tensors)()), dict(getattr(expected, tensors)()), rtol=0, atol=0)
    assert model.config.to_dict() == expected.config.to_dict() and model.generation_config.max_new_tokens == 7
    assert model.num_parameters() == expected.num_parameters()  # so tied weights are tied
    model.save_pretrained(tmp_path / "saved")
    assert (
        load_file(tmp_path / "saved/model.safetensors").keys() == load_file(tmp_path / "base/model.safetensors").keys()
    )


@pytest.mark.parametrize(("kind", "targets", "whole"), [("llama", "q_proj", "down_proj"), ("gpt2", "c_attn", "c_fc")])
def test_dora_and_modules_to_save_start_from_the_real_weights(kind, targets, whole, tmp_path):
    tiny.model(kind).save_pretrained(tmp_path)
    options = LoraOptions(use_dora=True, lora_target_modules=(targets,), lora_modules_to_save=(whole,))
    models = []
    for deferred in (None, DeferredWeights([whole])):
        base = load(tmp_path, deferred, "bf16")
        transformers.set_seed(0)
        models.append(attach_lora(base, options, []))

    deferred.read_into(models[1])

    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_a_missing_or_misshapen_weight_is_refused_as_it_is_otherwise(tmp_path):
    model, name = tiny.model("llama"), "model.layers.1.mlp.up_proj.weight"
    for message, changed in (("lacks 1 of the weights", {}), ("cannot be loaded", {name: torch.zeros(3, 3)})):
        state = {key: value for key, value in model.state_dict().items() if key != name} | changed
        model.save_pretrained(tmp_path, state_dict=state)
        with pytest.raises(InputError, match=message):
            load(tmp_path, DeferredWeights([]))
