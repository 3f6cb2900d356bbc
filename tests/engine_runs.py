"""The `sft` runs that every engine must repeat, and what a rank sees of them. The XLA environment runs this too."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import runs
import tiny
from ftswift import sft_main

TUNERS = ("lora", "full")
STEP_ROWS, STEPS, BEST_STEP, RESUMED_STEP = 6, 10, 3, 6


def uneven_chats(count, seed):
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choice([*tiny.COLOURS, *tiny.COLOURS.values()]) for _ in range(rng.randint(1, most)))

    return [tiny.chat(words(30), words(12), system=tiny.SYSTEM) for _ in range(count)]


def write_inputs(folder):
    """19 rows are three steps and one of a single row, which leaves a rank idle. Two ranks divide no MLP's weight."""
    tiny.save(
        folder / "model",
        "llama",
        hidden_size=35,
        head_dim=8,
        intermediate_size=45,
        num_attention_heads=5,
        num_key_value_heads=1,
    )
    tiny.write_rows(folder / "train.jsonl", uneven_chats(19, seed=0))
    tiny.write_rows(folder / "validation.jsonl", uneven_chats(7, seed=1))
    return folder


def flags(inputs, output, tuner="lora", devices=2, *more):
    """The worst score counts as the best, so that the best checkpoint is the first."""
    words = [
        *("--model", inputs / "model", "--dataset", inputs / "train.jsonl", "--output_dir", output),
        *("--val_dataset", inputs / "validation.jsonl", "--eval_batch_size", 2, "--sft_type", tuner),
        *("--batch_size", 1, "--gradient_accumulation_steps", STEP_ROWS // devices, "--max_steps", STEPS),
        *("--learning_rate", 0.01, "--logging_steps", 1, "--save_steps", 3, "--save_total_limit", 0),
        *("--greater_is_better", "--load_best_model_at_end", "--report_to", "none", *more),
    ]
    return [str(word) for word in words]


def first_start(inputs, out, devices, engine, tuners):
    """Whole runs that save in the background, then one whose last rank is killed between two saves."""
    inputs, out = Path(inputs), Path(out)
    for tuner in tuners:
        sft(flags(inputs, out / tuner, tuner, devices, *engine, "--async_save"))
    sft(flags(inputs, out / "killed", tuners[0], devices, *engine), kill_at=RESUMED_STEP + 1)


def second_start(inputs, out, devices, engine, tuners):
    inputs, out = Path(inputs), Path(out)

    def resume(name, tuner, checkpoint, *more):
        sft(flags(inputs, out / name, tuner, devices, *engine, "--resume_from_checkpoint", checkpoint, *more))

    resume("killed", tuners[0], "auto")
    for tuner in tuners:
        resume(f"{tuner}-from-one", tuner, inputs / tuner / f"checkpoint-{RESUMED_STEP}")
    last = out / tuners[-1] / f"checkpoint-{STEPS}"
    resume("only-model", tuners[-1], last, "--resume_only_model", "--max_steps", 1, "--learning_rate", 0)


class RunObserver(transformers.TrainerCallback):
    """Notes what the engine made of the model and optimizer, and can kill the last rank before a step."""

    def __init__(self, kill_at):
        self.kill_at, self.seen = kill_at, {"passes": [], "compiles": [], "reads": []}

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.trainer = next(frame.f_locals["self"] for frame in _frames() if frame.f_code.co_name == "train")
        wrapped, weight = self.trainer.model_wrapped, model.get_input_embeddings().weight
        self.seen |= {
            "wrapper": type(wrapped).__name__,
            "stage": wrapped.zero_optimization_stage() if self.trainer.deepspeed else None,
            "offloads": bool(self.trainer.deepspeed and wrapped.zero_offload_optimizer()),
            "rows_held": len(getattr(weight, "_local_tensor", weight)),
            "device": weight.device.type,
        }
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def on_step_begin(self, args, state, control, **_):
        self.seen["passes"].append([])
        if self.seen["device"] == "xla":
            from torch_xla.debug.metrics import metric_data

            for name, metric in (("compiles", "CompileTime"), ("reads", "TransferFromDeviceTime")):
                self.seen[name].append((metric_data(metric) or [0])[0])
        if state.global_step == self.kill_at and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_end(self, args, state, control, model, optimizer, **_):
        if self.seen["device"] == "xla":
            weight = next(weight for weight in model.parameters() if weight.requires_grad)
            self.seen["shardings"] = [_sharding(weight), _sharding(optimizer.state[weight]["exp_avg"])]
        self.trainer.save_model(f"{args.output_dir}.at-end")

    def _count(self, module, inputs):
        if module.training and torch.is_grad_enabled() and self.seen["passes"]:
            self.seen["passes"][-1].append(list(inputs[0].shape))
            self.seen["input_sharding"] = _sharding(inputs[0]) if inputs[0].device.type == "xla" else None


def _sharding(tensor):
    return sys.modules["torch_xla"]._XLAC._get_xla_sharding_spec(tensor)


def _frames():
    frame = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def sft(words, kill_at=None, callbacks=()):
    """Leaves what this rank saw beside the run's folder."""
    witness = RunObserver(kill_at)
    result = sft_main(words, callbacks=[witness, *callbacks])
    seen = witness.seen | {"result": result, "imported_deepspeed": "deepspeed" in sys.modules}
    Path(f"{words[words.index('--output_dir') + 1]}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen))


def seen(run, rank=0):
    return json.loads(Path(f"{run}.{rank}.json").read_text())


def logged_metric(run, name="loss"):
    """By step, from the run's log."""
    return {entry["global_step"]: entry[name] for entry in runs.logged(run) if name in entry}


def weights(folder):
    (file,) = Path(folder).glob("*model.safetensors")
    return load_file(file)


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=tolerance)


def assert_same_logs(actual, expected, names=("loss", "grad_norm", "learning_rate", "eval_loss")):
    for name in names:
        wanted = logged_metric(expected, name)
        assert wanted, name
        torch.testing.assert_close(
            logged_metric(actual, name), wanted, rtol=0, atol=1e-3, msg=lambda m, n=name: f"{n}: {m}"
        )
