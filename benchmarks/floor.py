"""The floor of a LoRA step: the products with the frozen weights, and nothing else.

Each weight is used once forward and once for its input's gradient, so the floor is
4 FLOP x (decoder weights x distinct tokens + output-head weights x label tokens).
On a CPU it is timed with MKL and with oneDNN, and the faster counts.
"""

import time

import torch
from transformers import PreTrainedModel


@torch.no_grad()
def time_floor(model: PreTrainedModel, *, distinct_tokens: int, label_tokens: int) -> float:
    """Returns the seconds that the frozen weights' matrix products take for one step."""
    layers = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear)]
    products = [(layer.weight, distinct_tokens) for layer in layers]
    products.append((model.get_output_embeddings().weight, label_tokens))

    # Allocated and touched beforehand: page faults are no part of the floor.
    like = {"device": model.device, "dtype": model.dtype}
    buffers = {
        (shape, tokens): (
            torch.randn(tokens, shape[1], **like),
            torch.zeros(tokens, shape[0], **like),
            torch.zeros(tokens, shape[1], **like),
        )
        for shape, tokens in {(weight.shape, tokens) for weight, tokens in products}
    }
    seconds, wait = [], torch.get_device_module(model.device).synchronize
    has_onednn = model.device.type == "cpu" and torch.backends.mkldnn.is_available()
    for multiply in (_by_default, _by_onednn) if has_onednn else (_by_default,):
        wait()
        started = time.perf_counter()
        for weight, tokens in products:
            inputs, outputs, gradients = buffers[weight.shape, tokens]
            multiply(inputs, weight, outputs)
            multiply(outputs, weight.T, gradients)
        wait()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _by_default(rows: torch.Tensor, weight: torch.Tensor, result: torch.Tensor) -> None:
    torch.mm(rows, weight.T, out=result)


def _by_onednn(rows: torch.Tensor, weight: torch.Tensor, result: torch.Tensor) -> None:
    """Ignores `result`, since oneDNN cannot write into a given tensor."""
    torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
