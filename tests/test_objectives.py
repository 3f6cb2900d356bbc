"""A loss over log-probabilities gives plain transformers' gradients on every path, and resumes exactly."""

import logging
import math
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import objectives
import ranks
import runs
import tiny
from engine_runs import assert_same_logs
from ftswift import InputError, Objective, StepBatch, SwiftOptions, Trainer
from ftswift.fast.batching import TokenLimits, split_packed, split_padded
from ftswift.fast.loss import chunked_cross_entropy
from ftswift.trainer.objective_checks import checked_prepare
from objectives import Pairwise, Weighted, pairs, weighted_rows

SMALL = {"token_budget": 60}
CASES = {
    "packed-lora": ("llama", True, SMALL),
    "packed-full": ("llama", False, SMALL),
    "capped-logits": ("gemma2", False, SMALL),
    "padded": ("lfm2", True, SMALL),
    "encoder-decoder": ("t5", True, SMALL),
    "plain": ("llama", True, {"fast_path": False}),
    "plain-encoder-decoder": ("t5", False, {"fast_path": False}),
}
QUICK = ("packed-lora", "packed-full", "padded", "plain")


@pytest.mark.parametrize(
    "case", [case if case in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_an_objectives_gradients_are_those_of_plain_transformers(case, tmp_path, caplog):
    kind, is_lora, options = CASES[case]
    model = tiny.with_lora(tiny.model(kind)) if is_lora else tiny.model(kind)
    caplog.set_level(logging.INFO, "ftswift")
    for objective, items, plain_loss in (
        (Weighted(), weighted_rows(6), objectives.plain_weighted_loss),
        (Pairwise(reference=is_lora), pairs(6), objectives.plain_pairwise_loss),
    ):
        expected = objectives.plain_step(model, plain_loss, items)
        batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}

        tiny.assert_same_step(
            objectives.first_step(tmp_path, model, objective, items, options=options, **batches), expected
        )

    assert ("Tuned path: on" in caplog.text) == options.get("fast_path", True)
    assert "Tuned path: off" not in caplog.text


@pytest.mark.parametrize("head_trains", [False, True])
@pytest.mark.parametrize("in_fp16", [False, True])
def test_the_chunked_loss_differentiates_each_token(head_trains, in_fp16):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 30).requires_grad_(head_trains), torch.randn(11, 8, requires_grad=True)
    targets, weights = torch.randint(30, (11,)), torch.randn(11)
    parameters = list(head.parameters()) if head_trains else []
    plain = torch.nn.functional.cross_entropy(head(hidden), targets, reduction="none")

    loss = chunked_cross_entropy(
        hidden, targets, head, parameters=parameters, smoothing=0.0, chunk_rows=4, in_fp16=in_fp16, per_token_grad=True
    )

    torch.testing.assert_close(
        torch.autograd.grad(loss.per_token @ weights + loss.total, [hidden, *parameters]),
        torch.autograd.grad(plain @ weights + plain.sum(), [hidden, *parameters]),
    )


@given(st.lists(st.integers(0, 4), min_size=9, max_size=9), st.integers(20, 200), st.booleans())
def test_no_budget_separates_a_group(group_ids, budget, packed):
    batch, limits = tiny.padded(tiny.token_rows(9, prefix=14)), TokenLimits(budget, budget)

    parts = split_packed(batch, limits, group_ids) if packed else split_padded(batch, limits, None, group_ids)

    rows = [part.label_rows.unique().tolist() for part in parts]
    groups = [{group_ids[row] for row in part} for part in rows]
    assert sorted(row for part in rows for row in part) == list(range(9))
    assert sum(map(len, groups)) == len(set(group_ids))
    assert all(part.tokens <= budget or len(held) == 1 for part, held in zip(parts, groups, strict=True))


@pytest.mark.parametrize("options", [SMALL, {"fast_path": False}], ids=["tuned", "plain"])
def test_a_row_without_labels_stays_in_its_group_and_a_group_without_any_counts_for_nothing(options, tmp_path):
    model, items = tiny.with_lora(tiny.model("llama")), pairs(4)
    for row in (items[0][1], *items[2]):
        row["labels"] = [-100] * len(row["labels"])
    expected = objectives.plain_step(model, objectives.plain_pairwise_loss, [items[0], items[1], items[3]])

    tiny.assert_same_step(objectives.first_step(tmp_path, model, Pairwise(), items, options=options), expected)


def test_validation_and_the_log_average_the_objectives_loss_and_metrics_over_groups(tmp_path):
    model, items = tiny.with_lora(tiny.model("llama")), pairs(5)
    margin = objectives.plain_margins(model, items).mean().item()
    trainer = objectives.trainer(tmp_path, model, Pairwise(), items, eval_items=items, per_device_eval_batch_size=2)

    trainer.train()
    metrics = trainer.evaluate()

    assert metrics["eval_loss"] == pytest.approx(objectives.plain_pairwise_loss(model, items).item(), rel=1e-4)
    assert [metrics["eval_margin"], trainer.state.log_history[0]["margin"]] == pytest.approx([margin] * 2, rel=1e-4)
    with pytest.raises(InputError, match="need one row for each item"):
        trainer.predict(items)


def test_predictions_are_the_models_logits_beside_the_objectives_loss(tmp_path):
    model, rows = tiny.model("llama"), weighted_rows()

    output = objectives.trainer(tmp_path, model, Weighted(), rows).predict(rows)

    torch.testing.assert_close(torch.tensor(output.predictions), model(**tiny.padded(rows)).logits)
    assert output.metrics["test_loss"] == pytest.approx(objectives.plain_weighted_loss(model, rows).item(), rel=1e-4)


def test_a_step_that_ran_out_of_memory_runs_again_with_the_same_gradients_and_metrics(tmp_path):
    class FailsOnce(Pairwise):
        calls = 0

        def loss(self, outputs, batch):
            self.calls += 1
            if self.calls == 2:
                raise torch.OutOfMemoryError
            return super().loss(outputs, batch)

    model, items, recorder = tiny.with_lora(tiny.model("llama")), pairs(6), tiny.StepRecorder()
    expected = objectives.plain_step(model, objectives.plain_pairwise_loss, items)
    batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = objectives.trainer(tmp_path, model, objective := FailsOnce(), items, callbacks=[recorder], **batches)

    trainer.train()

    log = trainer.state.log_history[0]
    assert objective.calls > 4
    tiny.assert_same_step((log["loss"], recorder.gradients[0]), expected)
    assert log["margin"] == pytest.approx(objectives.plain_margins(model, items).mean().item(), rel=1e-4)


@pytest.mark.parametrize("options", [SMALL, {"fast_path": False}], ids=["tuned", "plain"])
def test_prepare_may_mask_labels_and_the_denominator_may_be_fractional(options, tmp_path):
    def mask_the_start(self, batch, policy):
        batch["labels"][:, :10] = -100
        return batch

    model, rows = tiny.model("llama"), weighted_rows(5)
    masked = [row | {"labels": [-100] * 10 + row["labels"][10:]} for row in rows]
    labels, weights = sum(label != -100 for row in masked for label in row["labels"]), sum(r["weight"] for r in rows)
    expected = objectives.plain_step(
        model, lambda *given: objectives.plain_weighted_loss(*given) * labels / weights, masked
    )
    objective = changed(prepare=mask_the_start, denominator=lambda self, batch: batch["weight"].sum())

    tiny.assert_same_step(objectives.first_step(tmp_path, model, objective, rows, options=options), expected)


def test_the_reference_pass_leaves_frozen_parts_of_the_adapter_frozen(tmp_path):
    model = tiny.with_lora(tiny.model("llama"))
    trainable = {
        name for name, weight in model.named_parameters() if weight.requires_grad_("lora_B" in name).requires_grad
    }

    objectives.trainer(tmp_path, model, Pairwise(), pairs(2), options={"fast_path": False}).evaluate(pairs(2))

    assert {name for name, weight in model.named_parameters() if weight.requires_grad} == trainable


@pytest.mark.parametrize(
    ("adapter", "message"),
    [({"init_lora_weights": "pissa"}, "has changed the base model's weights"), ({"bias": "all"}, "would drift")],
)
def test_a_base_that_is_not_the_starting_model_is_no_reference(adapter, message, tmp_path):
    model = tiny.with_lora(tiny.model("qwen2"), **adapter)

    with pytest.raises(InputError, match=message):
        objectives.trainer(tmp_path, model, Pairwise(), pairs(2), options={"fast_path": False}).train()


def test_a_batch_with_scattered_groups_or_lost_images_is_refused():
    batch = tiny.padded(tiny.token_rows(4)) | {"pixel_values": torch.ones(1, 3)}
    selecting = changed(prepare=lambda self, batch, policy: batch.select([0]))

    with pytest.raises(InputError, match="rows of a group lie apart"):
        StepBatch.from_collated(batch | {"group_ids": torch.tensor([3, 1, 0, 3])}, causal=True)
    with pytest.raises(InputError, match="without pixel_values"):
        checked_prepare(selecting, [StepBatch.from_collated(batch, causal=True)], None)


class Drifting(Objective):
    """Has a state, and draws random numbers as it prepares."""

    steps = 0

    def prepare(self, batch, policy):
        self.steps += 1
        return batch.with_extras(noise=torch.rand(len(batch)) + self.steps)

    def loss(self, outputs, batch):
        return -(outputs.sum(1) * batch["noise"]).sum()

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_resume_restores_the_objectives_state_and_draws_and_refuses_another_objective(tmp_path):
    whole = runs.trained(tmp_path / "whole", options={"objective": Drifting()}, max_steps=5)
    checkpoint = str(tmp_path / "whole/checkpoint-3")

    resumed = runs.trained(tmp_path / "resumed", options={"objective": Drifting()}, max_steps=5, resume=checkpoint)

    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="the objective is cross-entropy, and was Drifting"):
        runs.trained(tmp_path / "other", max_steps=5, resume=checkpoint)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * model(**inputs).loss


def changed(**methods):
    return type("Changed", (Weighted,), methods)()


@pytest.mark.parametrize(
    ("objective", "settings", "message"),
    [
        (Weighted, {}, "an instance of a subclass of ftswift.Objective"),
        (Weighted(), {"label_smoothing_factor": 0.1}, "label_smoothing_factor applies only to cross-entropy"),
        (changed(columns=("weight", "reward")), {}, "needs 'reward' in every batch"),
        (changed(columns="weight"), {}, "columns must be a list of names"),
        (changed(loss=lambda self, outputs, batch: outputs), {}, "Changed.loss must return one number"),
        (changed(prepare=lambda self, batch, policy: None), {}, "Changed.prepare must return a batch"),
        (changed(prepare=lambda self, batch, _: batch.with_extras(a=[1])), {}, "'a' must be .* each of the 8 rows"),
        (changed(prepare=Pairwise.prepare, reference=True), {}, "switches the adapter off, and this model has none"),
        (changed(prepare=lambda self, batch, _: batch.with_extras(labels=batch["labels"])), {}, "Change it in place"),
        (changed(loss=lambda self, outputs, batch: batch["reward"]), {}, "has no 'reward', only input_ids"),
        (changed(loss=lambda self, outputs, batch: outputs.sum().detach()), {}, "would train nothing"),
        (changed(loss=lambda self, outputs, batch: (outputs.sum(), {"a": "b"})), {}, "a dict of tensors or numbers"),
        (changed(denominator=lambda self, batch: None), {}, "denominator must return one finite number"),
        (changed(state_dict=lambda self: {"a": torch.ones(1)}), {}, "state_dict holds a Tensor"),
    ],
)
def test_an_objective_that_cannot_work_is_refused_before_any_update(objective, settings, message, tmp_path):
    model, recorder = tiny.model("llama"), tiny.StepRecorder()

    with pytest.raises(InputError, match=message):
        objectives.trainer(
            tmp_path, model, objective, weighted_rows(), options={"fast_path": False}, callbacks=[recorder], **settings
        ).train()

    assert recorder.gradients == []


def test_a_compute_loss_is_never_skipped_in_silence_not_even_one_of_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(OwnLoss, "__module__", "ftswift.recipes.another")
    model, rows = tiny.model("llama"), tiny.token_rows()

    ((loss, _),) = tiny.trainer_steps(OwnLoss, model, rows, tiny.training_arguments(tmp_path))

    assert loss == pytest.approx(2 * tiny.plain_step(model, rows)[0])
    with pytest.raises(InputError, match="its own compute_loss, which would not be called"):
        OwnLoss(model, tiny.training_arguments(tmp_path), swift_options=SwiftOptions(objective=Weighted()))
    trainer = objectives.trainer(tmp_path, model, Weighted(), weighted_rows())
    trainer.compute_loss_func = lambda *_, **__: None  # as a subclass's constructor may
    with pytest.raises(InputError, match="compute_loss_func, which would not be called"):
        trainer.train()


def test_the_example_starts_at_ln_2_and_learns_its_preference(model_folder, tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[1] / "examples/custom_objective.py"))["main"]

    metrics = main(["--model", str(model_folder), "--output_dir", str(tmp_path), "--max_steps", "4"])

    assert runs.logged(tmp_path)[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert metrics["eval_loss"] < math.log(2) and metrics["eval_margin"] > 0


def pairwise_run(folder, devices, **engine):
    """Five pairs to validate on, so that accelerate repeats some."""
    transformers.set_seed(0)
    objectives.trainer(
        folder,
        tiny.with_lora(tiny.model("llama")),
        Pairwise(),
        pairs(8),
        eval_items=pairs(5, seed=1),
        options={"token_budget": 90},
        **{"per_device_train_batch_size": 4 // devices, "per_device_eval_batch_size": 2, "eval_strategy": "steps"},
        **{"learning_rate": 0.01, "max_grad_norm": 1.0, "eval_steps": 2, "num_train_epochs": 2} | engine,
    ).train()


ZERO_3 = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": {"stage": 3}}
ENGINES = {"ddp": {}, "fsdp": {"fsdp": True}, "zero3": {"deepspeed": ZERO_3}}


def on_each_engine(out):
    for name, engine in ENGINES.items():
        pairwise_run(out / name, 2, **engine)


@pytest.mark.slow
def test_two_ranks_on_each_engine_match_one_process(tmp_path):
    pairwise_run(tmp_path / "one", 1)

    ranks.run(tmp_path / "job", on_each_engine, tmp_path, deepspeed=True)

    for name in ENGINES:
        assert_same_logs(tmp_path / name, tmp_path / "one", ("loss", "grad_norm", "margin", "eval_loss", "eval_margin"))
