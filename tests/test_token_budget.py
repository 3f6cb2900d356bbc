"""The token budget and the choice of devices at real sizes, on models without weights."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import tiny
from ftswift import InputError, SwiftOptions
from ftswift.fast.budget import memory_for_activations
from ftswift.fast.path import forecast_tuned_path
from ftswift.models.loading import check_device_map_for_training
from ftswift_backends.base import Backend
from ftswift_backends.choice import choose_engine
from ftswift_backends.state_sharding import StateSharding

GB, GPUS = 10**9, 8


@pytest.fixture(scope="module")
def llama_7b():
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig())


# The bytes for each parameter on one of N devices, as in the ZeRO paper (Rajbhandari et al., 2020) but in fp32.
@pytest.mark.parametrize(
    ("deepspeed", "fsdp_num", "state_bytes"),
    [
        (None, None, 12),
        ("zero1", None, 4 + 12 / GPUS),
        ("zero2", None, 16 / GPUS),
        ("zero2-offload", None, 4 / GPUS),
        (None, 4, 12 / 4),
    ],
)
def test_a_device_is_charged_its_own_share_of_the_state(deepspeed, fsdp_num, state_bytes, llama_7b):
    sharding = choose_engine(None, deepspeed, False, fsdp_num).state_sharding(GPUS)

    left = memory_for_activations(llama_7b, {torch.device("cuda", 0): 80 * GB}, sharding)

    assert left == pytest.approx(80 * GB - state_bytes * llama_7b.num_parameters())


@pytest.mark.parametrize("deepspeed", ["zero1", "zero2"])
def test_full_training_of_7b_on_eight_80_gb_devices_gets_thousands_of_tokens(deepspeed, llama_7b, tmp_path):
    sharding = choose_engine(None, deepspeed, False, None).state_sharding(GPUS)
    free, backend = 80 * GB - 4 * llama_7b.num_parameters(), Backend(torch.device("cpu"))

    with torch.autocast("cpu", torch.bfloat16):
        path = forecast_tuned_path(
            llama_7b,
            SwiftOptions(),
            tiny.training_arguments(tmp_path),
            backend,
            free,
            0,
            sharding=sharding,
            single_head_call=False,
        )

    assert path.limits.budget >= 2048


def test_a_model_over_several_devices_is_limited_by_the_fullest():
    first, second = torch.device("cuda", 0), torch.device("cuda", 1)
    weights = [
        SimpleNamespace(device=on, shape=torch.Size([size]), requires_grad=True)
        for on, size in ((first, GB), (second, 2 * GB))
    ]
    model = SimpleNamespace(parameters=lambda: weights)

    assert memory_for_activations(model, {first: 30 * GB, second: 50 * GB}, StateSharding()) == (30 - 12) * GB
    assert memory_for_activations(model, {first: 50 * GB, second: 30 * GB}, StateSharding()) == (30 - 24) * GB


def test_training_refuses_a_device_map_without_the_first_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    for allowed in (None, "auto", "cpu", "cuda", "cuda:0", '{"model": "cuda:1", "lm_head": "cuda:0"}'):
        check_device_map_for_training(allowed)

    for refused, indices in (("cuda:1", "1"), ('{"model": "cuda:3", "lm_head": "cuda:2"}', "2,3")):
        with pytest.raises(InputError, match=f"set CUDA_VISIBLE_DEVICES={indices},"):
            check_device_map_for_training(refused)
