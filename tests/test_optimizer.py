"""Parameter groups, LoRA+ and 8-bit state."""

import logging

import pytest
import torch
import transformers
from peft.optimizers import create_loraplus_optimizer
from torch import nn

import runs
import tiny
from ftswift import InputError, SwiftOptions

ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}


class WithExtras(transformers.LlamaForCausalLM):
    def __init__(self):
        super().__init__(tiny.model("llama", tie_word_embeddings=False).config)
        self.pointer_head = nn.Linear(32, 4)
        self.visual = nn.ModuleDict({"block": nn.Linear(4, 4), "merger": nn.Linear(4, 4), "ln_q": nn.RMSNorm(4)})


def settings_by_name(model, tmp_path, **options):
    trainer = runs.trainer(tmp_path, model, options=options, weight_decay=0.1)
    names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = [
        (names[p], (g["lr"], g["weight_decay"])) for g in trainer.create_optimizer().param_groups for p in g["params"]
    ]
    assert sorted(name for name, _ in found) == sorted(names.values())
    return dict(found)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "embed_tokens"]], ids=str)
def test_lora_plus_is_pefts_step_for_step(targets, tmp_path):
    if "embed_tokens" in targets:
        pytest.importorskip("peft", "0.22")  # its own LoRA+ used to miss an embedding's adapter

    def adapted():
        return tiny.with_lora(tiny.model("llama", tie_word_embeddings=False), target_modules=targets)

    shared = {"weight_decay": 0.1, "learning_rate": 0.001, "save_strategy": "no", "optim": "adamw_torch"}
    ours = runs.trained(tmp_path, adapted(), options={"lora_lr_ratio": 16, "fast_path": False}, **shared)
    theirs = runs.trainer(tmp_path, adapted(), options={"fast_path": False}, **shared)
    theirs.optimizer = create_loraplus_optimizer(
        theirs.model, torch.optim.AdamW, lr=0.001, loraplus_lr_ratio=16, loraplus_weight_decay=0.1, **ADAM
    )
    theirs.train()

    runs.assert_identical(ours, theirs)


def test_a_ratio_of_1_is_plain_lora(tmp_path):
    shared = {"weight_decay": 0.1, "save_strategy": "no", "max_steps": 4}

    runs.assert_identical(
        runs.trained(tmp_path, options={"lora_lr_ratio": 1}, **shared), runs.trained(tmp_path, **shared)
    )


def test_module_learning_rates_compose_and_norms_and_biases_do_not_decay(tmp_path):
    named = {"vit_lr": 1, "mm_projector_lr": 2, "learning_rate_new_params": 3}
    found = settings_by_name(WithExtras(), tmp_path, **named, module_lr=["layers.*.mlp=4", "layers.1=5"])

    expected = {
        "visual.block.weight": (1, 0.1),
        "visual.ln_q.weight": (1, 0),
        "visual.merger.bias": (2, 0),
        "pointer_head.weight": (3, 0.1),
        "model.embed_tokens.weight": (3, 0.1),
        "model.layers.0.mlp.up_proj.weight": (4, 0.1),
        "model.layers.1.mlp.up_proj.weight": (5, 0.1),
        "model.layers.1.input_layernorm.weight": (5, 0),
        "lm_head.weight": (0.01, 0.1),
    }
    assert {name: found[name] for name in expected} == expected
    adapted = settings_by_name(runs.MODELS["lora"](), tmp_path, lora_lr_ratio=4, module_lr="mlp=2")
    assert {rate for rate, _ in adapted.values()} == {0.01, 0.04, 2, 8}
    on_embedding = tiny.with_lora(tiny.model("qwen2"), target_modules=["q_proj", "embed_tokens"])
    adapted = settings_by_name(on_embedding, tmp_path, lora_lr_ratio=4, learning_rate_new_params=2)
    assert {rate for rate, _ in adapted.values()} == {0.01, 0.04, 2}


def test_a_models_own_groups_are_the_start_and_must_cover_it(tmp_path):
    model = WithExtras()
    head = list(model.pointer_head.parameters())
    rest = [parameter for name, parameter in model.named_parameters() if "pointer_head" not in name]
    model.create_optimizer_param_groups = lambda lr, decay: [
        {"params": head, "lr": 7 * lr},
        {"params": rest, "weight_decay": 0.5},
    ]

    found = settings_by_name(model, tmp_path, vit_lr=1)

    assert (found["pointer_head.bias"], found["visual.block.weight"]) == ((0.07, 0.1), (1, 0.5))
    rest.pop()
    with pytest.raises(InputError, match=r"leaves out visual\.ln_q\.weight"):
        settings_by_name(model, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module_lr": "proj=1"}, "module_lr proj matches no trainable"),
        ({"module_lr": ["layers.1.mlp=1", "mlp=2"]}, "a later --module_lr"),
        ({"module_lr": "mlp"}, "not MODULE=RATE"),
        ({"module_lr": "mlp=-1"}, "not MODULE=RATE"),
        ({"vit_lr": 1}, "vit_lr matches no"),
        ({"lora_lr_ratio": 2}, "no LoRA layer"),
    ],
)
def test_a_rule_that_would_do_nothing_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        settings_by_name(tiny.model("llama"), tmp_path, **options)


def test_a_users_optimizer_is_kept_and_shown_and_excludes_our_rules(tmp_path, caplog):
    def with_own(**options):
        model = runs.MODELS["lora"]()
        own = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.25)
        arguments = tiny.training_arguments(tmp_path)
        data = tiny.padded, tiny.token_rows()
        return runs.MyTrainer(model, arguments, *data, optimizers=(own, None), swift_options=SwiftOptions(**options))

    with caplog.at_level(logging.INFO, "ftswift"):
        with_own().train()

    assert caplog.text.partition("Parameter groups:")[2].split()[5:11] == ["group", "1", "28", "3,712", "0.25", "0"]
    with pytest.raises(InputError, match="lora_lr_ratio has no effect"):
        with_own(lora_lr_ratio=2).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        ("cosine_with_min_lr", {"min_lr": 0.005}),
        ("polynomial", {"lr_end": 0.005}),
        ("reduce_lr_on_plateau", {"min_lr": 0.002, "patience": 0, "factor": 0.3, "threshold": 0.9}),
    ],
)
def test_ratios_hold_under_a_schedule_with_a_floor_and_after_a_resume(schedule, settings, tmp_path):
    rates = []

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *_, optimizer, **__):
            rates.append([group["lr"] for group in optimizer.param_groups])

    run = {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": settings, "max_steps": 6, "callbacks": [Watch()]}
    run |= {"eval_strategy": "steps", "eval_steps": 1, "options": {"lora_lr_ratio": 16}}
    runs.killed_at(4, tmp_path, **run)
    runs.trained(tmp_path, resume="auto", **run)

    assert rates[-1][0] < 0.0075
    assert [b / a for a, b in rates] == pytest.approx([16] * len(rates))
    with pytest.raises(InputError, match="learning rate is"):
        runs.trained(tmp_path, resume="auto", **run | {"max_steps": 9, "options": {"lora_lr_ratio": 8}})


def test_8_bit_adam_keeps_embeddings_in_32_bits_and_resumes_exactly(tmp_path):
    def model():
        return tiny.model("llama", intermediate_size=128, tie_word_embeddings=False)

    whole = runs.trained(tmp_path / "whole", model(), optim="adamw_8bit", max_steps=5)
    runs.killed_at(4, tmp_path / "run", model(), optim="adamw_8bit", max_steps=5)

    runs.assert_identical(
        runs.trained(tmp_path / "run", model(), resume="auto", optim="adamw_8bit", max_steps=5), whole
    )
    state = whole.optimizer.state
    assert state[whole.model.model.embed_tokens.weight]["state1"].dtype == torch.float32
    assert state[whole.model.lm_head.weight]["state1"].dtype == torch.uint8


def test_sft_prints_its_groups(sft):
    lines = sft("--lora_lr_ratio", 16).err.partition("Parameter groups:\n")[2].splitlines()

    assert [line.split() for line in lines[:3]] == [
        ["group", "tensors", "parameters", "lr", "weight_decay"],
        ["default", "14", "3,840", "0.0001", "0.1"],
        ["LoRA", "B", "14", "3,584", "0.0016", "0.1"],
    ]
