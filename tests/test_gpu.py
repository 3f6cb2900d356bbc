"""Checks for a CUDA host, with random weights and no network: `scripts/gpu`. Each also runs on the CPU."""

import copy
import json
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import engine_runs
import runs
import tiny
from ftswift import sft_main


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    assert request.param == "cpu" or torch.cuda.is_available(), "this host has no CUDA device"
    return request.param


def distance(gradients, exact):
    return torch.cat([(gradients[name].float().cpu() - wanted).flatten() for name, wanted in exact.items()]).norm()


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_in_bf16_the_tuned_path_is_as_near_to_fp32_as_the_plain_one(device, kind, tmp_path, caplog):
    rows, model = tiny.token_rows(8, prefix=12), tiny.with_lora(tiny.model(kind, hidden_size=128, head_dim=32))
    exact_loss, exact = tiny.plain_step(model, rows)
    arguments = tiny.training_arguments(tmp_path, bf16=True, use_cpu=device == "cpu")

    with caplog.at_level("INFO", "ftswift"):
        ((loss, tuned),) = tiny.trainer_steps(runs.MyTrainer, copy.deepcopy(model), rows, arguments)
    ((_, plain),) = tiny.trainer_steps(transformers.Trainer, copy.deepcopy(model), rows, arguments)

    assert "Tuned path: on (no padding" in caplog.text
    assert next(iter(tuned.values())).device.type == device
    assert loss == pytest.approx(exact_loss, rel=1e-2)
    assert 0 < distance(tuned, exact) < 2 * distance(plain, exact)


def run_on(device, inputs, output, tuner, *more):
    precision = ["--use_cpu"] if device == "cpu" else ["--dtype", "bf16"]
    return sft_main(engine_runs.flags(inputs, output, tuner, 1, "--max_steps", 6, *precision, *more))


def test_the_logged_memory_is_the_devices_own_figure(device, tmp_path):
    result = run_on(device, engine_runs.write_inputs(tmp_path), tmp_path / "out", "lora")

    logged = [entry["memory(GiB)"] * 2**30 for entry in result["log_history"] if "loss" in entry][-1]
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() - 2**20 <= logged <= torch.cuda.max_memory_reserved() + 2**20
    else:
        assert psutil.Process().memory_info().rss / 2 <= logged <= psutil.virtual_memory().total


@pytest.mark.parametrize("tuner", engine_runs.TUNERS)
def test_a_resumed_run_follows_the_whole_one(device, tuner, tmp_path):
    inputs, dropout = engine_runs.write_inputs(tmp_path), ["--lora_dropout", 0.2] * (tuner == "lora")
    run_on(device, inputs, tmp_path / "whole", tuner, *dropout)

    saved = tmp_path / "whole/checkpoint-3"
    run_on(device, inputs, tmp_path / "resumed", tuner, *dropout, "--resume_from_checkpoint", saved)

    assert json.loads(Path(saved, "sft_args.json").read_text())["use_cpu"] == (device == "cpu")
    # Not bit for bit: some CUDA kernels sum in any order.
    whole, resumed = (engine_runs.figures(tmp_path / name) for name in ("whole", "resumed"))
    assert resumed == pytest.approx(whole, abs=5e-3)
