"""Checks for a CUDA host, with random weights and no network: `scripts/gpu`. Those with `device` also run on a CPU."""

import copy
import json
import math
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import engine_runs
import online_runs
import preference_runs
import runs
import tiny
import triton_checks
from ftswift import SwiftOptions, Trainer, sft_main
from ftswift.fast.gradient_checkpointing import Recomputation
from ftswift.fast.path import build_tuned_path
from ftswift_backends.base import Backend
from ftswift_cli.main import main

ALL_PARTS_ON = "Tuned path: on (no padding"
# Wide enough for every CUDA kernel and for 4-bit blocks.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    assert request.param == "cpu" or torch.cuda.is_available(), "this host has no CUDA device"
    return request.param


def distance(gradients, exact):
    return torch.cat([(gradients[name].float().cpu() - wanted).flatten() for name, wanted in exact.items()]).norm()


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma2"])
def test_in_bf16_the_tuned_path_is_as_near_to_fp32_as_the_plain_one(device, kind, tmp_path, caplog):
    rows, model = tiny.token_rows(8, prefix=12), tiny.with_lora(tiny.model(kind, **WIDE))
    exact_loss, exact = tiny.plain_step(model, rows)
    arguments = tiny.training_arguments(tmp_path, bf16=True, use_cpu=device == "cpu")

    with caplog.at_level("INFO", "ftswift"):
        ((loss, tuned),) = tiny.trainer_steps(runs.MyTrainer, copy.deepcopy(model), rows, arguments)
    ((_, plain),) = tiny.trainer_steps(transformers.Trainer, copy.deepcopy(model), rows, arguments)

    assert ALL_PARTS_ON in caplog.text
    assert next(iter(tuned.values())).device.type == device
    assert loss == pytest.approx(exact_loss, rel=1e-2)
    assert 0 < distance(tuned, exact) <= 1.5 * distance(plain, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_triton_kernels(dtype):
    from ftswift.fast.kernels.triton_ops import TRITON

    triton_checks.assert_right(TRITON, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("tuner", engine_runs.TUNERS)
def test_between_logs_the_host_never_waits_for_the_device(tuner, tmp_path):
    model = tiny.model("qwen3", **WIDE)
    model = tiny.with_lora(model.bfloat16(), lora_dropout=0.1) if tuner == "lora" else model
    settings = {"per_device_train_batch_size": 4, "logging_steps": 5, "max_grad_norm": 1.0, "learning_rate": 1e-3}
    arguments = tiny.training_arguments(tmp_path, bf16=True, use_cpu=False, **settings)
    mode = torch.cuda.set_sync_debug_mode
    watching = runs.At({2: lambda: mode("error"), 4: lambda: mode("default")})

    try:
        assert Trainer(model, arguments, tiny.padded, tiny.token_rows(20, 9), callbacks=[watching]).train()[0] == 5
    finally:
        mode("default")


@pytest.mark.gpu
def test_offloading_frees_the_layers_inputs_and_changes_no_gradient(tmp_path):
    model, tokens, layers = tiny.with_lora(tiny.model("qwen3", num_hidden_layers=16, **WIDE).bfloat16()), 4096, 16
    ids, held, gradients = random.Random(0).choices(range(20, tiny.VOCABULARY), k=tokens + 1), [], []
    arguments, backend = tiny.training_arguments(tmp_path, use_cpu=False), Backend(torch.device("cuda"))
    with torch.autocast("cuda", torch.bfloat16):
        path = build_tuned_path(model.cuda().train(), SwiftOptions(token_budget=128), arguments, backend)
    (one,) = path.split(tiny.padded([{"input_ids": ids, "labels": ids}]))

    for each in (replace(one, recomputation=Recomputation(layers)), one):
        model.zero_grad()
        with path.patched(each):
            with torch.autocast("cuda", torch.bfloat16):
                loss = path.tuned_model(each.micro_batch).total
            held.append(torch.cuda.memory_allocated())
            loss.backward()
        gradients.append({name: gradient.cpu() for name, gradient in tiny.gradients(model).items()})

    assert held[0] - held[1] > 0.8 * layers * tokens * path.activations.layer_input
    tiny.assert_same_step((1, gradients[1]), (1, gradients[0]), tolerance=0.02)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = engine_runs.write_inputs(tmp_path_factory.mktemp("inputs"))
    tiny.save(folder / "model", "qwen3", **WIDE)
    return folder


def flags_for(device, inputs, output, tuner, *more):
    settings = ["--max_steps", 6, "--dtype", "bf16", *["--use_cpu"] * (device == "cpu"), *more]
    return engine_runs.flags(inputs, output, tuner, 1, *settings)


def run_on(device, inputs, output, tuner, *more):
    return sft_main(flags_for(device, inputs, output, tuner, *more))


def in_a_process(*words):
    """For what lasts as long as a process does. Returns its log."""
    command = [sys.executable, "-c", "import sys; from ftswift_cli.main import main; sys.exit(main(sys.argv[1:]))"]
    done = subprocess.run([*command, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_users_commands(device, inputs, tmp_path, capsys):
    out, merged, validation = tmp_path / "out", tmp_path / "merged", inputs / "validation.jsonl"
    for command in (
        ["sft", *flags_for(device, inputs, out, "lora", "--lora_dropout", 0.05)],
        ["eval", "--ckpt_dir", out, "--val_dataset", validation, "--max_new_tokens", 4],
        ["infer", "--ckpt_dir", out, "--prompt", "sky", "--max_new_tokens", 4],
        ["export", "--ckpt_dir", out, "--merge_lora", "--output_dir", merged],
    ):
        assert main([str(word) for word in command]) == 0

    log = capsys.readouterr().err
    assert "fused layers" in log
    assert "Verified" in log


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tuner", "flags"),
    [
        ("lora", ["--quantization_bit", 4, "--lora_dropout", 0.05]),
        ("lora", ["--dtype", "fp16"]),
        ("full", ["--dtype", "fp16"]),
        ("full", ["--dtype", "fp32"]),
        ("lora", ["--torch_compile", "true"]),
        ("full", ["--use_galore", "--galore_rank", 8, "--optim", "adamw_8bit"]),
        ("lora", ["--deepspeed", "zero2"]),
        ("full", ["--deepspeed", "zero3"]),
    ],
    ids=str,
)
def test_each_method_follows_its_plain_path(tuner, flags, inputs, tmp_path):
    flags = [*flags, "--learning_rate", 1e-3]
    log = in_a_process("sft", *flags_for("cuda", inputs, tmp_path / "tuned", tuner, *flags))
    plain_flags = [*flags, "--fast_path", "false", "--torch_compile", "false"]
    in_a_process("sft", *flags_for("cuda", inputs, tmp_path / "plain", tuner, *plain_flags))

    assert ("Tuned path: on," if "zero3" in flags else ALL_PARTS_ON) in log
    tuned, plain = (engine_runs.logged_metric(tmp_path / name) for name in ("tuned", "plain"))
    assert tuned == pytest.approx(plain, rel=0.02)
    assert tuned[6] < tuned[1]


@pytest.mark.filterwarnings("error:FSDP2-wrapped")
def test_fsdp2_on_one_rank_gives_the_plain_gradients(device, tmp_path, caplog):
    """Through its class, since `--fsdp` asks for two."""
    from ftswift.trainer.run_setup import RunSetup
    from ftswift_backends.native import FsdpBackend

    rows, model = tiny.token_rows(8, prefix=12), tiny.with_lora(tiny.model("qwen3", **WIDE))
    expected = tiny.plain_step(model, rows)
    arguments = tiny.training_arguments(tmp_path, bf16=True, use_cpu=device == "cpu")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl", store=store, rank=0, world_size=1)
    try:
        setup = RunSetup(backend=FsdpBackend(arguments.device, Backend(arguments.device).ranks))
        with caplog.at_level("INFO", "ftswift"):
            ((loss, gradients),) = tiny.trainer_steps(Trainer, model, rows, arguments, run_setup=setup)
        whole = {name: gradient.full_tensor().cpu() for name, gradient in gradients.items()}
    finally:
        torch.distributed.destroy_process_group()

    assert ALL_PARTS_ON in caplog.text
    tiny.assert_same_step((loss, whole), expected, tolerance=0.08)


def test_the_logged_memory_is_what_the_device_reports(device, inputs, tmp_path):
    result = run_on(device, inputs, tmp_path / "out", "lora")

    logged = [entry["memory(GiB)"] * 2**30 for entry in result["log_history"] if "loss" in entry][-1]
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() - 2**20 <= logged <= torch.cuda.max_memory_reserved() + 2**20
    else:
        assert psutil.Process().memory_info().rss / 2 <= logged <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("device", "tuner"),
    [
        pytest.param("cpu", "lora", marks=pytest.mark.slow),
        *(pytest.param("cuda", tuner, marks=pytest.mark.gpu) for tuner in engine_runs.TUNERS),
    ],
)
def test_with_full_determinism_a_resumed_run_is_bit_identical(device, tuner, inputs, tmp_path):
    flags, saved = ["--full_determinism", *["--lora_dropout", 0.2] * (tuner == "lora")], tmp_path / "whole/checkpoint-3"

    for name, more in (("whole", []), ("resumed", ["--resume_from_checkpoint", saved])):
        assert ALL_PARTS_ON in in_a_process("sft", *flags_for(device, inputs, tmp_path / name, tuner, *flags, *more))

    assert json.loads(Path(saved, "sft_args.json").read_text())["use_cpu"] == (device == "cpu")
    engine_runs.assert_same_weights(tmp_path / "resumed/checkpoint-6", tmp_path / "whole/checkpoint-6")


def test_post_training_runs_in_bf16(device, tmp_path):
    folder = online_runs.write_inputs(tmp_path)
    pairs = preference_runs.write(folder / "pairs.jsonl", preference_runs.pair_rows(6))
    commands = {method: online_runs.flags(folder, method) for method in ("grpo", "gkd")}
    commands["dpo"] = [
        "--model",
        str(folder / "model"),
        "--dataset",
        str(pairs),
        "--logging_steps",
        "1",
        "--report_to",
        "none",
    ]
    common = ["--dtype", "bf16", "--use_cpu", device == "cpu", "--adapters", folder / "sft"]

    logs = {
        name: preference_runs.train(words, folder / name, *common)["log_history"] for name, words in commands.items()
    }

    assert logs["dpo"][0]["loss"] == pytest.approx(math.log(2), abs=0.02)
    assert logs["grpo"][0]["kl"] < 0.01 and max(it["sampling/logp_difference"] for it in logs["grpo"][:4]) < 0.05
    assert 0 < logs["gkd"][3]["loss"] < math.log(2) and all(it[0]["grad_norm"] > 0 for it in logs.values())
