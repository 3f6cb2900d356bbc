"""The tuned path gives plain transformers + PEFT's loss and gradients."""

import logging
import sys

import pytest
import torch
import transformers

import tiny
from ftswift import SwiftOptions, Trainer
from ftswift.fast.kernels import onednn

OTHERS = ["qwen2", "qwen3", "mistral", "phi3", "gpt2", "mixtral", "cohere", "granite"]
ALL_PARTS_ON = "Tuned path: on (no padding, shared prefixes, label-only logits"
# Rows in a batch, batches in a step, and options.
SETUPS = {
    "8x1": (8, 1, {}),
    "4x2": (4, 2, {}),
    "1x8": (1, 8, {}),
    "small budget": (8, 1, {"token_budget": 60}),
    "rows over the budget": (8, 1, {"token_budget": 8}),
    "recomputed": (4, 2, {"gradient_checkpointing": True}),
}


@pytest.fixture(autouse=True)
def _capture_decisions(caplog):
    caplog.set_level(logging.INFO, "ftswift")


def in_a_step(module):
    """The self-check's passes run in evaluation mode, or without gradients."""
    return module.training and torch.is_grad_enabled()


def tuned_step(model, rows, folder, setup="8x1", **overrides):
    batch, accumulation, options = SETUPS[setup]
    arguments = tiny.training_arguments(
        folder, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation, **overrides
    )
    (step,) = tiny.trainer_steps(Trainer, model, rows, arguments, swift_options=SwiftOptions(**options))
    return step


@pytest.mark.parametrize("prefix", [0, 14])
@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)])
def test_every_micro_batching_gives_the_padded_batch_result(kind, tuner, prefix, tmp_path, caplog):
    model = tiny.with_lora(tiny.model(kind)) if tuner == "lora" else tiny.model(kind)
    rows = tiny.token_rows(prefix=prefix)
    expected = tiny.plain_step(model, rows)

    for setup in SETUPS:
        caplog.clear()
        tiny.assert_same_step(tuned_step(model, rows, tmp_path, setup), expected)
        assert ALL_PARTS_ON in caplog.text, setup
        assert "Tuned path: off" not in caplog.text, setup


@pytest.mark.parametrize("prefers", [True, False])
def test_either_matmul_library_gives_the_same_result(prefers, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(onednn, "prefers_onednn", lambda: prefers and torch.backends.mkldnn.is_available())
    model, rows = tiny.with_lora(tiny.model("qwen2")), tiny.token_rows(prefix=14)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_()

    tiny.assert_same_step(tuned_step(model, rows, tmp_path), tiny.plain_step(model, rows))
    assert ALL_PARTS_ON in caplog.text


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("lfm2", "conv layers would mix rows"),
        ("bloom", "attention cannot be replaced"),
        ("t5", "encoder-decoder"),
        ("m2m_100", "encoder-decoder"),
    ],
)
def test_a_model_that_cannot_be_packed_says_why_and_stays_exact(kind, reason, tmp_path, caplog):
    model, rows = tiny.model(kind), tiny.token_rows(prefix=6)
    if model.config.is_encoder_decoder:
        rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"][: 2 + n]} for n, row in enumerate(rows)]
    expected = tiny.plain_step(model, rows)

    for setup in ("8x1", "1x8", "small budget"):
        tiny.assert_same_step(tuned_step(model, rows, tmp_path, setup), expected)
    assert reason in caplog.text
    assert "Logits are computed for every token" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text"], ids=["attention sinks", "shared keys"])
def test_unusual_attention_is_packed_and_exact(kind, tuner, tmp_path, caplog):
    model, rows = tiny.model(kind), tiny.token_rows(prefix=14)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.data.normal_(mean=1)
    model = tiny.with_lora(model, target_modules=["q_proj", "v_proj"]) if tuner == "lora" else model
    expected = tiny.plain_step(model, rows)

    for setup in ("8x1", "small budget", "recomputed"):
        caplog.clear()
        tiny.assert_same_step(tuned_step(model, rows, tmp_path, setup), expected)
        assert ALL_PARTS_ON in caplog.text, setup


def use_kernels_that_take_row_boundaries(monkeypatch, module):
    """Stands in for the CUDA kernels of fla and causal-conv1d, by running transformers' own on each row."""
    convolve, delta_rule = module.causal_conv1d_fn, module.torch_chunk_gated_delta_rule

    def convolve_rows(hidden, *args, seq_idx=None, **kwargs):
        lengths = [hidden.shape[-1]] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat([convolve(row, *args, **kwargs) for row in hidden.split(lengths, -1)], -1)

    def delta_rule_rows(query, key, value, g, beta, cu_seqlens=None, seq_idx=None, **kwargs):
        lengths = [query.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        rows = zip(*(each.split(lengths, 1) for each in (query, key, value, g, beta)), strict=True)
        return torch.cat([delta_rule(*row, **kwargs)[0] for row in rows], 1), None

    monkeypatch.setattr(module, "causal_conv1d_fn", convolve_rows)
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", delta_rule_rows)


@pytest.mark.slow
@pytest.mark.parametrize("takes_boundaries", [True, False])
@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_moe_text"])
def test_linear_attention_is_packed_where_its_kernels_take_row_boundaries(
    kind, takes_boundaries, tmp_path, caplog, monkeypatch
):
    model, rows = tiny.model(kind), tiny.token_rows(prefix=14)
    expected = tiny.plain_step(model, rows)
    if takes_boundaries:
        use_kernels_that_take_row_boundaries(monkeypatch, sys.modules[type(model).__module__])

    for setup in ("8x1", "small budget", "recomputed"):
        tiny.assert_same_step(tuned_step(model, rows, tmp_path, setup), expected, 1e-3)

    assert ("Tuned path: on (no padding, label-only logits" in caplog.text) == takes_boundaries
    assert ("rows of similar length are padded together" in caplog.text) != takes_boundaries


def test_only_distinct_tokens_and_labelled_logits_are_computed(tmp_path):
    model, rows = tiny.model("llama"), tiny.token_rows(prefix=14)
    seen = {"embedding": [], "head": [], "last mlp": []}
    for name, module in zip(seen, (model.model.embed_tokens, model.lm_head, model.model.layers[-1].mlp.up_proj)):  # noqa: B905
        module.register_forward_hook(
            lambda module, inputs, output, name=name: seen[name].append(output.shape[:-1].numel() * in_a_step(module))
        )

    tuned_step(model, rows, tmp_path)

    predictors = [[at for at, label in enumerate(row["labels"][1:]) if label != -100] for row in rows]
    needed = {
        tuple(row["input_ids"][: n + 1]) for row, at in zip(rows, predictors, strict=True) for n in range(at[-1] + 1)
    }
    labelled = {tuple(row["input_ids"][: n + 1]) for row, at in zip(rows, predictors, strict=True) for n in at}
    assert sum(seen["embedding"]) == len(needed)
    assert sum(seen["head"]) == sum(map(len, predictors))
    assert sum(seen["last mlp"]) == len(labelled)


@pytest.mark.parametrize(("setup", "passes"), [("small budget", 1), ("rows over the budget", 2), ("recomputed", 2)])
def test_layers_run_again_only_when_memory_or_the_user_asks(setup, passes, tmp_path):
    model, calls = tiny.model("llama"), []
    for module in (model.model.embed_tokens, model.model.layers[0].input_layernorm):
        module.register_forward_hook(lambda module, *_: calls.append(module) if in_a_step(module) else None)

    tuned_step(model, tiny.token_rows(prefix=14), tmp_path, setup)

    assert calls.count(model.model.layers[0].input_layernorm) == passes * calls.count(model.model.embed_tokens) > 0


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "up_proj"]},
        {"use_dora": True},
        {"use_rslora": True, "bias": "all"},
    ],
    ids=str,
)
def test_other_adapters_stay_exact(lora, tmp_path, caplog):
    model, rows = tiny.with_lora(tiny.model("qwen2"), **lora), tiny.token_rows(prefix=14)
    expected = tiny.plain_step(model, rows)

    tiny.assert_same_step(tuned_step(model, rows, tmp_path), expected)
    assert ALL_PARTS_ON in caplog.text


def bytes_kept(model, rows, folder):
    with tiny.saved_for_backward(model) as kept:
        step = tuned_step(model, rows, folder)
    return step, kept.bytes


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("llama", {}),
        ("mistral", {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 3}}),
        ("qwen2", {"target_modules": ["k_proj", "down_proj"], "alpha_pattern": {"k_proj": 5}}),
        ("qwen3", {}),
    ],
    ids=str,
)
def test_fused_layers_are_exact_keep_less_and_give_way_to_a_users_hook(kind, lora, tmp_path):
    model, rows = tiny.with_lora(tiny.model(kind), **lora), tiny.token_rows(prefix=14)
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            weight.data.uniform_(0.5, 1.5)
    step, fused = bytes_kept(model, rows, tmp_path)
    tiny.assert_same_step(step, tiny.plain_step(model, rows))

    for layer in model.get_decoder().layers:
        layer.mlp.act_fn.register_forward_hook(lambda module, inputs, output: output + 0.5)
    step, unfused = bytes_kept(model, rows, tmp_path)

    tiny.assert_same_step(step, tiny.plain_step(model, rows))
    assert fused < 0.9 * unfused


@pytest.mark.parametrize("hooked", ["gradient", "dropout"])
def test_fusing_gives_way_to_hooks_too_slight_for_the_self_check(hooked, tmp_path):
    model, rows = tiny.with_lora(tiny.model("llama")), tiny.token_rows(prefix=14)
    keys = model.get_decoder().layers[1].self_attn.k_proj
    if hooked == "gradient":
        keys.register_full_backward_pre_hook(lambda module, gradients: (0.99 * gradients[0],))
    else:
        keys.lora_dropout["default"].register_forward_hook(lambda module, inputs, x: 0.9 * x if module.training else x)

    tiny.assert_same_step(tuned_step(model, rows, tmp_path, "8x1"), tiny.plain_step(model.train(), rows))


@pytest.mark.parametrize("setup", ["8x1", "1x8"])
def test_label_smoothing_matches_torch(setup, tmp_path):
    model, rows = tiny.model("llama"), tiny.token_rows(prefix=14)
    batch = tiny.padded(rows)
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.2)
    loss.backward()
    expected = loss.item(), tiny.gradients(model)

    tiny.assert_same_step(tuned_step(model, rows, tmp_path, setup, label_smoothing_factor=0.2), expected)


@pytest.mark.parametrize("setup", ["8x1", "1x8"])
def test_rows_with_no_label_add_nothing(setup, tmp_path):
    model, rows = tiny.model("llama"), tiny.token_rows()
    for row in rows[2:5]:
        row["labels"] = [-100] * len(row["labels"])
    expected = tiny.plain_step(model, rows)

    tiny.assert_same_step(tuned_step(model, rows, tmp_path, setup), expected)


def test_repeated_rows_and_rows_that_begin_other_rows(tmp_path):
    model, rows = tiny.model("llama"), tiny.token_rows(6, prefix=14)
    rows += [rows[0], {"input_ids": rows[1]["input_ids"][:9], "labels": rows[1]["input_ids"][:9]}]
    expected = tiny.plain_step(model, rows)

    tiny.assert_same_step(tuned_step(model, rows, tmp_path), expected)


def test_a_load_balancing_loss_keeps_the_users_micro_batches(tmp_path, caplog):
    model, rows = tiny.model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), tiny.token_rows()
    batches = [tiny.padded(half) for half in (rows[:4], rows[4:])]
    labels = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
    loss = sum(model(**batch).loss * count / sum(labels) for batch, count in zip(batches, labels, strict=True))
    loss.backward()
    expected = loss.item(), tiny.gradients(model)
    model.zero_grad()

    tiny.assert_same_step(tuned_step(model, rows, tmp_path, "4x2"), expected)
    assert "balance loss" in caplog.text


@pytest.mark.parametrize(("prefix", "tuned"), [(0, True), (14, False)])
@pytest.mark.parametrize("scaling", ["longrope", "dynamic"])
def test_length_dependent_rope_is_exact_on_both_sides_of_its_threshold(scaling, prefix, tuned, tmp_path, caplog):
    if scaling == "longrope":
        rope = {"rope_type": scaling, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "rope_theta": 100.0}
        model = tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=30)
    else:
        rope = {"rope_type": scaling, "factor": 8.0, "rope_theta": 100.0}
        model = tiny.model("llama", rope_parameters=rope, max_position_embeddings=30)
    rows = tiny.token_rows(prefix=prefix)
    expected = tiny.plain_step(model, rows)

    tiny.assert_same_step(tuned_step(model, rows, tmp_path, "small budget"), expected)
    assert ("position scaling" not in caplog.text) == tuned


class MixesNeighbours(transformers.LlamaForCausalLM):
    """Leaks between packed rows, with nothing in its config or modules to show it."""

    def forward(self, input_ids, labels=None, **kwargs):
        embedded = self.model.embed_tokens(input_ids)
        kwargs["inputs_embeds"] = embedded + 0.1 * torch.nn.functional.pad(embedded, (0, 0, 1, -1))
        return super().forward(labels=labels, **kwargs)


class SharpensLogits(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = 1.5 * output.logits
        if labels is not None:
            output["loss"] = self.loss_function(output.logits, labels, self.config.vocab_size)
        return output


class AddsItsOwnLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        output = super().forward(input_ids, labels=labels, **kwargs)
        if labels is not None and self.training:
            output.loss = output.loss + 1e-3 * self.model.norm.weight.square().sum()
        return output


@pytest.mark.parametrize(
    ("model_class", "verdict"),
    [
        (MixesNeighbours, "Packing is off"),
        (SharpensLogits, "Logits are computed for every token"),
        (AddsItsOwnLoss, "loss of its own"),
    ],
)
def test_the_self_check_guards_an_unknown_architecture(model_class, verdict, tmp_path, caplog):
    model, rows = model_class(tiny.model("llama").config), tiny.token_rows(prefix=14)
    expected = tiny.plain_step(model, rows)

    tiny.assert_same_step(tuned_step(model, rows, tmp_path), expected)
    assert verdict in caplog.text


def test_the_model_is_left_as_it_was(tmp_path):
    model, rows = tiny.with_lora(tiny.model("llama")), tiny.token_rows(prefix=14)
    before = model(**tiny.padded(rows)).logits

    tuned_step(model, rows, tmp_path, "rows over the budget")

    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model(**tiny.padded(rows)).logits, before)
