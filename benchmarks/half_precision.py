"""What a LoRA pass in bf16 keeps for backward, and how far its gradient is from fp32's, beside plain PEFT.

python benchmarks/half_precision.py dialogues.jsonl
"""

import argparse
import copy
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor

from ftswift import SwiftOptions
from ftswift.fast import layers
from ftswift.fast.kernels import eager
from ftswift.fast.path import build_tuned_path
from ftswift_backends.base import Backend
from tables import describe_machine, format_table
from workload import MODEL

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SEEDS = torch.arange(len(PROJECTIONS), dtype=torch.int32) * 10**7


def saved_bytes(model: Any, forward: Callable[[], Any]) -> int:
    """Returns the bytes that `forward` saves for the backward pass, apart from the weights."""
    storages, weights = {}, {weight.data_ptr() for weight in model.parameters()}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), torch.autocast("cpu", torch.bfloat16):
        forward()
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def gradient(model: Any, loss: Tensor) -> Tensor:
    """Returns the gradient of all trainable parameters as one vector."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])


def plain_gradient(model: Any, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns plain PEFT's gradient on a copy of the model, under the dropout masks that `SEEDS` give."""
    model = copy.deepcopy(model).float() if dtype == torch.float32 else copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            seed = SEEDS[PROJECTIONS.index(name.split(".")[-3])]
            module.register_forward_hook(
                lambda drop, x, _, seed=seed: eager.dropout(x[0][0], seed, drop.p).unsqueeze(0) / (1 - drop.p)
            )
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        loss = model(ids, labels=ids, use_cache=False).loss
    return gradient(model, loss)


def measure(ids: Tensor, dropout: float, folder: str) -> list[str]:
    """Returns the table's row for one dropout probability."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model = get_peft_model(
        base, LoraConfig(r=8, lora_alpha=32, lora_dropout=dropout, target_modules=PROJECTIONS)
    ).train()
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # as after some training: at zero, A would have no gradient
            weight.data.normal_(std=0.002)
    arguments, backend = transformers.TrainingArguments(folder, use_cpu=True), Backend(torch.device("cpu"))
    with torch.autocast("cpu", torch.bfloat16):
        path = build_tuned_path(model, SwiftOptions(), arguments, backend, sample_rows=ids.tolist())
    (forward_pass,) = path.split({"input_ids": ids, "labels": ids})
    plain_bytes = saved_bytes(model, lambda: model.get_decoder()(ids, use_cache=False))
    with path.patched(forward_pass), mock.patch.object(layers, "draw_seeds", lambda *_: SEEDS):
        tuned_bytes = saved_bytes(model, lambda: path.tuned_model(forward_pass.micro_batch))
        with torch.autocast("cpu", torch.bfloat16):
            loss = path.tuned_model(forward_pass.micro_batch).total / forward_pass.labels
        tuned = gradient(model, loss)
    exact, plain = (plain_gradient(model, ids, dtype) for dtype in (torch.float32, torch.bfloat16))
    errors = [f"{(each - exact).norm() / exact.norm():.2%}" for each in (tuned, plain)]
    sizes = [f"{size / 2**20:.0f}" for size in (tuned_bytes, plain_bytes)]
    return [str(dropout), *sizes, f"{tuned_bytes / plain_bytes:.0%}", *errors]


def main() -> None:
    """Measures with and without dropout, and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path, help="its first row is used")
    messages = json.loads(parser.parse_args().dataset.read_text().splitlines()[0])["messages"]
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, return_tensors="pt").input_ids
    with tempfile.TemporaryDirectory() as folder:
        table = [measure(ids, dropout, folder) for dropout in (0.0, 0.05)]
    print(f"{describe_machine()}; {ids.numel()} tokens.\n")
    print(
        format_table(["LoRA dropout", "MiB kept", "plain PEFT's", "share", "gradient's error", "plain PEFT's"], table)
    )


if __name__ == "__main__":
    main()
