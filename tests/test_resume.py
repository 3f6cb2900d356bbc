"""Resuming in a user's own Trainer subclass: the same run, or a refusal that names the difference."""

import json
import os
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import runs
import tiny
from ftswift import FtswiftError, InputError, SwiftMixin
from ftswift_backends import host_memory
from test_mixin import Tagger

BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


class OwnShuffle(SwiftMixin, transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 2, shuffle=True, collate_fn=self.data_collator)


def two_adapters():
    model = runs.MODELS["lora"]()
    model.add_adapter("second", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.set_adapter("second")
    return model


def unfrozen_norm():
    model = runs.MODELS["lora"]()
    model.get_base_model().model.norm.weight.requires_grad_(True)
    return model


def bare():
    torch.manual_seed(0)
    return Tagger()


@pytest.mark.slow
@pytest.mark.parametrize("kill", [5, 8], ids=["mid-epoch", "between epochs"])
@pytest.mark.parametrize(
    "settings",
    [
        BEST,
        {"model": "full", "options": {"fast_path": False}, "eval_on_start": True, **BEST},
        {"train_sampling_strategy": "group_by_length"},
        {"kind": OwnShuffle},
        {"eval_strategy": "epoch", "logging_strategy": "epoch", "metric_for_best_model": "loss"},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, **BEST},
    ],
    ids=["lora", "full", "grouped", "own loader", "by epoch", "workers"],
)
def test_a_resumed_run_is_the_same_run(settings, kill, tmp_path):
    settings = {"save_steps": kill, "logging_steps": 3, **settings}
    whole = runs.trained(tmp_path / "whole", **settings)

    runs.killed_at(kill + 1, tmp_path / "interrupted", **settings)
    runs.killed_at(11, tmp_path / "interrupted", resume="auto", **settings | {"save_steps": kill + 2})
    resumed = runs.trained(tmp_path / "interrupted", resume="auto", **settings)

    runs.assert_identical(resumed, whole)
    assert runs.logged(tmp_path / "interrupted") == runs.logged(tmp_path / "whole")
    assert resumed.state.best_metric == whole.state.best_metric
    assert resumed.state.last_model_checkpoint == str(tmp_path / "interrupted/checkpoint-12")


@pytest.mark.slow
@pytest.mark.parametrize("safetensors", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        bare,
        two_adapters,
        unfrozen_norm,
        lambda: tiny.model("mixtral"),
        lambda: get_peft_model(tiny.model("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
    ],
    ids=["bare and tied", "two adapters", "unfrozen by hand", "renamed on saving", "prompt tuning"],
)
def test_every_trained_weight_comes_back(build, safetensors, tmp_path):
    settings = {"options": {"save_safetensors": safetensors, "fast_path": False}, "max_steps": 3, "save_steps": 2}
    whole = runs.trained(tmp_path, build(), **settings)
    shutil.rmtree(tmp_path / "checkpoint-3")

    runs.assert_identical(runs.trained(tmp_path, build(), resume=True, **settings), whole)


def test_resuming_skips_to_its_position_and_measures_only_its_own_steps(tmp_path):
    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.rows, self.reads = tiny.token_rows(13), 0

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            self.reads += 1
            return self.rows[index]

    settings = {"save_steps": 10, "train_sampling_strategy": "sequential"}
    runs.killed_at(11, tmp_path, rows=Rows(), **settings)

    perf = runs.trained(tmp_path, rows=(rows := Rows()), resume="auto", **settings).perf

    assert rows.reads == 5
    tokens = sum(len(row["input_ids"]) for row in rows.rows[8:])
    assert perf["tokens_per_second"] / perf["steps_per_second"] == pytest.approx(tokens / 2)


@pytest.mark.slow
def test_the_token_budget_is_kept_when_free_memory_has_changed(tmp_path, monkeypatch):
    settings = {"rows": tiny.token_rows(40), "per_device_train_batch_size": 20, "save_steps": 1}
    whole = runs.trained(tmp_path, **settings)
    shutil.rmtree(tmp_path / "checkpoint-3")
    monkeypatch.setattr(host_memory, "available", lambda: 0)

    runs.assert_identical(runs.trained(tmp_path, resume="auto", **settings), whole)


@pytest.mark.slow
@pytest.mark.parametrize("model", runs.MODELS)
def test_checkpoints_pass_between_the_stock_trainer_and_ours(model, tmp_path):
    # One batch a step, so that both weigh the loss in the same order of operations.
    stock = {"kind": transformers.Trainer, "gradient_accumulation_steps": 1, "num_train_epochs": 2}
    ours = {**stock, "kind": runs.MyTrainer, "options": {"fast_path": False}}
    whole = runs.trained(tmp_path / "whole", model, **stock)
    runs.killed_at(7, tmp_path / "interrupted", model, **stock)
    runs.damage(tmp_path / "interrupted/checkpoint-6/optimizer.pt", "truncated")
    (tmp_path / "interrupted/checkpoint-7").mkdir()

    runs.killed_at(10, tmp_path / "interrupted", model, resume="auto", **ours)

    runs.assert_identical(runs.trained(tmp_path / "interrupted", model, resume=True, **stock), whole)


@pytest.mark.parametrize("kind", [runs.MyTrainer, transformers.Trainer], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("change", "ours", "stock"),
    [
        ({"gradient_accumulation_steps": 1}, "batch size x accumulation is 2, and was 4", "data or batch size differ"),
        ({"rows": tiny.token_rows(30)}, "number of training rows is 30, and was 13", "data or batch size differ"),
        ({"learning_rate": 0.5}, "learning_rate is 0.5, and was 0.01", "learning rate is 0.5, and was 0.01"),
        ({"optim": "sgd"}, "another optimizer", "another optimizer"),
        ({"model": lambda: tiny.with_lora(tiny.model("llama"), r=2)}, "r=4, and this run's has r=2", "r=4"),
        (
            {"model": lambda: tiny.with_lora(tiny.model("llama"), target_modules=["q_proj"])},
            "model lacks",
            "model lacks",
        ),
        ({"model": lambda: tiny.model("llama")}, "holds an adapter", "holds an adapter"),
        ({"rows": tiny.token_rows(13, seed=5)}, "training rows differ", None),
        ({"model": lambda: tiny.with_lora(tiny.model("llama", initializer_range=0.3))}, "another base model", None),
    ],
)
@pytest.mark.slow
def test_a_difference_is_named_and_nothing_changes(change, ours, stock, kind, first_saves, tmp_path):
    run = shutil.copytree(first_saves[kind], tmp_path / "run")
    before, message = runs.contents(run), ours if kind is runs.MyTrainer else stock
    change = {**change, "model": change.get("model", runs.MODELS["lora"])()}
    if message is None:  # a stock checkpoint does not record it
        assert runs.trained(run, resume="auto", max_steps=4, **change).state.global_step == 4
        return

    with pytest.raises(InputError, match=message):
        runs.trained(run, resume="auto", **change)

    assert runs.contents(run) == before


@pytest.fixture(scope="module")
def first_saves(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp("run") for kind in (runs.MyTrainer, transformers.Trainer)}
    for kind, folder in folders.items():
        runs.killed_at(3, folder, kind=kind)
    return folders


def test_new_intervals_and_a_new_length_are_applied(tmp_path, caplog):
    runs.trained(tmp_path, max_steps=3, lr_scheduler_type="linear", eval_on_start=True, **BEST)
    longer = {"max_steps": 6, "lr_scheduler_type": "linear", "eval_on_start": True, **BEST}

    runs.trained(tmp_path, resume="auto", **longer | {"logging_steps": 1, "save_steps": 5, "eval_steps": 5})

    log = runs.logged(tmp_path)
    assert [entry["learning_rate"] for entry in log if "loss" in entry][-3:] == pytest.approx(
        [0.005, 0.01 / 3, 0.01 / 6]
    )
    assert [entry["global_step"] for entry in log if "eval_loss" in entry] == [0, 2, 3, 5, 6]
    assert 5 in runs.steps(tmp_path)
    assert "now has 6 steps, not 3" in caplog.text


def test_auto_starts_an_empty_folder_and_does_not_train_a_finished_run(tmp_path):
    first = runs.trained(tmp_path, resume="auto", max_steps=5)
    before = runs.contents(tmp_path)

    again = runs.trained(tmp_path, resume="auto", max_steps=5)

    runs.assert_identical(again, first)
    assert again.state.global_step == 5
    assert runs.contents(tmp_path) == before


def test_early_stopping_counts_across_a_resume_and_ends_the_run_for_good(tmp_path):
    def settings():
        stopping = transformers.EarlyStoppingCallback(3)
        return {"learning_rate": 0.0, "save_steps": 2, "callbacks": [stopping], **BEST}

    runs.killed_at(5, tmp_path, **settings())

    assert runs.trained(tmp_path, resume="auto", **settings()).state.global_step == 8
    assert runs.trained(tmp_path, resume="auto", **settings()).state.global_step == 8


@pytest.mark.slow
@pytest.mark.parametrize("how", ["moved", "copied", "continued elsewhere"])
def test_the_best_checkpoint_follows_the_run(how, tmp_path):
    # Training only makes these random rows worse, so the first validation is the best; it falls between saves.
    settings = {"model": "full", "save_total_limit": 1, "load_best_model_at_end": True, **BEST, "save_steps": 4}
    settings["metric_for_best_model"], settings["greater_is_better"] = "epoch_number", False

    class Scored(runs.MyTrainer):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_epoch_number": self.state.epoch}

    old, new = tmp_path / "old", tmp_path / "new"
    runs.killed_at(9, old, kind=Scored, **settings)
    if how != "continued elsewhere":
        (shutil.move if how == "moved" else shutil.copytree)(old, new)

    resumed = runs.trained(new, kind=Scored, resume=old if how == "continued elsewhere" else "auto", **settings)

    assert resumed.state.best_model_checkpoint == str(new / "checkpoint-2")
    assert runs.steps(new) == [2, 12]
    best = transformers.AutoModelForCausalLM.from_pretrained(new / "checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), best.state_dict(), rtol=0, atol=0)


def test_the_best_is_loaded_into_each_named_adapter(tmp_path):
    model, seen = two_adapters(), {}
    model.base_model.set_adapter(["default", "second"])
    watch = runs.At({2: lambda: seen.update({name: value.clone() for name, value in model.state_dict().items()})})

    runs.trained(
        tmp_path,
        model,
        callbacks=[watch],
        load_best_model_at_end=True,
        **BEST | {"metric_for_best_model": "loss", "greater_is_better": False, "save_steps": 2, "eval_steps": 2},
        kind=BestAtStepTwo,
    )

    torch.testing.assert_close(dict(model.state_dict()), seen, rtol=0, atol=0)


class BestAtStepTwo(runs.MyTrainer):
    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"eval_loss": abs(self.state.global_step - 2)}


@pytest.mark.parametrize("when", ["while training", "before resuming"])
@pytest.mark.slow
def test_a_best_that_cannot_be_loaded_is_an_error(when, tmp_path):
    settings = {"kind": BestAtStepTwo, "load_best_model_at_end": True, "max_steps": 6, **BEST, "save_steps": 2}
    spoil = runs.At({4: lambda: runs.damage(tmp_path / "checkpoint-2/adapter_model.safetensors", "altered")})
    if when == "before resuming":
        runs.killed_at(4, tmp_path, callbacks=[spoil], **settings)

    with pytest.raises(FtswiftError, match="The best checkpoint"):
        runs.trained(tmp_path, resume="auto", callbacks=[spoil], **settings)

    assert max(runs.steps(tmp_path)) == (6 if when == "while training" else 4)


def test_only_the_model_can_be_saved_and_only_the_model_resumed(tmp_path):
    first = runs.trained(tmp_path / "first", save_only_model=True)
    assert not (tmp_path / "first/checkpoint-12/optimizer.pt").exists()
    with pytest.raises(InputError, match=r"--save_only_model.*--resume_only_model"):
        runs.trained(tmp_path / "first", resume="auto", num_train_epochs=4)

    second = runs.trained(
        tmp_path / "second", resume=tmp_path / "first", options={"resume_only_model": True}, max_steps=2
    )

    runs.assert_identical(second, runs.trained(tmp_path / "by hand", first.model, max_steps=2))
    assert runs.steps(tmp_path / "second") == [2]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "adapter_model.bin"])
def test_loading_never_runs_a_pickle(name, first_saves, tmp_path):
    checkpoint = shutil.copytree(first_saves[transformers.Trainer], tmp_path / "run") / "checkpoint-3"
    for file in (name, "training_args.bin"):
        torch.save(MakesAFolder(tmp_path / "ran"), checkpoint / file)
    if name == "adapter_model.bin":
        (checkpoint / "adapter_model.safetensors").unlink()

    with pytest.raises(InputError, match="could run code"):
        runs.trained(tmp_path / "run", resume="auto")

    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_a_newer_format_is_refused_rather_than_skipped(first_saves, tmp_path):
    import xxhash

    path = shutil.copytree(first_saves[runs.MyTrainer], tmp_path / "run") / "checkpoint-3/ftswift_manifest.json"
    content = json.loads(path.read_text()) | {"format_version": 3}
    del content["checksum"]
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":")).encode())
    path.write_text(json.dumps(content | {"checksum": checksum}))

    with pytest.raises(InputError, match="newer ftswift"):
        runs.trained(tmp_path / "run", resume="auto")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tiny.token_rows(13))


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 4, 6, 8])
def test_data_without_a_length_resumes_in_any_epoch(step, tmp_path):
    settings = {"rows": Stream(), "max_steps": 10, "save_steps": step}
    whole = runs.trained(tmp_path / "whole", **settings)
    runs.killed_at(step + 1, tmp_path / "run", **settings)

    runs.assert_identical(runs.trained(tmp_path / "run", resume="auto", **settings), whole)


def test_resuming_into_another_runs_folder_is_refused(tmp_path):
    runs.trained(tmp_path / "other", max_steps=3, seed=1)
    runs.killed_at(4, tmp_path / "run")
    before = runs.contents(tmp_path / "other/checkpoint-3")

    with pytest.raises(InputError, match="holds another run"):
        runs.trained(tmp_path / "other", resume=tmp_path / "run")

    assert runs.contents(tmp_path / "other/checkpoint-3") == before


def test_another_base_is_noticed_without_the_optimizers_file(tmp_path):
    runs.trained(tmp_path / "run", max_steps=3)
    (tmp_path / "run/checkpoint-3/optimizer.pt").unlink()
    other = tiny.with_lora(tiny.model("llama", initializer_range=0.1))

    with pytest.raises(InputError, match="another base model"):
        runs.trained(tmp_path / "new", other, resume=tmp_path / "run", options={"resume_only_model": True})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text"), [("adapter_config.json", None), ("trainer_state.json", "{}")])
def test_a_stock_checkpoint_without_a_needed_part_is_skipped(name, text, tmp_path):
    runs.killed_at(7, tmp_path, kind=transformers.Trainer)
    path = tmp_path / "checkpoint-6" / name
    path.unlink() if text is None else path.write_text(text)
    begun = []

    runs.trained(tmp_path, resume="auto", callbacks=[runs.At({4: lambda: begun.append(4)})])

    assert begun
