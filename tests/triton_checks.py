"""Run by `test_triton.py`, each in a process of its own: Triton reads TRITON_INTERPRET when a kernel is defined."""

import tempfile
from functools import partial
from unittest import mock

import torch
from torch import nn

from ftswift.fast.kernels import eager
from ftswift.fast.kernels.eager import Norm

TOKENS = 19


def norm_formula(x, weight):
    return nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-5)


def rotary_formula(x, weight=None, *, cos, sin):
    x = x if weight is None else norm_formula(x, weight)
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def autograd(formula, grad, *inputs):
    """The output and the gradients, in fp64: torch's own sums in fp32 can be further off than a kernel is."""
    inputs = [each.detach().double().requires_grad_() for each in inputs]
    output = formula(*inputs)
    return [output, *torch.autograd.grad(output, inputs, grad.double())]


def cases(kernels, dtype, device):
    """For each kernel: its results, and torch's own from the same inputs. No width is a power of two."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    for trainable in (False, True):
        x, grad, residual, weight = random(TOKENS, 72), random(TOKENS, 72), random(TOKENS, 72), random(72)
        norm, (output, grad_x, grad_weight) = Norm(weight, 1e-5, trainable), autograd(norm_formula, grad, x, weight)
        yield [kernels.rms_norm(x, norm, dtype)], [output]
        results = kernels.rms_norm_backward(grad, x, norm, residual if trainable else None)
        yield results, [output, grad_x + trainable * residual, grad_weight if trainable else None]

    angles = random(TOKENS, 12).float().repeat(1, 2)
    cos, sin, x, grad = angles.cos().to(dtype), angles.sin().to(dtype), random(TOKENS, 3, 24), random(TOKENS, 3, 24)
    for norm in (None, Norm(random(24), 1e-5, False), Norm(random(24), 1e-5, True)):
        formula = partial(rotary_formula, cos=cos.float(), sin=sin.float())
        output, grad_x, *grad_weight = autograd(formula, grad, x, *(norm or ())[:1])
        yield [kernels.rotary(x, cos, sin, norm)], [output]
        results = kernels.rotary_backward(grad, norm and x, cos, sin, norm)
        yield results, [grad_x, grad_weight[0] if norm and norm.trainable else None]

    gate, up, grad = (3 * random(TOKENS, 1100) for _ in range(3))
    expected = autograd(lambda gate, up: nn.functional.silu(gate) * up, grad, gate, up)
    yield [kernels.swiglu(gate, up)], expected[:1]
    yield kernels.swiglu_backward(grad.clone(), gate, up), expected

    seed = torch.tensor([0, 2**31 - 9], dtype=torch.int32, device=device)[1]  # so that the index overflows
    dropped = eager.dropout(gate.float(), seed, 0.3)
    yield [kernels.dropout(gate, seed, 0.3), kernels.dropout(gate, seed, 0.3, up.clone())], [dropped, dropped + up]

    logits, targets = 4 * random(5, 9000), torch.tensor([0, 8999, 8192, 7, 7], device=device)
    logits[3, 7] = 30
    for smoothing, wants_grad in ((0.0, True), (0.1, True), (0.0, False)):
        formula = partial(nn.functional.cross_entropy, target=targets, reduction="none", label_smoothing=smoothing)
        losses, grad = autograd(formula, logits.new_ones(5), logits)
        results = kernels.cross_entropy(logits.clone(), targets, smoothing, wants_grad)
        yield results, [losses, logits.argmax(1) == targets, grad if wants_grad else None]


def assert_right(kernels, dtype, device):
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    for case, (results, expected) in enumerate(cases(kernels, dtype, device)):
        for result, wanted in zip(results, expected, strict=True):
            assert (result is None) == (wanted is None), (case, dtype)
            if wanted is not None:
                assert (result.float() - wanted.float()).norm() <= tolerance * wanted.float().norm(), (case, dtype)


def interpret():
    import tiny
    from ftswift import Trainer
    from ftswift.fast import self_check
    from ftswift.fast.kernels.triton_ops import TRITON

    for dtype in (torch.float32, torch.bfloat16):
        assert_right(TRITON, dtype, "cpu")

    model, rows = tiny.with_lora(tiny.model("qwen3")), tiny.token_rows(2, prefix=4)
    expected = tiny.plain_step(model, rows)
    with mock.patch.object(self_check, "fastest_kernels_for", lambda _: TRITON), tempfile.TemporaryDirectory() as out:
        trainer = Trainer(model, tiny.training_arguments(out), tiny.padded, rows)
        trainer.add_callback(recorder := tiny.StepRecorder())
        loss = trainer.train().training_loss

    assert trainer._step_runner._paths.path.tuned_model.optimizations.executor.kernels is TRITON
    tiny.assert_same_step((loss, recorder.gradients[0]), expected)


def compile_for_gpus():
    """Every launch that `cases` makes, built for an H100 in bf16 and for a T4 in fp16."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from ftswift.fast.kernels import triton_kernels, triton_ops

    def build(kernel, grid, *arguments, num_warps=4, **settings):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | settings
        constants = {name: value for name, value in given.items() if name in settings or value is None}
        types = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        source = ASTSource(kernel, types, constants)
        assert triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps}).asm["cubin"]
        built.add(kernel.__name__)

    public = {name for name, each in vars(triton_kernels).items() if isinstance(each, JITFunction) and name[0] != "_"}
    for capability, dtype in ((90, torch.bfloat16), (75, torch.float16)):  # noqa: B007 - `build` reads it
        built = set()
        with mock.patch.object(triton_ops, "_launch", build):
            list(cases(triton_ops.TRITON, dtype, "cpu"))
        assert built == public
