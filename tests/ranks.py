"""Real ranks on loopback, and one `sft` run that every engine must repeat."""

import faulthandler
import json
import os
import random
import signal
import socket
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import runs
import tiny
from ftswift import sft_main

ENGINES = {
    "ddp": [],
    "fsdp": ["--fsdp"],
    "zero1": ["--deepspeed", "zero1"],
    "zero2": ["--deepspeed", "default-zero2"],
    "zero3": ["--deepspeed", "zero3"],
    "zero2-offload": ["--deepspeed", "zero2-offload"],
    "zero3-offload": ["--deepspeed", "zero3-offload"],
}
STEP_ROWS, STEPS = 6, 10


def uneven_chats(count, seed):
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choice([*tiny.COLOURS, *tiny.COLOURS.values()]) for _ in range(rng.randint(1, most)))

    return [tiny.chat(words(30), words(12), system=tiny.SYSTEM) for _ in range(count)]


def write_inputs(folder):
    """19 rows are three whole steps and one of a single row, which leaves a rank with none."""
    tiny.save(folder / "model", "llama", hidden_size=36, intermediate_size=45, num_attention_heads=2)
    tiny.write_rows(folder / "train.jsonl", uneven_chats(19, seed=0))
    tiny.write_rows(folder / "validation.jsonl", uneven_chats(7, seed=1))
    return folder


def flags(inputs, output, tuner="lora", devices=2, *more):
    """The budget cuts each rank's share into a different number of passes."""
    return [
        *("--model", inputs / "model", "--dataset", inputs / "train.jsonl", "--output_dir", output),
        *("--val_dataset", inputs / "validation.jsonl", "--eval_batch_size", 2, "--sft_type", tuner),
        *("--batch_size", 1, "--gradient_accumulation_steps", STEP_ROWS // devices, "--max_steps", STEPS),
        *("--learning_rate", 0.01, "--logging_steps", 1, "--save_steps", 3, "--save_total_limit", 0),
        *("--report_to", "none", *more),
    ]


class Witness(transformers.TrainerCallback):
    """Notes what the engine made of the model and optimizer, and can kill its own process before a step."""

    def __init__(self, kill_at=None):
        self.kill_at, self.seen = kill_at, {"passes": 0, "tokens": []}

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        trainer = next(f.f_locals["self"] for f in _frames() if f.f_code.co_name == "_inner_training_loop")
        layers = [optimizer]
        while hasattr(layers[-1], "optimizer"):
            layers.append(layers[-1].optimizer)
        weight = model.get_input_embeddings().weight
        self.seen |= {
            "wrapper": type(trainer.model_wrapped).__name__,
            "optimizers": [type(layer).__name__ for layer in layers],
            "stage": getattr(trainer.model_wrapped, "zero_optimization_stage", lambda: None)(),
            "offloads": bool(getattr(trainer.model_wrapped, "zero_offload_optimizer", lambda: None)()),
            "weight": [type(weight).__name__, list(getattr(weight, "_local_tensor", weight).shape)],
            "device": weight.device.type,
        }
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def on_step_begin(self, args, state, control, **_):
        self.seen["tokens"].append([])
        if state.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def _count(self, module, inputs):
        if module.training and torch.is_grad_enabled() and self.seen["tokens"]:
            self.seen["tokens"][-1].append(list(inputs[0].shape))


def _frames():
    frame = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def sft(words, kill_at=None, callbacks=()):
    """Leaves what this rank saw beside the run's folder."""
    words, witness = [str(word) for word in words], Witness(kill_at)
    result = sft_main(words, callbacks=[witness, *callbacks])
    seen = witness.seen | {"result": result, "imported_deepspeed": "deepspeed" in sys.modules}
    Path(f"{words[words.index('--output_dir') + 1]}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen))
    return result


def seen(run, rank=0):
    return json.loads(Path(f"{run}.{rank}.json").read_text())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(log, function, *args, size=2, nodes=1, deepspeed=False):
    """`function(*args)` on each rank."""
    port = free_port()
    return [
        runs.start(_as_rank, rank, size, nodes, port, deepspeed, function, args, output=f"{log}.{rank}.log")
        for rank in range(size)
    ]


def run(log, function, *args, expect=0, **settings):
    codes = [runs.finish(process) for process in start(log, function, *args, **settings)]
    output = [Path(f"{log}.{rank}.log").read_text() for rank in range(len(codes))]
    assert codes == (expect if isinstance(expect, list) else [expect] * len(codes)), "\n".join(output)
    return output


def _as_rank(rank, size, nodes, port, deepspeed, function, args):
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % (size // nodes), "LOCAL_WORLD_SIZE": size // nodes}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()})
    faulthandler.dump_traceback_later(int(os.environ.get("HANG_SECONDS", 240)), exit=True)
    if deepspeed:
        import deepspeed.ops

        deepspeed.ops.__compatible_ops__ = {}  # or it compiles a shared-memory all-reduce for minutes; gloo serves
    from ftswift_cli.console import console

    with console():
        return function(*args)


def figures(run, name="loss"):
    """By step, from the run's log."""
    return {entry["global_step"]: entry[name] for entry in runs.logged(run) if name in entry}


def weights(checkpoint):
    (file,) = Path(checkpoint).glob("*model.safetensors")
    return load_file(file)
