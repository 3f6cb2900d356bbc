"""One part of the tuned path against fp32 on the same inputs. It may be 1.5 times as far off as the plain part is.

Rounding grows from layer to layer until it would hide a wrong kernel. Within one part it is about 1%."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftswift.fast.attention import PackedCall
from ftswift.fast.float32 import in_float32, widened
from ftswift.fast.kernels import eager
from ftswift.fast.kernels.attention import EAGER_ATTENTION, MASKED_SDPA, AttentionKernel, AttentionParams
from ftswift.fast.kernels.eager import Kernels
from ftswift.fast.layers import Forward
from ftswift.fast.packing import Layout, Row, pack
from ftswift.utils import compat

TOLERATED_RATIO = 1.5
# Below this, errors are those of another order of fp32 sums.
LEAST_ERROR = 2e-4
SAMPLED_LAYERS = 3
DROPOUT_SEED = 12345
TRIAL_WINDOW = 50

Item = TypeVar("Item")


@dataclass(frozen=True)
class Errors:
    """Relative to fp32."""

    tuned: float
    plain: float

    @property
    def ratio(self) -> float:
        """Infinite for a NaN."""
        ratio = self.tuned / max(self.plain, LEAST_ERROR)
        return math.inf if math.isnan(ratio) else ratio


Report = dict[str, Errors]


def first_fault(reports: Sequence[Report]) -> str | None:
    """By the median over the layers: a wrong kernel is wrong in each, and chance spoils one at most."""
    for name in dict.fromkeys(name for report in reports for name in report):
        ranked = sorted((report[name] for report in reports if name in report), key=lambda errors: errors.ratio)
        if (errors := ranked[len(ranked) // 2]).ratio > TOLERATED_RATIO:
            return f"its {name} differs from fp32's by {errors.tuned:.2g}, and the plain one by {errors.plain:.2g}"
    return None


def spread_sample(items: Sequence[Item]) -> list[Item]:
    """The first, the middle one and the last."""
    places = {(len(items) - 1) * step // (SAMPLED_LAYERS - 1) for step in range(SAMPLED_LAYERS)}
    return [items[place] for place in sorted(places)] if items else []


def check_loss(kernels: Kernels, logits: Tensor, targets: Tensor, smoothing: float) -> Report:
    """The plain loss is taken in fp32 too, and only its gradient is rounded."""
    with torch.enable_grad():
        wide = logits.float().requires_grad_()
        exact = nn.functional.cross_entropy(wide, targets, reduction="none", label_smoothing=smoothing)
        (exact_grad,) = torch.autograd.grad(exact.sum(), wide)
    losses, _, grad = kernels.cross_entropy(logits.detach().clone(), targets, smoothing, True)
    assert grad is not None
    rounded = exact_grad.to(logits.dtype)
    return {
        "loss": Errors(_error(losses, exact), 0.0),
        "loss's gradient": Errors(_error(grad, exact_grad), _error(rounded, exact_grad)),
    }


def check_attention(kernel: AttentionKernel, inputs: Sequence[Tensor], params: AttentionParams) -> Report:
    """A layer's real queries, keys and values, repeated over a tree that is longer than a kernel's blocks."""
    layout, device = _trial_layout(), inputs[0].device
    inputs = [each[torch.arange(layout.tokens, device=device) % len(each)] for each in inputs]

    def run(chosen: AttentionKernel, tensors: Sequence[Tensor]) -> list[Tensor]:
        query, key, value = (each.detach().requires_grad_() for each in tensors)
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            output = chosen.for_inputs(query, value, params).attend(query, key, value, layout, params)
            return [output.detach(), *torch.autograd.grad(output, (query, key, value), _noise_like(output))]

    # The plain path may be either, and a flash kernel's gradients are further off than eager attention's.
    tuned, *plain = (run(each, inputs) for each in (kernel, EAGER_ATTENTION, MASKED_SDPA))
    rounding = torch.finfo(inputs[0].dtype).eps / 2
    with in_float32(nn.Module(), device):
        exact = run(EAGER_ATTENTION, widened(inputs))
    names = "output", "queries' gradient", "keys' gradient", "values' gradient"
    return {
        name: Errors(_error(ours, wanted), max(rounding, *(_error(each, wanted) for each in theirs)))
        for name, ours, wanted, *theirs in zip(names, tuned, exact, *plain, strict=True)
    }


def check_layer(layer: nn.Module, forward: Forward, x: Tensor, keywords: Mapping[str, Any], *, drops: bool) -> Report:
    """`forward` against the layer's own, on the layer's real input. With `drops`, LoRA's dropout is on, and `forward`
    must draw every mask from `DROPOUT_SEED`."""
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    own = partial(type(layer).forward, layer)

    def run(function: Forward, inputs: Tensor, given: Mapping[str, Any]) -> list[Sequence[Tensor]]:
        with torch.enable_grad():
            output = function(inputs := inputs.detach().requires_grad_(), **given)
            grad_x, *grads = torch.autograd.grad(
                output, [inputs, *trained], _noise_like(output), materialize_grads=True
            )
        # Token by token: a few tokens have activations a thousand times the others'.
        return [[output.detach().flatten(0, -2)], [grad_x.flatten(0, -2)], [grad.reshape(1, -1) for grad in grads]]

    exact_keywords = widened(dict(keywords))
    if call := keywords.get("ftswift_packed"):
        exact_keywords["ftswift_packed"] = PackedCall(call.layout, EAGER_ATTENTION)
    dropouts = [module for module in _adapters(layer, "lora_dropout") if drops and isinstance(module, nn.Dropout)]
    with _with_nonzero_b(layer), ExitStack() as stack:
        for dropout in dropouts:
            stack.enter_context(compat.override_attr(dropout, "training", True))
        tuned = run(forward, x, keywords)
        for dropout in dropouts:
            stack.enter_context(dropout.register_forward_hook(_with_fixed_mask))
        plain = run(own, x, keywords)
        with in_float32(layer, x.device):
            exact = run(own, x.float(), exact_keywords)
    names = "output", "input's gradient", "weights' gradient"
    return {
        name: Errors(_error_by_row(ours, wanted), _error_by_row(theirs, wanted))
        for name, ours, theirs, wanted in zip(names, tuned, plain, exact, strict=True)
        if wanted
    }


class RecordingAttention(AttentionKernel):
    """Keeps each layer's inputs, for `check_attention`."""

    name = "recording"

    def __init__(self) -> None:
        self.calls: list[tuple[Sequence[Tensor], AttentionParams]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        self.calls.append(((query, key, value), replace(params, window=None)))
        return EAGER_ATTENTION.attend(query, key, value, layout, params)


def _trial_layout() -> Layout:
    rows = [(1,) * 140 + (2,) * 20, (1,) * 140 + (3,) * 30, (1,) * 10 + (4,) * 50, (5,) * 35]
    return pack([Row(ids, (), (), index) for index, ids in enumerate(rows)]).layout


def _noise_like(tensor: Tensor) -> Tensor:
    """The same numbers in every precision."""
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return noise.bfloat16().to(tensor.device, tensor.dtype)


def _error(tensor: Tensor, exact: Tensor) -> float:
    return _error_by_row([tensor.reshape(1, -1)], [exact.reshape(1, -1)])


def _error_by_row(matrices: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The root mean square of the rows' relative errors."""
    errors = [
        (matrix.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1).clamp(min=1e-20)
        for matrix, wanted in zip(matrices, exact, strict=True)
    ]
    return torch.cat(errors).square().mean().sqrt().item()


def _adapters(layer: nn.Module, table: str) -> list[Any]:
    adapted = [module for module in layer.modules() if isinstance(module, lora.LoraLayer)]
    return [part for module in adapted for part in getattr(module, table).values()]


@contextmanager
def _with_nonzero_b(layer: nn.Module) -> Iterator[None]:
    """A new adapter's B is zero, which would hide the adapter's product and A's gradient."""
    with ExitStack() as stack:
        torch.clear_autocast_cache()  # it holds each weight's cast, and does not see new data
        stack.callback(torch.clear_autocast_cache)
        for weight in (up.weight for up in _adapters(layer, "lora_B")):
            stack.enter_context(compat.override_attr(weight, "data", weight.data + 0.02 * _noise_like(weight)))
        yield


def _with_fixed_mask(dropout: nn.Dropout, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    x = inputs[0]
    seed = torch.tensor(DROPOUT_SEED, dtype=torch.int32, device=x.device)
    return eager.dropout(x.flatten(0, -2), seed, dropout.p).view_as(x) / (1 - dropout.p)
