"""The self-check in half precision: what it rejects, and what then runs instead."""

import json
import logging
from dataclasses import replace

import pytest
import torch

import runs
import tiny
import wrong_kernels
from ftswift import Trainer
from ftswift.fast import self_check
from ftswift.fast.kernels import attention_varlen, choice
from ftswift.fast.kernels.attention import PER_ROW
from ftswift.fast.kernels.attention_cpu import BLOCKWISE
from ftswift.fast.kernels.attention_flex import FLEX
from ftswift.fast.kernels.attention_varlen import VARLEN
from ftswift.fast.kernels.eager import EAGER
from ftswift.fast.path_comparison import PathComparison
from ftswift_backends.base import Backend
from ftswift_cli.console import console

CUDA = torch.device("cuda", 0)


def bf16_model(kind="qwen3"):
    return tiny.with_lora(tiny.model(kind, initializer_range=0.05).bfloat16(), lora_dropout=0.05)


def verdict_on(model):
    rows = [row["input_ids"] for row in tiny.token_rows()]
    with torch.autocast("cpu", torch.bfloat16):
        return self_check.run_self_check(model, Backend(torch.device("cpu")), rows)


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma2"])
def test_right_kernels_pass(kind):
    verdict = verdict_on(bf16_model(kind))

    assert not verdict.notes
    assert verdict.optimizations.executor.kernels is choice.CPU


@pytest.mark.slow
@pytest.mark.parametrize("wrong", wrong_kernels.RESULTS, ids=str)
def test_a_kernel_with_one_result_10_percent_off_is_left_out(wrong, monkeypatch):
    monkeypatch.setattr(self_check, "fastest_kernels_for", lambda device: wrong_kernels.kernels(*wrong))

    verdict = verdict_on(bf16_model())

    (note,) = verdict.notes
    assert note.startswith("The wrong kernels are off: the ")
    assert "differs from the fp32 reference" in note
    assert verdict.optimizations.fused_layers
    assert verdict.optimizations.executor.kernels is EAGER


@pytest.mark.slow
@pytest.mark.parametrize("result", wrong_kernels.ATTENTION_RESULTS)
def test_so_is_such_an_attention_kernel(result, monkeypatch):
    monkeypatch.setattr(self_check, "attention_kernels_for", lambda device: (wrong_kernels.Attention(result), PER_ROW))

    verdict = verdict_on(bf16_model())

    (note,) = verdict.notes
    assert note.startswith(f"The wrong attention kernel is off: the {result} differs")
    assert verdict.optimizations.attention is PER_ROW


@pytest.mark.slow
def test_the_check_holds_no_fp32_copy_of_the_model():
    from torch.utils._python_dispatch import TorchDispatchMode

    model = tiny.with_lora(tiny.model("llama", num_hidden_layers=12, intermediate_size=333).bfloat16())
    copies, most = torch.utils.weak.WeakIdKeyDictionary(), 0

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal most
            result = function(*args, **kwargs or {})
            if getattr(result, "dtype", None) == torch.float32 and sorted(result.shape) == [32, 333]:
                copies[result.untyped_storage()] = None
                most = max(most, len(copies))
            return result

    with Watching():
        assert not verdict_on(model).notes
    assert 0 < most <= 3  # one layer's gate, up and down


def test_kernels_that_do_not_build_cost_one_line_and_no_accuracy(tmp_path, caplog, monkeypatch):
    def unbuilt(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(self_check, "fastest_kernels_for", lambda _: replace(EAGER, name="Triton", swiglu=unbuilt))
    # As on a T4 without a compiler: torch has neither operator for this device.
    monkeypatch.setattr(self_check, "attention_kernels_for", lambda _: (VARLEN, PER_ROW))
    monkeypatch.setattr(attention_varlen, "has_flash_attention", lambda _: True)
    model, rows = tiny.with_lora(tiny.model("llama", initializer_range=0.05)), tiny.token_rows(prefix=14)
    expected = tiny.plain_step(model, rows)

    (step,) = tiny.trainer_steps(Trainer, model, rows, tiny.training_arguments(tmp_path, bf16=True))

    (line,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "The varlen attention kernel is off: the self-check could not run it on this model and device." in line
    assert "The Triton kernels are off: no C or C++ compiler was found" in line
    tiny.assert_same_step(step, expected, tolerance=0.08)


@pytest.mark.slow
def test_a_command_prints_a_failed_checks_traceback_only_when_asked(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "fastest_kernels_for", lambda _: replace(EAGER, swiglu=lambda *_, **__: 1 / 0))
    for debug in ("0", "1"):
        monkeypatch.setenv("FTSWIFT_DEBUG", debug)
        with console():
            verdict_on(bf16_model())

        assert ("ZeroDivisionError" in capsys.readouterr().err) == (debug == "1")


def test_a_model_that_reads_its_own_mask_is_padded_and_the_raw_error_goes_to_the_debug_log(caplog):
    def slice_mask(module, args, kwargs):
        if kwargs["attention_mask"] is not None:
            kwargs["attention_mask"][:, :1]

    caplog.set_level(logging.DEBUG, "ftswift")
    model = bf16_model()
    model.get_decoder().layers[0].self_attn.register_forward_pre_hook(slice_mask, with_kwargs=True)

    verdict = verdict_on(model)

    assert verdict.notes == ("Packing is off: this model builds its own attention mask",)
    assert verdict.optimizations.attention is None
    assert "in slice_mask" in caplog.text


@pytest.mark.parametrize(("has_flash", "first"), [(True, VARLEN), (False, FLEX)], ids=["H100", "T4"])
def test_each_gpu_tries_its_own_attention_first(has_flash, first, monkeypatch):
    monkeypatch.setattr(choice, "has_flash_attention", lambda device: has_flash)

    kernels = choice.attention_kernels_for(CUDA)

    assert (kernels[0], kernels[-1]) == (first, PER_ROW)


def test_without_triton_the_layers_are_fused_over_torchs_operators(monkeypatch):
    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    monkeypatch.setattr(self_check, "fastest_kernels_for", lambda device: choice.fastest_kernels_for(CUDA))

    verdict = verdict_on(bf16_model())

    (note,) = verdict.notes
    assert "Triton is not installed" in note
    assert verdict.optimizations.fused_layers


@pytest.mark.parametrize("same_software", [True, False])
def test_a_resume_keeps_the_kernels_that_the_run_began_with(same_software, tmp_path, monkeypatch):
    """The attention kernel fails at the start, and would pass on the checkpoint's weights."""
    with monkeypatch.context() as patch:
        patch.setattr(PathComparison, "_check_attention", lambda _, it: "off" if it.attention is BLOCKWISE else None)
        runs.trained(tmp_path / "whole", bf16_model(), bf16=True, max_steps=4)
    if not same_software:
        monkeypatch.setattr("ftswift.fast.verdict.installed_versions", dict)

    runs.trained(tmp_path / "again", bf16_model(), resume=str(tmp_path / "whole/checkpoint-3"), bf16=True, max_steps=4)

    before, after = (
        json.loads((tmp_path / run / "checkpoint-4/ftswift_state.json").read_text())["self_check"]["chosen"][
            "attention"
        ]
        for run in ("whole", "again")
    )
    assert (before, after) == (PER_ROW.name, (PER_ROW if same_software else BLOCKWISE).name)
