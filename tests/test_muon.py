"""`--optim muon` is torch's Muon on the hidden matrices and its AdamW on the rest, and resumes exactly."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import runs
import tiny
from ftswift import SftArguments, sft_main
from ftswift.optim.parameter_selection import hidden_matrices


@pytest.mark.slow
def test_a_killed_run_ends_with_the_weights_of_torchs_two_optimizers(model_folder, dataset, tmp_path):
    flags = {"model": model_folder, "dataset": dataset, "output_dir": tmp_path, "sft_type": "full", "optimizer": "muon"}
    flags |= {"max_steps": 4, "save_steps": 2, "batch_size": 2, "learning_rate": 0.01, "report_to": "none"}
    flags |= {"lr_scheduler_type": "linear", "warmup_ratio": 0, "max_grad_norm": 0, "weight_decay": 0.0}
    recorder = tiny.StepRecorder()
    with pytest.raises(runs.Killed):
        sft_main(SftArguments(**flags), callbacks=[recorder, runs.KillAt(2)])
    sft_main(SftArguments(**flags, resume_from_checkpoint="auto"), callbacks=[recorder])

    weights = dict(transformers.AutoModelForCausalLM.from_pretrained(model_folder).named_parameters())
    matrices = [weight for name, weight in weights.items() if name.endswith("_proj.weight")]
    others = [weight for name, weight in weights.items() if not name.endswith("_proj.weight")]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0, betas=(0.9, 0.95)),
    ]
    for step, gradients in enumerate(recorder.gradients):
        for name, weight in weights.items():
            weight.grad = gradients[name]
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
            optimizer.step()
    assert len(recorder.gradients) == 4
    torch.testing.assert_close(load_file(tmp_path / "checkpoint-4/model.safetensors"), weights, rtol=0, atol=1e-7)


def test_an_adapters_matrices_are_hidden_and_a_head_or_embedding_is_not():
    model = tiny.with_lora(tiny.model("llama"), modules_to_save=["lm_head", "embed_tokens"], ensure_weight_tying=True)
    chosen = set(map(id, hidden_matrices(model)))
    trained = {name: id(weight) in chosen for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {name: ".lora_" in name for name in trained} and not all(trained.values())
