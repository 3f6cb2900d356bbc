"""The floor of a LoRA step: the products with the frozen weights, and nothing else.

Each weight is used once forward and once for its input's gradient, so the floor is
4 FLOP x (decoder weights x distinct tokens + output-head weights x label tokens).
"""

import time

import torch
from transformers import PreTrainedModel


@torch.no_grad()
def time_floor(model: PreTrainedModel, *, distinct_tokens: int, label_tokens: int) -> float:
    layers = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear)]
    products = [(layer.weight, distinct_tokens) for layer in layers]
    products.append((model.get_output_embeddings().weight, label_tokens))

    # Allocated and touched beforehand: page faults are no part of the floor.
    buffers = {
        (shape, tokens): (
            torch.randn(tokens, shape[1]),
            torch.zeros(tokens, shape[0]),
            torch.zeros(tokens, shape[1]),
        )
        for shape, tokens in {(weight.shape, tokens) for weight, tokens in products}
    }
    started = time.perf_counter()
    for weight, tokens in products:
        inputs, outputs, gradients = buffers[weight.shape, tokens]
        torch.mm(inputs, weight.T, out=outputs)
        torch.mm(outputs, weight, out=gradients)
    return time.perf_counter() - started
