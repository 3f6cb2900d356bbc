"""A small run in a user's own Trainer subclass, and ways to stop, damage and compare runs."""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import transformers

import tiny
from ftswift import SwiftMixin, SwiftOptions

MODELS = {
    "lora": lambda: tiny.with_lora(tiny.model("llama", attention_dropout=0.1), lora_dropout=0.2),
    "full": lambda: tiny.model("llama", attention_dropout=0.1),
}


class MyTrainer(SwiftMixin, transformers.Trainer):
    pass


class Killed(BaseException):
    pass


class KillAt(transformers.TrainerCallback):
    """Ends the run as it begins the step after `step`, with no chance to save."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Killed


class At(transformers.TrainerCallback):
    """Calls `actions[step]` at that step's end, before its log and save."""

    def __init__(self, actions):
        self.actions = actions

    def on_step_end(self, args, state, control, **_):
        self.actions.get(state.global_step, lambda: None)()


def trainer(folder, model="lora", *, kind=MyTrainer, options=None, callbacks=(), rows=None, **arguments):
    """Dropout, accumulation and three epochs of four steps, the last of each short."""
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "learning_rate": 0.01,
        "lr_scheduler_type": "cosine",
        "max_grad_norm": 1.0,
        "train_sampling_strategy": "random",
        "save_strategy": "steps",
        "save_steps": 3,
        "logging_steps": 2,
    }
    return kind(
        MODELS[model]() if isinstance(model, str) else model,
        tiny.training_arguments(folder, **settings | arguments),
        tiny.padded,
        tiny.token_rows(13) if rows is None else rows,
        tiny.token_rows(4, seed=1),
        callbacks=list(callbacks),
        **({"swift_options": SwiftOptions(**options)} if options else {}),
    )


def trained(*args, resume=None, **keywords):
    built = trainer(*args, **keywords)
    built.train(resume)
    return built


def killed_at(step, *args, resume=None, callbacks=(), **keywords):
    try:
        trained(*args, resume=resume, callbacks=[*callbacks, KillAt(step)], **keywords)
    except Killed:
        return
    raise AssertionError("the run ended before the kill")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


def steps(run):
    return sorted(int(path.name.split("-")[1]) for path in Path(run).glob("checkpoint-*[0-9]"))


def logged(run):
    """What a log says of training, without what depends on the process."""
    kept = ("global_step", "loss", "acc", "grad_norm", "learning_rate", "eval_loss", "margin", "eval_margin")
    entries = tiny.read_lines(Path(run, "logging.jsonl").read_text())
    return [{name: entry[name] for name in kept if name in entry} for entry in entries if "train_loss" not in entry]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def damage(path, how):
    content = bytearray(path.read_bytes())
    if how == "removed":
        path.unlink()
    elif how == "truncated":
        path.write_bytes(content[: len(content) // 2])
    else:
        content[next(at for at in range(len(content) // 2, len(content)) if not content[at : at + 1].isspace())] ^= 1
        path.write_bytes(content)


def start(function, *args, output=os.devnull):
    """A real process, forked from one that has only imported, so that it starts at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ftswift.run.training", "transformers.models.llama.modeling_llama", "pytest"])
    process = context.Process(target=_run, args=(function, args, str(output), str(Path.cwd()), dict(os.environ)))
    process.start()
    return process


def finish(process):
    process.join(600)
    if process.is_alive():
        process.kill()
        raise AssertionError("the process hung")
    return process.exitcode


def _run(function, args, output, folder, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.setpgid(0, 0)  # so that a test can signal the whole job, and nothing else
    multiprocessing.set_start_method("fork", force=True)  # the default of a process that a user starts
    torch.set_num_threads(1)
    with Path(output).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(function(*args))
