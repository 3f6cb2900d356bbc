"""`SwiftMixin` over a user's own Trainer, model and plain `TrainingArguments`."""

import inspect
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import ftswift
import tiny
from ftswift import FtswiftError, SwiftMixin, SwiftOptions, Trainer
from ftswift.run.run_trainer import RunTrainer
from ftswift.trainer.swift_mixin import PRIVATE_HOOKS


def mean_loss(logits, labels):
    return nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        loss = mean_loss(output.logits, inputs["labels"])
        return (loss, output) if return_outputs else loss


class MixinOverOwnLoss(SwiftMixin, OwnLoss):
    pass


class OwnLossOverMixin(SwiftMixin, transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        total = nn.functional.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:], reduction="sum")
        return total / num_items_in_batch


class Tagger(nn.Module):
    """A bare module with tied weights, whose `**kwargs` swallow the Trainer's label count."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(tiny.VOCABULARY, 8), nn.Linear(8, tiny.VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.head(self.embedding(input_ids))
        return {"loss": nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class HidesSignature(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def replaced_forward():
    model = tiny.model("llama")
    original = model.forward
    model.forward = lambda *args, **kwargs: original(*args, **kwargs)
    return model


MODELS = {
    "full": lambda: tiny.model("llama"),
    "peft": lambda: tiny.with_lora(tiny.model("llama")),
    "bare": Tagger,
    "wrapped": lambda: Wrapper(tiny.with_lora(tiny.model("llama"))),
    "hidden signature": lambda: HidesSignature(tiny.model("llama").config),
    "replaced forward": replaced_forward,
}


@pytest.mark.parametrize(("batch", "accumulation"), [(8, 1), (1, 8), (2, 4)])
@pytest.mark.parametrize(
    ("trainer_class", "kind", "fast_path"),
    [
        (Trainer, "peft", True),
        (Trainer, "full", False),
        (Trainer, "bare", True),
        (Trainer, "wrapped", True),
        (MixinOverOwnLoss, "peft", True),
        (OwnLossOverMixin, "full", True),
    ],
)
def test_gradients_do_not_depend_on_accumulation_even_in_a_short_last_step(
    trainer_class, kind, fast_path, batch, accumulation, tmp_path
):
    model, rows = MODELS[kind](), tiny.token_rows(11)
    expected = [tiny.plain_step(model, rows[:8]), tiny.plain_step(model, rows[8:])]
    arguments = tiny.training_arguments(
        tmp_path, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation
    )

    steps = tiny.trainer_steps(trainer_class, model, rows, arguments, swift_options=SwiftOptions(fast_path=fast_path))

    for step, wanted in zip(steps, expected, strict=True):
        tiny.assert_same_step(step, wanted)


def test_label_smoothing_on_the_plain_path_does_not_depend_on_accumulation(tmp_path):
    model, rows = tiny.model("llama"), tiny.token_rows()
    whole = tiny.training_arguments(tmp_path, label_smoothing_factor=0.2)
    accumulating = tiny.training_arguments(
        tmp_path, label_smoothing_factor=0.2, per_device_train_batch_size=1, gradient_accumulation_steps=8
    )
    (expected,) = tiny.trainer_steps(transformers.Trainer, model, rows, whole)

    (step,) = tiny.trainer_steps(Trainer, model, rows, accumulating, swift_options=SwiftOptions(fast_path=False))

    tiny.assert_same_step(step, expected)


@pytest.mark.parametrize("trainer_class", [Trainer, MixinOverOwnLoss])
def test_on_the_plain_path_a_batch_or_a_step_with_no_label_adds_zero(trainer_class, tmp_path):
    model, rows = tiny.model("llama"), tiny.token_rows()
    for row in rows[2:]:
        row["labels"] = [-100] * len(row["labels"])
    expected = tiny.plain_step(model, rows[:2])
    arguments = tiny.training_arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4)

    part, empty = tiny.trainer_steps(trainer_class, model, rows, arguments, swift_options=SwiftOptions(fast_path=False))

    tiny.assert_same_step(part, expected)
    assert empty[0] == 0
    assert not any(gradient.any() for gradient in empty[1].values())


def test_a_users_loss_is_the_one_that_trains(tmp_path, caplog):
    class Doubled(SwiftMixin, transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    model, rows = tiny.model("llama"), tiny.token_rows()
    loss, gradients = tiny.plain_step(model, rows)

    (step,) = tiny.trainer_steps(Doubled, model, rows, tiny.training_arguments(tmp_path))

    tiny.assert_same_step(step, (2 * loss, {name: 2 * gradient for name, gradient in gradients.items()}))
    assert "has its own compute_loss" in caplog.text


def label_losses(model, inputs):
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return nn.functional.cross_entropy(logits[:, :-1].mT.float(), inputs["labels"][:, 1:], reduction="none")


OTHER_LOSSES = {
    "mean over rows": lambda losses: (losses.sum(1) / losses.count_nonzero(1)).mean(),
    "sum": lambda losses: losses.sum(),
    "needs pairs": lambda losses: (losses[0] - losses[1]).mean(),
}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", OTHER_LOSSES)
@pytest.mark.slow
def test_a_loss_that_is_no_mean_over_labels_keeps_the_stock_scaling(name, bf16, tmp_path, caplog):
    class Stock(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = OTHER_LOSSES[name](label_losses(model, inputs))
            return (loss, {}) if return_outputs else loss

    class Mixed(SwiftMixin, Stock):
        pass

    def trained(trainer_class):
        model, recorder = tiny.with_lora(tiny.model("llama"), lora_dropout=0.2), tiny.StepRecorder()
        batches = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 4}
        arguments = tiny.training_arguments(tmp_path, bf16=bf16, **batches)
        trainer = trainer_class(model, arguments, tiny.padded, rows, rows, callbacks=[recorder])
        return (trainer.train().training_loss, recorder.gradients[0]), trainer.evaluate()["eval_loss"]

    rows = tiny.token_rows()
    (step, validation), (expected, stock_validation) = trained(Mixed), trained(Stock)

    tiny.assert_same_step(step, expected)
    assert validation == pytest.approx(stock_validation)
    assert caplog.text.count("so batches keep transformers' own scaling") == 1


@pytest.mark.parametrize("bf16", [False, True])
def test_a_mean_over_labels_is_known_for_one_despite_dropout_and_rounding(bf16, tmp_path, caplog):
    model = tiny.with_lora(tiny.model("llama"), lora_dropout=0.5)
    arguments = tiny.training_arguments(
        tmp_path, bf16=bf16, per_device_train_batch_size=2, gradient_accumulation_steps=4
    )

    tiny.trainer_steps(MixinOverOwnLoss, model, tiny.token_rows(), arguments)

    assert "has its own compute_loss" in caplog.text
    assert "own scaling" not in caplog.text


class Scorer(nn.Module):
    """A language model under a regression head, with a second kind of label."""

    def __init__(self):
        super().__init__()
        self.language_model, self.head = tiny.model("llama"), nn.Linear(tiny.VOCABULARY, 1)

    def forward(self, input_ids, labels, other_labels=None):
        scores = self.head(self.language_model(input_ids).logits[:, -1])
        return {"loss": nn.functional.mse_loss(scores, labels if other_labels is None else other_labels)}


@pytest.mark.parametrize(
    "labels", [{"labels": torch.ones(8, 1)}, {"labels": torch.full((8, 5), -100), "other_labels": torch.ones(8, 1)}]
)
def test_labels_that_are_not_next_tokens_still_train(labels, tmp_path):
    model, batch = Scorer(), {"input_ids": torch.randint(tiny.VOCABULARY, (8, 5)), **labels}
    trainer = Trainer(model, tiny.training_arguments(tmp_path), lambda _: batch, tiny.token_rows())

    assert trainer.train().training_loss == pytest.approx(model(**batch)["loss"].item())


@pytest.mark.skipif(transformers.__version__.startswith("5.1"), reason="this Trainer has no loss_is_scaled_for_ga")
def test_a_declared_loss_scale_keeps_the_stock_weighting(tmp_path):
    class Stock(OwnLoss):
        loss_is_scaled_for_ga = False

    class Mixed(SwiftMixin, Stock):
        pass

    model, rows = tiny.model("llama"), tiny.token_rows()
    arguments = tiny.training_arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=8)

    tiny.assert_same_step(*(tiny.trainer_steps(kind, model, rows, arguments)[0] for kind in (Mixed, Stock)))


def test_a_trainer_that_prepares_its_own_inputs_gets_real_batches(tmp_path):
    class Relabels(SwiftMixin, transformers.Trainer):
        def _prepare_inputs(self, inputs):
            return {**inputs, "labels": inputs["labels"].clamp(max=50)}

    model, rows = tiny.model("llama"), tiny.token_rows()
    relabelled = [{**row, "labels": [min(label, 50) for label in row["labels"]]} for row in rows]
    expected = tiny.plain_step(model, relabelled)

    tiny.assert_same_step(tiny.trainer_steps(Relabels, model, rows, tiny.training_arguments(tmp_path))[0], expected)


def test_a_subclasses_loss_context_surrounds_the_tuned_paths_forward_pass(tmp_path):
    class InBf16(Trainer):
        def compute_loss_context_manager(self):
            return torch.autocast("cpu", torch.bfloat16)

    model, seen = tiny.model("llama"), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))

    tiny.trainer_steps(InBf16, model, tiny.token_rows(), tiny.training_arguments(tmp_path))

    assert seen[-1]


def test_a_left_padded_batch_takes_the_plain_path(tmp_path, caplog):
    model, rows = tiny.model("gpt2"), tiny.token_rows()
    batch = {name: tensor.flip(1) for name, tensor in tiny.padded(rows).items()}
    trainer = Trainer(model, tiny.training_arguments(tmp_path), lambda _: batch, rows)

    assert trainer.train().training_loss == pytest.approx(model(**batch).loss.item())
    assert "not padded on the right" in caplog.text


@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_accuracy_are_per_label_for_any_model_and_batch_size(kind, tmp_path):
    model, rows = MODELS[kind](), tiny.token_rows(prefix=14)
    batch = tiny.padded(rows)
    guesses = model(**batch)["logits"].argmax(-1)
    guesses = guesses if kind == "bare" else guesses.roll(1, 1)
    for index, row in enumerate(rows):  # a random model is never right by itself
        row["labels"][:4] = [-100, *guesses[index, 1:4].tolist()]
    batch = tiny.padded(rows)
    accuracy = (guesses == batch["labels"]).sum() / (batch["labels"] != -100).sum()
    arguments = tiny.training_arguments(tmp_path, per_device_eval_batch_size=3)
    trainer = Trainer(model, arguments, tiny.padded, rows, rows)

    trainer.train()
    metrics = trainer.evaluate()

    assert trainer.label_names == ["labels"]
    assert metrics["eval_loss"] == pytest.approx(model(**batch)["loss"].item(), rel=1e-5)
    assert metrics["eval_acc"] == pytest.approx(accuracy.item())
    assert trainer.state.log_history[0]["acc"] == pytest.approx(accuracy.item())


def test_compute_metrics_still_gets_logits(tmp_path):
    rows = tiny.token_rows()
    trainer = Trainer(
        tiny.model("llama"),
        tiny.training_arguments(tmp_path),
        tiny.padded,
        eval_dataset=rows,
        compute_metrics=lambda prediction: {"acc": prediction.predictions.shape[-1]},
    )

    assert trainer.evaluate()["eval_acc"] == tiny.VOCABULARY


def test_perf_reports_parameters_memory_and_throughput(tmp_path):
    model, rows = tiny.with_lora(tiny.model("llama")), tiny.token_rows()
    trainer = Trainer(model, tiny.training_arguments(tmp_path, per_device_train_batch_size=4), tiny.padded, rows)

    trainer.train()

    perf = trainer.perf
    assert (perf["trainable_parameters"], perf["total_parameters"]) == model.get_nb_trainable_parameters()
    assert 0.1 < perf["peak_memory_gib"] < 100
    tokens = sum(len(row["input_ids"]) for row in rows)
    assert perf["tokens_per_second"] / perf["steps_per_second"] == pytest.approx(tokens / 2)


def test_model_init_works(tmp_path):
    tokenizer = tiny.tokenizer()
    trainer = Trainer(
        model_init=lambda: tiny.model("llama"),
        args=tiny.training_arguments(tmp_path),
        data_collator=tiny.padded,
        train_dataset=tiny.token_rows(),
        processing_class=tokenizer,
    )

    assert trainer.processing_class is tokenizer
    assert trainer.train().global_step == 1


def test_a_bare_module_with_tied_weights_is_saved_without_the_hub_token(tmp_path):
    model = Tagger()
    trainer = Trainer(model, tiny.training_arguments(tmp_path, hub_token="hf_secretsecret"))

    trainer.save_model()

    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))
    assert not any(b"secretsecret" in path.read_bytes() for path in tmp_path.iterdir())
    assert trainer.args.hub_token == "hf_secretsecret"


def test_a_saved_model_keeps_its_cache_and_has_a_valid_generation_config(tmp_path):
    model = tiny.model("llama")
    model.generation_config.temperature = 0.6  # without sampling, transformers refuses to save it

    Trainer(model, tiny.training_arguments(tmp_path)).save_model()

    assert transformers.AutoConfig.from_pretrained(tmp_path).use_cache is True


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_nan_stops_the_run_before_the_weights_or_a_checkpoint_get_it(what, tmp_path):
    class PoisonsStepTwo(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if what == "loss":
                model.model.norm.register_forward_hook(lambda module, inputs, output: output * torch.nan)
            else:
                model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)

    model = tiny.model("llama")
    arguments = tiny.training_arguments(
        tmp_path, per_device_train_batch_size=2, learning_rate=1e-3, save_strategy="steps", save_steps=1
    )

    with pytest.raises(FtswiftError, match=f"{what} became NaN or infinite at step 2.*--learning_rate"):
        Trainer(model, arguments, tiny.padded, tiny.token_rows(), callbacks=[PoisonsStepTwo()]).train()

    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_step_that_the_fp16_scaler_skips_is_no_divergence(tmp_path):
    model, overflows = tiny.model("llama"), iter([torch.inf])
    before = model.model.norm.weight.detach().clone()
    model.model.norm.weight.register_hook(lambda gradient: gradient * next(overflows, 1))
    arguments = tiny.training_arguments(tmp_path, per_device_train_batch_size=4, learning_rate=1e-3)
    trainer = Trainer(model, arguments, tiny.padded, tiny.token_rows(), swift_options=SwiftOptions(fast_path=False))
    # accelerate makes a scaler only on a GPU.
    trainer.args.fp16, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=8)

    assert trainer.train().global_step == 2

    assert trainer.accelerator.scaler.get_scale() == 4
    assert model.model.norm.weight.isfinite().all() and not model.model.norm.weight.equal(before)


@pytest.mark.parametrize("others_wait", [False, True])
def test_a_step_out_of_memory_is_not_run_again_while_other_ranks_wait(others_wait, tmp_path):
    model, faults = tiny.model("llama"), [torch.OutOfMemoryError()]

    def fail_once(module, *_):
        if faults and module.training and torch.is_grad_enabled():
            raise faults.pop()

    model.model.embed_tokens.register_forward_hook(fail_once)
    trainer = Trainer(model, tiny.training_arguments(tmp_path), tiny.padded, tiny.token_rows())
    trainer._backend.needs_lockstep = others_wait

    with pytest.raises(torch.OutOfMemoryError) if others_wait else nullcontext():
        trainer.train()

    assert not faults


@pytest.mark.parametrize("hook", PRIVATE_HOOKS)
def test_the_private_hooks_that_we_override_have_not_changed(hook):
    assert list(inspect.signature(getattr(transformers.Trainer, hook)).parameters)[1:] == PRIVATE_HOOKS[hook].split()


def test_every_private_override_is_listed():
    parts = (*SwiftMixin.__mro__, ftswift.PushToHubMixin, RunTrainer)
    private = {name for part in parts for name in vars(part) if name.startswith("_") and not name.startswith("__")}

    assert {name for name in private if hasattr(transformers.Trainer, name)} == set(PRIVATE_HOOKS)


def test_every_public_name_imports():
    assert [getattr(ftswift, name).__name__ for name in ftswift.__all__] == ftswift.__all__
