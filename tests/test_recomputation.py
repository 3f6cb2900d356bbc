"""Gradient checkpointing: the activations saved for backward against the estimate, and which layers recompute."""

import random
from dataclasses import replace

import pytest
import torch

import tiny
from ftswift import GaLoreConfig, SwiftOptions, Trainer
from ftswift.fast.budget import ActivationBytes
from ftswift.fast.gradient_checkpointing import NO_RECOMPUTATION, Recomputation
from ftswift.fast.path import build_tuned_path
from ftswift_backends.base import Backend

CPU = torch.device("cpu")
LAYERS = 8


def deep_model(kind="llama", **lora):
    base = tiny.model(kind, num_hidden_layers=LAYERS, hidden_size=64, intermediate_size=192, head_dim=16)
    base.set_attn_implementation("eager" if kind == "gemma2" else "sdpa")
    return tiny.with_lora(base, **lora).train()


def path_of(model, folder, **options):
    return build_tuned_path(model, SwiftOptions(**options), tiny.training_arguments(folder), Backend(CPU))


def row_of(tokens):
    ids = random.Random(0).choices(range(20, tiny.VOCABULARY), k=tokens + 1)
    return tiny.padded([{"input_ids": ids, "labels": ids}])


def run(path, one):
    """The bytes kept, and the gradients."""
    torch.manual_seed(0)
    model = path.tuned_model.model
    model.zero_grad()
    with path.patched(one):
        with tiny.saved_for_backward(model) as kept:
            loss = path.tuned_model(one.micro_batch).total
        loss.backward()
    return kept.bytes, tiny.gradients(model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_longer_row_recomputes_more_layers_and_keeps_within_memory(kind, tmp_path):
    path, recomputed = path_of(deep_model(kind, lora_dropout=0.1), tmp_path, token_budget=50), []

    for tokens in (50, 60, 100, 150):
        (one,) = path.split(row_of(tokens))
        kept, gradients = run(path, one)
        recomputed.append(one.recomputation.layers)

        assert path.activation_memory / 5 < kept <= path.activation_memory
        torch.testing.assert_close(gradients, run(path, replace(one, recomputation=NO_RECOMPUTATION))[1])
    assert 0 == recomputed[0] < recomputed[1] < recomputed[2] < recomputed[3]
    assert recomputed[2] < LAYERS


def test_inputs_go_to_the_host_only_when_recomputing_every_layer_is_not_enough(tmp_path):
    path = path_of(deep_model(lora_dropout=0.1), tmp_path, token_budget=20)
    assert path.recomputation_for(10**6) == Recomputation(LAYERS)  # a CPU has no other memory
    path = replace(path, max_recomputation=Recomputation(LAYERS, offload=True))
    (short,), (long,) = path.split(row_of(50)), path.split(row_of(200))

    (offloaded, gradients), (on_device, expected) = (
        run(path, long),
        run(path, replace(long, recomputation=Recomputation(LAYERS))),
    )

    assert long.recomputation.offload
    assert not short.recomputation.offload
    assert on_device - offloaded == LAYERS * 200 * path.activations.layer_input
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def test_an_optimizer_with_little_state_leaves_more_memory(tmp_path, monkeypatch):
    model = deep_model().unload().requires_grad_()
    monkeypatch.setattr(Backend, "free_memory", lambda self: 12 * model.num_parameters())

    assert (
        path_of(model, tmp_path).activation_memory
        == 0
        < path_of(model, tmp_path, galore_config=GaLoreConfig(rank=4)).activation_memory
    )


def test_gradient_checkpointing_reaches_fused_layers(tmp_path):
    def kept(**options):
        model, arguments = deep_model(), tiny.training_arguments(tmp_path)
        with tiny.saved_for_backward(model) as found:
            tiny.trainer_steps(Trainer, model, tiny.token_rows(), arguments, swift_options=SwiftOptions(**options))
        return found.bytes

    assert kept(gradient_checkpointing=True) < kept() / 5


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "phi3"])
def test_the_estimate_for_plain_layers_is_an_upper_one_within_a_factor_of_3(kind, dropout, dtype):
    model = tiny.with_lora(deep_model(kind).unload().to(dtype), lora_dropout=dropout).train()

    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), tiny.saved_for_backward(model) as kept:
        estimate = ActivationBytes.estimate(model, CPU, fused=False, all_logits=False).per_token(NO_RECOMPUTATION)
        model.get_decoder()(row_of(199)["input_ids"], use_cache=False)

    assert estimate / 3 < kept.bytes / 200 < estimate
