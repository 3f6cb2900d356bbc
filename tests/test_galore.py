"""GaLore, against the authors' package."""

import galore_torch
import pytest
import torch

import runs
import tiny
from ftswift import FtswiftError, GaLoreConfig, InputError

RANK, GAP, SCALE, RATE, DECAY = 4, 3, 0.5, 0.003, 0.1


def wide():
    """Its projected matrices are large enough for 8-bit state."""
    return tiny.model("llama", hidden_size=128, intermediate_size=512, num_hidden_layers=1, initializer_range=0.05)


def options(**changes):
    return {"galore_config": GaLoreConfig(**{"rank": RANK, "update_proj_gap": GAP, "scale": SCALE} | changes)}


def authors(model, optim, side="std", rank=RANK, embedding=False):
    projected = {"rank": rank, "update_proj_gap": GAP, "scale": SCALE, "proj_type": side}
    groups = []
    for name, weight in model.named_parameters():
        is_projected = "_proj" in name or (embedding and "embed" in name)
        groups.append(
            {"params": [weight], "weight_decay": DECAY * (weight.ndim > 1), **(projected if is_projected else {})}
        )
    if optim == "adafactor":
        return galore_torch.GaLoreAdafactor(groups, lr=RATE, scale_parameter=False, relative_step=False)
    return galore_torch.GaLoreAdamW(groups, lr=RATE, eps=1e-8, no_deprecation_warning=True)


def drift(tmp_path, build, optim, **config):
    """Both get the reference's own gradients for 8 steps. The worst distance, as a share of the way travelled."""
    ours, theirs, start = build(), build(), build()
    trainer = runs.trainer(
        tmp_path, ours, options=options(**config), optim=optim, learning_rate=RATE, weight_decay=DECAY
    )
    side, rank = config.get("proj_type", "std"), config.get("rank", RANK)
    optimizers = trainer.create_optimizer(), authors(theirs, optim, side, rank, config.get("with_embedding"))
    worst = 0
    for step in range(8):
        gradients = tiny.plain_step(theirs, tiny.token_rows(seed=step))[1]
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            for name, weight in model.named_parameters():
                weight.grad = gradients[name].clone()
            optimizer.step()
        for mine, wanted, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
            worst = max(worst, ((mine - wanted).norm() / (wanted - first).norm()).item())
    return worst, optimizers[0]


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused", "adafactor"])
@pytest.mark.parametrize("side", ["std", "reverse_std", "right", "left", "full"])
def test_each_step_is_the_authors_across_refreshes(side, optim, tmp_path):
    assert drift(tmp_path, lambda: tiny.model("llama"), optim, proj_type=side, with_embedding=True)[0] < 1e-4


def test_8_bit_state_follows_32_bit_galore(tmp_path):
    distance, optimizer = drift(tmp_path, wide, "adamw_8bit", rank=16)

    kinds = {tuple(weight.shape): state["inner"]["state1"] for weight, state in optimizer.state.items()}
    assert (kinds[512, 128].dtype, kinds[512, 128].shape) == (torch.uint8, (512, 16))
    assert kinds[tiny.VOCABULARY, 128].dtype == torch.float32
    assert 1e-4 < distance < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_8bit", "adafactor"])
def test_a_resume_between_refreshes_is_exact_and_needs_no_pickle(optim, tmp_path):
    run = {"options": options(rank=16, update_proj_gap=4), "optim": optim, "max_steps": 6, "save_steps": 2}
    whole = runs.trained(tmp_path / "whole", wide(), **run)
    runs.killed_at(3, tmp_path / "run", wide(), **run)
    saved = torch.load(tmp_path / "run/checkpoint-2/optimizer.pt", weights_only=True)

    assert any("projectors" in state for state in saved["state"].values())
    with pytest.raises(InputError, match="of GaLore"):
        runs.trained(tmp_path / "run", wide(), resume="auto", **run | {"options": options(rank=8)})
    runs.assert_identical(runs.trained(tmp_path / "run", wide(), resume="auto", **run), whole)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_loaded_projector_has_its_gradients_device_and_dtype(device, tmp_path):
    def optimizer_on(device):
        trainer = runs.trainer(tmp_path, tiny.model("qwen2").bfloat16(), options=options(), optim="adamw_torch")
        trainer.model.to(device)
        return trainer.create_optimizer(), trainer.model

    saved, model = optimizer_on("cpu")
    model(**tiny.padded(tiny.token_rows())).loss.backward()
    saved.step()
    loaded, _ = optimizer_on(device)

    loaded.load_state_dict(saved.state_dict())

    projectors = [part for state in loaded.state.values() for part in state.get("projectors", {}).values()]
    assert {(part.device.type, part.dtype) for part in projectors} == {(device, torch.bfloat16)}


@pytest.mark.parametrize("path", [{"fast_path": False}, {"token_budget": 20}], ids=["plain", "over the budget"])
def test_layer_wise_updates_are_the_same_steps_with_no_gradient_kept(path, tmp_path):
    run = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 6, "max_steps": 5, "logging_steps": 1}
    usual = {"fast_path": False} if "fast_path" in path else {"token_budget": 10**6}
    recorder = tiny.StepRecorder()

    expected = runs.trained(tmp_path / "a", tiny.model("llama"), options=options() | usual, max_grad_norm=0, **run)
    layer_wise = options(optim_per_parameter=True) | path
    actual = runs.trained(tmp_path / "b", tiny.model("llama"), options=layer_wise, callbacks=[recorder], **run)

    runs.assert_identical(actual, expected)
    assert not any(gradient.any() for step in recorder.gradients for gradient in step.values())
    for ours, theirs in zip(runs.logged(tmp_path / "b"), runs.logged(tmp_path / "a"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)


def test_layer_wise_updates_stop_on_a_bad_gradient(tmp_path):
    model = tiny.model("llama")
    weight = model.model.layers[0].mlp.up_proj.weight
    poison = runs.At({1: lambda: weight.register_hook(lambda gradient: gradient * torch.nan)})

    with pytest.raises(FtswiftError, match="gradient became NaN or infinite at step 2"):
        runs.trained(
            tmp_path,
            model,
            options=options(optim_per_parameter=True),
            gradient_accumulation_steps=1,
            callbacks=[poison],
        )

    assert weight.isfinite().all()
    with pytest.raises(InputError, match="cannot accumulate"):
        runs.trained(tmp_path, "full", options=options(optim_per_parameter=True))


def test_sft_runs_it_layer_wise_and_says_that_clipping_is_off(sft):
    said = sft("--sft_type", "full", "--use_galore", "--galore_optim_per_parameter", "--fast_path", "false").err

    assert "clipping is off" in said
    assert "16 rows a step" in said
    assert all(entry["grad_norm"] > 0 for entry in runs.logged("out"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_galore --sft_type lora", "add --sft_type full"),
        ("--galore_rank 4", "without --use_galore"),
        ("--use_galore --optim sgd", "GaLore runs over"),
        ("--use_galore --galore_target_modules nothing", "matches no trainable matrix"),
        ("--use_galore --galore_optim_per_parameter --gradient_accumulation_steps 2", "cannot accumulate"),
        ("--use_galore --galore_optim_per_parameter --max_grad_norm 1", "--max_grad_norm has no effect"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, sft, tmp_path):
    assert message in sft("--sft_type", "full", *flags.split(), code=2).err.splitlines()[-1]
    assert not list(tmp_path.iterdir())
