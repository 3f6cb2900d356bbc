"""A step has no host-device synchronization and no recompilation, so the host can run ahead of a GPU."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import runs
import tiny
from ftswift import SwiftOptions, Trainer
from ftswift.fast.autograd_functions import Executor
from ftswift.fast.batching import TokenLimits
from ftswift.fast.kernels.compiled import BREAK_EVEN_STEPS, choose_compiler
from ftswift.fast.tuned_model import Optimizations, TunedModel
from ftswift.utils.errors import FtswiftError
from ftswift_backends.base import Backend

READING_METHODS = {"tolist", "numpy", "cpu"}
# Their result, or its shape, depends on values.
READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Reads(transformers.TrainerCallback):
    """Takes all that is computed from the weights to be on the device, and lists what steps 2 and 3 read of it."""

    def __init__(self, model):
        self.on_device = WeakIdKeyDictionary({weight.untyped_storage(): None for weight in model.parameters()})
        self.found, self.is_watching, self.loader = [], False, None

    def on_step_begin(self, args, state, control, train_dataloader, **_):
        self.is_watching, self.loader = state.global_step in (1, 2), train_dataloader

    def see(self, function, args, kwargs, *, reads):
        result = function(*args, **kwargs or {})
        if any(each in self.on_device for each in _storages((args, kwargs))):
            self.on_device.update(dict.fromkeys(_storages(result)))
            self.found += [function] * (reads and self.is_watching)
        return result

    def train(self, trainer):
        reads = self

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                return reads.see(function, args, kwargs, reads=bool(READING_TAGS & set(function.tags)))

        class Methods(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if getattr(function, "__name__", None) in READING_METHODS:
                    return reads.see(function, args, kwargs, reads=True)
                return function(*args, **kwargs or {})

        trainer.add_callback(self)
        with Operators(), Methods():
            trainer.train()
        return self.found


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.fixture
def is_async(monkeypatch):
    monkeypatch.setattr(Backend, "is_async", True)


def four_steps(model, folder, options=None, **overrides):
    settings = {"per_device_train_batch_size": 4, "learning_rate": 1e-3, "max_grad_norm": 1.0, "logging_steps": 4}
    arguments = tiny.training_arguments(folder, **settings | overrides)
    return Trainer(model, arguments, tiny.padded, tiny.token_rows(16, prefix=9), swift_options=options)


@pytest.mark.usefixtures("is_async")
@pytest.mark.parametrize(
    ("kind", "tuner", "budget"),
    [
        ("qwen3", "lora", None),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("llama", "full", 20), ("gemma2", "lora", 60)]),
    ],
)
def test_between_logs_a_step_reads_nothing_back(kind, tuner, budget, tmp_path):
    model = tiny.with_lora(tiny.model(kind).bfloat16(), lora_dropout=0.1) if tuner == "lora" else tiny.model(kind)
    trainer, reads = four_steps(model, tmp_path, SwiftOptions(token_budget=budget), bf16=True), Reads(model)

    assert reads.train(trainer) == []
    assert reads.loader.device is None
    assert trainer.optimizer.param_groups[0]["fused"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dropout", "most_launches"), [("qwen3", 0.0, 90), ("mistral", 0.1, 115)])
def test_a_pass_over_cudas_kernels_needs_no_value_and_few_launches(kind, dropout, most_launches, monkeypatch):
    """On the meta device, where a read raises. It has no autocast, so the adapters are in bf16 too."""
    from ftswift.fast.kernels import attention_varlen, triton_ops

    launches, layers = [], 10
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(attention_varlen, "has_flash_attention", lambda _: True)
    monkeypatch.setattr(triton_ops, "_launch", lambda kernel, grid, *inputs, **_: launches.append(inputs))

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not (function.is_view or "empty" in function.name()):
                launches.append(args)
            return function(*args, **kwargs or {})

    model = tiny.with_lora(tiny.model(kind, num_hidden_layers=layers), lora_dropout=dropout).to("meta", torch.bfloat16)
    savings = dict.fromkeys(["label_logits", "label_mlp", "fused_lora", "fused_layers"], True)
    optimizations = Optimizations(attention=attention_varlen.VARLEN, executor=Executor(triton_ops.TRITON), **savings)
    tuned = TunedModel(model.train(), optimizations)
    (micro_batch,) = tuned.split(tiny.padded(tiny.token_rows(prefix=14)), TokenLimits(999, 999))

    with Counting(), tuned.patched(micro_batch):
        tuned(micro_batch).total.backward()

    devices = [{each.device.type for each in tree_leaves(inputs) if getattr(each, "ndim", 0)} for inputs in launches]
    assert {"cpu", "meta"} not in devices
    assert 20 < devices.count({"meta"}) / layers <= most_launches
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)


def test_the_count_of_operations_is_the_stock_trainers_and_a_callbacks_eval_mode_ends_with_its_step(tmp_path):
    def trained(kind):
        model, modes = tiny.with_lora(tiny.model("llama")), []
        model.get_decoder().norm.register_forward_pre_hook(lambda norm, _: modes.append(norm.training))
        arguments = tiny.training_arguments(tmp_path, per_device_train_batch_size=2)
        trainer = kind(model, arguments, tiny.padded, tiny.token_rows())
        trainer.add_callback(runs.At({2: model.get_decoder().norm.eval}))
        trainer.train()
        return trainer.state.total_flos, modes[-4:]

    assert trained(Trainer) == trained(transformers.Trainer)


def test_the_stock_trainers_step_does_read_back(tmp_path):
    model = tiny.model("llama")
    arguments = tiny.training_arguments(tmp_path, per_device_train_batch_size=2, logging_steps=4)

    assert Reads(model).train(transformers.Trainer(model, arguments, tiny.padded, tiny.token_rows()))


@pytest.mark.usefixtures("is_async")
@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        ({"save_strategy": "steps", "save_steps": 1}, [1]),
        ({"save_strategy": "steps", "save_steps": 3}, []),
        ({"logging_strategy": "no"}, []),
    ],
    ids=["each step saved", "saved later", "never logged"],
)
def test_a_diverged_step_is_named_and_reaches_no_checkpoint(overrides, kept, tmp_path):
    model = tiny.model("llama")
    trainer = four_steps(model, tmp_path, **overrides)
    spoil = model.model.norm.weight.register_hook
    trainer.add_callback(runs.At({1: lambda: spoil(lambda gradient: gradient * torch.nan)}))

    with pytest.raises(
        FtswiftError, match="gradient became NaN or infinite at step 2, so the run stopped with nothing"
    ):
        trainer.train()

    assert runs.steps(tmp_path) == kept


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_a_layer_compiles_once_for_all_layers_and_lengths(kind, tmp_path, caplog):
    torch.compiler.reset()
    counters.clear()
    caplog.set_level("INFO", "ftswift")
    model, rows = tiny.with_lora(tiny.model(kind, num_hidden_layers=4)), tiny.token_rows(16, prefix=9)
    expected = [tiny.plain_step(model, rows[at : at + 4]) for at in range(0, 16, 4)]
    arguments = tiny.training_arguments(tmp_path, per_device_train_batch_size=4, torch_compile_backend="aot_eager")
    graphs = []
    counting = runs.At({step: lambda: graphs.append(counters["stats"]["unique_graphs"]) for step in range(1, 5)})

    steps = tiny.trainer_steps(Trainer, model, rows, arguments, more_callbacks=[counting])

    assert "label-only logits" in caplog.text
    assert "compiled" in caplog.text
    assert 0 < graphs[0] == graphs[-1] <= 10
    assert not counters["graph_break"]
    for step, wanted in zip(steps, expected, strict=True):
        tiny.assert_same_step(step, wanted)


@pytest.mark.parametrize(
    ("device", "width", "steps", "fields", "compiles"),
    [
        ("cuda", 1024, BREAK_EVEN_STEPS, {}, True),
        ("cuda", 1024, 100, {}, False),
        ("cuda", 4096, BREAK_EVEN_STEPS, {}, False),
        ("cuda", 1024, BREAK_EVEN_STEPS, {"full_determinism": True}, False),
        ("cpu", 1024, BREAK_EVEN_STEPS, {}, False),
    ],
)
def test_unasked_only_a_long_run_of_a_small_model_compiles(device, width, steps, fields, compiles, tmp_path):
    arguments = tiny.training_arguments(tmp_path, **fields)

    assert (choose_compiler(arguments, torch.device(device), width, steps) is not None) == compiles
