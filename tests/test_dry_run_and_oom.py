"""`--dry_run` against the run that it plans, and steps that run out of memory."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import runs
import tiny
from ftswift import SwiftOptions, Trainer, sft_main
from ftswift.fast.gradient_checkpointing import run_checkpointed
from ftswift.fast.kernels import onednn
from ftswift.utils.disk_space import folder_size
from ftswift_backends.base import Backend


def number(text, pattern):
    return float(re.search(pattern, text)[1].replace(",", ""))


def size(text, pattern):
    value, unit = re.search(pattern.replace("SIZE", r"([\d.]+) ([KMG])iB"), text).groups()
    return float(value) * 1024 ** (1 + "KMG".index(unit))


class Counting(transformers.TrainerCallback):
    tokens = 0

    def on_train_begin(self, args, state, control, model, **_):
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, module, inputs):
        self.tokens += inputs[0].numel()


@pytest.mark.parametrize(
    "flags",
    [
        ["--lora_rank", "128"],
        ["--sft_type", "full", "--save_steps", "1"],
        pytest.param(["--use_dora", "--new_special_tokens", "<a>"], marks=pytest.mark.slow),
        pytest.param(["--init_lora_weights", "pissa", "--fast_path", "false"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_plan_needs_no_weights_and_agrees_with_its_run(flags, cli, model_folder, dataset):
    shutil.copytree(model_folder, "outline", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("outline/model.safetensors").write_text("not weights")
    words = ["--dataset", str(dataset), "--output_dir", "out", "--batch_size", "5", "--train_sampler_random", "false"]

    plan = cli("sft", "--model", "outline", *words, *flags, "--dry_run").out
    assert not Path("out").exists()
    result = sft_main(["--model", str(model_folder), *words, *flags], callbacks=[counting := Counting()])

    tokenizer = tiny.tokenizer()
    lengths = [len(tokenizer.apply_chat_template(row, return_dict=False)) for row in tiny.colour_rows()]
    padded = sum(len(lengths[at : at + 5]) * max(lengths[at : at + 5]) for at in range(0, len(lengths), 5))
    assert number(plan, r"Trainable: +([\d,]+)") == result["perf"]["trainable_parameters"]
    assert number(plan, r"Steps: +(\d+) of 5 rows") == result["global_step"]
    assert number(plan, r"Tokens: +about ([\d,]+)") == pytest.approx(sum(lengths), abs=len(lengths))
    if "--fast_path" in flags:
        assert "Tuned path: off" in plan
    else:
        assert number(plan, r"skips (\d+)%") == pytest.approx(100 * (1 - counting.tokens / padded), abs=2)
    one = size(plan, "at SIZE a checkpoint")
    small_files = 2**17
    assert one <= folder_size(Path(result["last_model_checkpoint"])) <= 1.4 * one + small_files
    assert size(plan, "up to SIZE") == pytest.approx(one * (3 if "--save_steps" in flags else 1), rel=0.05)


def test_a_plan_follows_the_engine_and_the_precision_without_launching(sft):
    def plan(*flags):
        return sft("--dry_run", *flags).out

    alone, sharded = plan("--sft_type", "full"), plan("--sft_type", "full", "--nproc_per_node", 4, "--fsdp")

    assert "16 rows, on 4 devices" in sharded
    for part in ("weights SIZE", "optimizer SIZE"):
        assert size(sharded, part) == pytest.approx(size(alone, part) / 4, rel=0.01)
    zero3 = plan("--sft_type", "full", "--nproc_per_node", 4, "--deepspeed", "zero3")
    assert size(zero3, "weights SIZE") == size(sharded, "weights SIZE")
    quantized, lora = plan("--quantization_bit", 4), plan()
    assert size(quantized, "weights SIZE") < size(lora, "weights SIZE")
    assert size(quantized, "activations SIZE") == size(lora, "activations SIZE")
    assert "Tuned path: off" in plan("--quantization_bit", 8)
    assert size(plan("--fast_path", "false", "--batch_size", 16), "activations SIZE") > size(plan(), "activations SIZE")


def test_a_plan_refuses_what_the_run_would_and_leaves_a_run_alone(sft):
    sft("--max_steps", 1)
    before = sorted(Path("out").rglob("*"))

    assert "no 'nothing'" in sft("--dry_run", "--lora_target_modules", "nothing", code=2).err
    assert "nothing" in sft("--dry_run", "--module_lr", "nothing=1e-3", code=2).err
    sft("--dry_run", "--overwrite_output_dir")
    assert sorted(Path("out").rglob("*")) == before


def test_a_plans_disk_covers_the_saves_of_each_new_best(sft, dataset):
    flags = ["--batch_size", 8, "--val_dataset", dataset, "--allow_val_overlap", "--eval_steps", 1]
    flags += ["--save_total_limit", 0]
    plan = sft("--dry_run", *flags).out
    sft(*flags)

    kept = len(list(Path("out").glob("checkpoint-*")))
    assert kept > 1
    assert size(plan, "up to SIZE") == pytest.approx(kept * size(plan, "at SIZE a checkpoint"), rel=0.05)


@pytest.mark.parametrize("flags", [[], ["--fast_path", "false"]], ids=["tuned", "plain"])
@pytest.mark.slow
def test_a_row_too_long_for_memory_is_refused_before_step_1_with_a_limit_that_works(flags, sft, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "free_memory", lambda self: 2**19)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("sky?", "blue"), tiny.chat("Count.", "1 " * 110)])

    error = sft(*flags, data=rows, code=2).err

    assert not list(Path("out").glob("*"))
    limit = int(number(error, r"The longest row has 2\d\d tokens .* --max_length (\d+)"))
    sft(*flags, "--max_length", limit, data=rows)


class SmallDevice(transformers.TrainerCallback):
    """From `step` on, a pass of over `tokens` asks the real allocator for too much, late in its backward pass."""

    def __init__(self, tokens, step=0):
        self.tokens, self.step, self.failures = tokens, step, 0

    def on_train_begin(self, args, state, control, model, **_):
        def watch(layer, inputs, output):
            if layer.training and output.requires_grad and state.global_step >= self.step:
                is_recomputed = getattr(layer.forward, "func", None) is run_checkpointed
                output.register_hook(lambda gradient: self._allocate(gradient, is_recomputed))

        next(m for name, m in model.named_modules() if name.endswith("layers.0")).register_forward_hook(watch)

    def _allocate(self, gradient, is_recomputed):
        if gradient.shape[1] > self.tokens * (4 if is_recomputed else 1):
            self.failures += 1
            torch.empty(2**60, dtype=torch.uint8)


def uneven_step(tmp_path, model, rows, device, batch=8, **options):
    arguments = tiny.training_arguments(
        tmp_path, per_device_train_batch_size=batch, gradient_accumulation_steps=8 // batch
    )
    recorder = tiny.StepRecorder()
    trainer = Trainer(
        model, arguments, tiny.padded, rows, callbacks=[recorder, device], swift_options=SwiftOptions(**options)
    )
    trainer.train()
    return trainer.state.log_history[0], recorder.gradients[0]


@pytest.mark.parametrize(("batch", "tokens"), [(8, 60), (2, 48), (8, 15)], ids=["split", "accumulated", "recomputed"])
def test_a_step_that_runs_out_of_memory_gives_the_same_gradients(batch, tokens, tmp_path):
    model, rows = (
        tiny.with_lora(tiny.model("llama")),
        sorted(tiny.token_rows(prefix=14), key=lambda r: len(r["labels"])),
    )
    expected = tiny.plain_step(model, rows)

    log, gradients = uneven_step(tmp_path, model, rows, device := SmallDevice(tokens), batch)

    assert device.failures
    tiny.assert_same_step((log["loss"], gradients), expected)


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": False}], ids=str)
def test_a_row_that_never_fits_ends_the_run_with_advice(options, tmp_path, caplog):
    with pytest.raises(RuntimeError, match="allocate memory"):
        uneven_step(tmp_path, tiny.model("llama"), tiny.token_rows(prefix=14), SmallDevice(2), **options)

    assert "does not fit in memory. Lower --max_length" in caplog.text


def test_a_step_goes_on_without_onednn_once_that_fails(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("could not create a primitive")  # what it says under `ulimit -v`

    monkeypatch.setattr(onednn, "prefers_onednn", lambda: True)
    monkeypatch.setattr(onednn, "_onednn_failed", False)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", refuse)
    model, rows = tiny.with_lora(tiny.model("llama")), tiny.token_rows(prefix=14)
    expected = tiny.plain_step(model, rows)

    log, gradients = uneven_step(tmp_path, model, rows, transformers.TrainerCallback())

    assert caplog.text.count("oneDNN failed") == 1
    tiny.assert_same_step((log["loss"], gradients), expected)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--token_budget", "512"]], ids=["estimated", "given"])
def test_the_lower_budget_is_stored_and_a_resumed_run_is_the_same_run(flags, tmp_path, model_folder, dataset):
    words = [
        *("--model", str(model_folder), "--dataset", str(dataset), "--output_dir", str(tmp_path), "--batch_size", "8"),
        *("--max_steps", "4", "--save_steps", "1", "--save_total_limit", "0", "--lora_dropout", "0.2"),
        *("--resume_from_checkpoint", "auto", "--logging_steps", "1", *flags),
    ]
    sft_main(words, callbacks=[SmallDevice(100, step=1)])
    whole, log = (tmp_path / "checkpoint-4/adapter_model.safetensors").read_bytes(), runs.logged(tmp_path)
    stored = [json.loads((tmp_path / f"checkpoint-{n}/sft_args.json").read_text())["ftswift"] for n in (1, 3)]
    shutil.rmtree(tmp_path / "checkpoint-4")

    sft_main(words, callbacks=[device := SmallDevice(100)])

    assert stored[1]["token_budget"] <= 100 < stored[0]["token_budget"]
    assert not device.failures
    assert (tmp_path / "checkpoint-4/adapter_model.safetensors").read_bytes() == whole
    assert runs.logged(tmp_path) == log
