"""Compares one component of the tuned path (loss, attention or layer) with an fp32 reference on the same inputs.

It passes if its error is at most 1.5 times the plain path's. Components are checked one at a time because rounding,
about 1% within one, grows from layer to layer until it would hide a wrong kernel.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from peft.tuners import lora
from torch import Tensor, nn
from typing_extensions import override

from ftswift.fast.attention import PackedCall
from ftswift.fast.float32 import in_float32, upcast
from ftswift.fast.kernels import eager
from ftswift.fast.kernels.attention import EAGER_ATTENTION, MASKED_SDPA, AttentionKernel, AttentionParams
from ftswift.fast.kernels.eager import Kernels
from ftswift.fast.layers import Forward
from ftswift.fast.packing import Layout, Row, pack
from ftswift.utils import compat

TOLERATED_RATIO = 1.5
# Summing in a different order causes errors up to this size even in fp32.
MIN_ERROR = 2e-4
SAMPLED_LAYERS = 3
DROPOUT_SEED = 12345
TEST_WINDOW = 50

Item = TypeVar("Item")


@dataclass(frozen=True)
class RelativeErrors:
    """The errors of the tuned and the plain path, relative to the fp32 reference."""

    tuned: float
    plain: float

    @property
    def ratio(self) -> float:
        """The tuned path's error divided by the plain path's, or infinity for a NaN."""
        ratio = self.tuned / max(self.plain, MIN_ERROR)
        return math.inf if math.isnan(ratio) else ratio


ErrorReport = dict[str, RelativeErrors]


def find_excessive_error(reports: Sequence[ErrorReport]) -> str | None:
    """Describes the first result whose error is too large, or returns None.

    It judges the median over the layers: a wrong kernel is wrong in every layer, and chance spoils one at most.
    """
    for name in dict.fromkeys(name for report in reports for name in report):
        ranked = sorted((report[name] for report in reports if name in report), key=lambda errors: errors.ratio)
        if (errors := ranked[len(ranked) // 2]).ratio > TOLERATED_RATIO:
            return f"the {name} differs from the fp32 reference by {errors.tuned:.2g} (plain path: {errors.plain:.2g})"
    return None


def sample_evenly(items: Sequence[Item]) -> list[Item]:
    """Returns the first, the middle and the last item."""
    indices = {(len(items) - 1) * step // (SAMPLED_LAYERS - 1) for step in range(SAMPLED_LAYERS)}
    return [items[index] for index in sorted(indices)] if items else []


def check_loss(kernels: Kernels, logits: Tensor, targets: Tensor, smoothing: float) -> ErrorReport:
    """Measures the errors of the cross-entropy kernel. The plain loss is fp32 too, and only its gradient is rounded."""
    with torch.enable_grad():
        fp32_logits = logits.float().requires_grad_()
        reference = nn.functional.cross_entropy(fp32_logits, targets, reduction="none", label_smoothing=smoothing)
        (reference_grad,) = torch.autograd.grad(reference.sum(), fp32_logits)
    losses, _, grad = kernels.cross_entropy(logits.detach().clone(), targets, smoothing, True)
    assert grad is not None
    rounded = reference_grad.to(logits.dtype)
    return {
        "loss": RelativeErrors(_error(losses, reference), 0.0),
        "logit gradient": RelativeErrors(_error(grad, reference_grad), _error(rounded, reference_grad)),
    }


def check_attention(kernel: AttentionKernel, inputs: Sequence[Tensor], params: AttentionParams) -> ErrorReport:
    """Measures the errors of an attention kernel's output and gradients.

    `inputs` are a layer's real query, key and value. They are repeated over a prefix tree longer than a kernel's
    blocks.
    """
    layout, device = _test_layout(), inputs[0].device
    inputs = [item[torch.arange(layout.tokens, device=device) % len(item)] for item in inputs]

    def run(attention_kernel: AttentionKernel, tensors: Sequence[Tensor]) -> list[Tensor]:
        query, key, value = (item.detach().requires_grad_() for item in tensors)
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            output = attention_kernel.for_inputs(query, value, params).attend(query, key, value, layout, params)
            return [output.detach(), *torch.autograd.grad(output, (query, key, value), _noise_like(output))]

    # The plain path may use eager attention or SDPA, whose flash kernel has less accurate gradients.
    tuned, *plain = (run(item, inputs) for item in (kernel, EAGER_ATTENTION, MASKED_SDPA))
    rounding = torch.finfo(inputs[0].dtype).eps / 2
    with in_float32(nn.Module(), device):
        reference = run(EAGER_ATTENTION, upcast(inputs))
    names = "output", "query gradient", "key gradient", "value gradient"
    return {
        name: RelativeErrors(_error(actual, expected), max(rounding, *(_error(item, expected) for item in baseline)))
        for name, actual, expected, *baseline in zip(names, tuned, reference, *plain, strict=True)
    }


def check_layer(
    layer: nn.Module, forward: Forward, x: Tensor, layer_kwargs: Mapping[str, Any], *, with_dropout: bool
) -> ErrorReport:
    """Measures the errors of `forward` and of the layer's own forward pass, on the layer's real input.

    `with_dropout` turns LoRA dropout on. `forward` must then draw every mask from `DROPOUT_SEED`.
    """
    trainable = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    plain_forward = partial(type(layer).forward, layer)

    def run(function: Forward, inputs: Tensor, kwargs: Mapping[str, Any]) -> list[Sequence[Tensor]]:
        with torch.enable_grad():
            output = function(inputs := inputs.detach().requires_grad_(), **kwargs)
            grad_x, *grads = torch.autograd.grad(
                output, [inputs, *trainable], _noise_like(output), materialize_grads=True
            )
        # Errors are taken per token, because a few tokens have activations a thousand times as large as the rest.
        return [[output.detach().flatten(0, -2)], [grad_x.flatten(0, -2)], [grad.reshape(1, -1) for grad in grads]]

    reference_kwargs = upcast(dict(layer_kwargs))
    if call := layer_kwargs.get("ftswift_packed"):
        reference_kwargs["ftswift_packed"] = PackedCall(call.layout, EAGER_ATTENTION)
    dropouts = [
        module for module in _lora_submodules(layer, "lora_dropout") if with_dropout and isinstance(module, nn.Dropout)
    ]
    with _with_nonzero_b(layer), ExitStack() as stack:
        for dropout in dropouts:
            stack.enter_context(compat.override_attr(dropout, "training", True))
        tuned = run(forward, x, layer_kwargs)
        for dropout in dropouts:
            stack.enter_context(dropout.register_forward_hook(_with_fixed_mask))
        plain = run(plain_forward, x, layer_kwargs)
        with in_float32(layer, x.device):
            reference = run(plain_forward, x.float(), reference_kwargs)
    names = "layer output", "input gradient", "weight gradient"
    return {
        name: RelativeErrors(_error_by_row(actual, expected), _error_by_row(baseline, expected))
        for name, actual, baseline, expected in zip(names, tuned, plain, reference, strict=True)
        if expected
    }


class RecordingAttention(AttentionKernel):
    """Eager attention that records each layer's inputs, for `check_attention`."""

    name = "recording"

    def __init__(self) -> None:
        self.calls: list[tuple[Sequence[Tensor], AttentionParams]] = []

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        self.calls.append(
            (
                (query, key, value),
                replace(params, window=None, sinks=None if params.sinks is None else params.sinks.detach().clone()),
            )
        )
        return EAGER_ATTENTION.attend(query, key, value, layout, params)


def _test_layout() -> Layout:
    rows = [(1,) * 140 + (2,) * 20, (1,) * 140 + (3,) * 30, (1,) * 10 + (4,) * 50, (5,) * 35]
    return pack([Row(ids, (), (), index) for index, ids in enumerate(rows)]).layout


def _noise_like(tensor: Tensor) -> Tensor:
    """Returns fixed random values that are the same in every precision."""
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return noise.bfloat16().to(tensor.device, tensor.dtype)


def _error(tensor: Tensor, reference: Tensor) -> float:
    return _error_by_row([tensor.reshape(1, -1)], [reference.reshape(1, -1)])


def _error_by_row(matrices: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """Returns the root mean square of the rows' relative errors."""
    errors = [
        (matrix.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-20)
        for matrix, expected in zip(matrices, reference, strict=True)
    ]
    return torch.cat(errors).square().mean().sqrt().item()


def _lora_submodules(layer: nn.Module, attribute: str) -> list[Any]:
    adapted = [module for module in layer.modules() if isinstance(module, lora.LoraLayer)]
    return [submodule for module in adapted for submodule in getattr(module, attribute).values()]


@contextmanager
def _with_nonzero_b(layer: nn.Module) -> Iterator[None]:
    """Adds noise to LoRA's B, which starts at zero and would hide the adapter's output and A's gradient."""
    with ExitStack() as stack:
        torch.clear_autocast_cache()  # it caches each weight's cast, and would miss the new values
        stack.callback(torch.clear_autocast_cache)
        for weight in (lora_b.weight for lora_b in _lora_submodules(layer, "lora_B")):
            stack.enter_context(compat.override_attr(weight, "data", weight.data + 0.02 * _noise_like(weight)))
        yield


def _with_fixed_mask(dropout: nn.Dropout, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    x = inputs[0]
    seed = torch.tensor(DROPOUT_SEED, dtype=torch.int32, device=x.device)
    return eager.dropout(x.flatten(0, -2), seed, dropout.p).view_as(x) / (1 - dropout.p)
