"""Triton kernels, which `triton_ops.py` launches. Each reads contiguous rows, one program a row, and computes in fp32.

No kernel is told the number of tokens as a constant, so a new length compiles nothing."""

import triton
import triton.language as tl

from ftswift.fast.kernels.eager import HASH_ROUNDS

SHIFT_1, MULTIPLIER_1, SHIFT_2, MULTIPLIER_2 = (tl.constexpr(number) for pair in HASH_ROUNDS for number in pair)


@triton.jit
def rms_norm(x_ptr, weight_ptr, out_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + at, inside, 0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, inside, 0).to(tl.float32)
    tl.store(out_ptr + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, inside)


@triton.jit(do_not_specialize=["tokens"])
def rms_norm_backward(
    grad_ptr,
    x_ptr,
    weight_ptr,
    grad_residual_ptr,
    out_ptr,
    grad_x_ptr,
    grad_weight_ptr,
    tokens,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program takes ROWS rows, and writes their part of the weight's gradient: atomic sums would have no order."""
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = tl.load(weight_ptr + columns, columns < WIDTH, 0).to(tl.float32)
    grad_weight = tl.zeros([BLOCK], tl.float32)
    for offset in range(ROWS):
        row = program * ROWS + offset
        inside, at = (columns < WIDTH) & (row < tokens), row * WIDTH + columns
        x = tl.load(x_ptr + at, inside, 0).to(tl.float32)
        grad = tl.load(grad_ptr + at, inside, 0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        unit, grad_unit = x * inverse_rms, grad * weight
        grad_x = (grad_unit - unit * (tl.sum(grad_unit * unit) / WIDTH)) * inverse_rms
        if grad_residual_ptr is not None:
            grad_x += tl.load(grad_residual_ptr + at, inside, 0).to(tl.float32)
        tl.store(out_ptr + at, unit * weight, inside)
        tl.store(grad_x_ptr + at, grad_x, inside)
        grad_weight += tl.where(inside, grad * unit, 0)
    if grad_weight_ptr is not None:
        tl.store(grad_weight_ptr + program * WIDTH + columns, grad_weight, columns < WIDTH)


@triton.jit
def _halves(pointer, at, inside, HALF: tl.constexpr):
    return tl.load(pointer + at, inside, 0).to(tl.float32), tl.load(pointer + at + HALF, inside, 0).to(tl.float32)


@triton.jit
def rotary(
    x_ptr,
    cos_ptr,
    sin_ptr,
    weight_ptr,
    out_ptr,
    eps,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes one token: the two halves of each of its heads."""
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, BLOCK)[None]
    inside, at = (heads < HEADS) & (columns < HALF), (token * HEADS + heads) * (2 * HALF) + columns
    first, second = _halves(x_ptr, at, inside, HALF)
    if weight_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
        weight_first, weight_second = _halves(weight_ptr, columns, columns < HALF, HALF)
        first, second = first * inverse_rms * weight_first, second * inverse_rms * weight_second
    cos_first, cos_second = _halves(cos_ptr, token * (2 * HALF) + columns, columns < HALF, HALF)
    sin_first, sin_second = _halves(sin_ptr, token * (2 * HALF) + columns, columns < HALF, HALF)
    tl.store(out_ptr + at, first * cos_first - second * sin_first, inside)
    tl.store(out_ptr + at + HALF, second * cos_second + first * sin_second, inside)


@triton.jit
def rotary_backward(
    grad_ptr,
    x_ptr,
    cos_ptr,
    sin_ptr,
    weight_ptr,
    grad_x_ptr,
    grad_weight_ptr,
    eps,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, BLOCK)[None]
    inside, at = (heads < HEADS) & (columns < HALF), (token * HEADS + heads) * (2 * HALF) + columns
    of_token = token * (2 * HALF) + columns
    first, second = _halves(grad_ptr, at, inside, HALF)
    cos_first, cos_second = _halves(cos_ptr, of_token, columns < HALF, HALF)
    sin_first, sin_second = _halves(sin_ptr, of_token, columns < HALF, HALF)
    first, second = first * cos_first + second * sin_second, second * cos_second - first * sin_first
    if weight_ptr is not None:
        x_first, x_second = _halves(x_ptr, at, inside, HALF)
        inverse_rms = tl.rsqrt(tl.sum(x_first * x_first + x_second * x_second, 1)[:, None] / (2 * HALF) + eps)
        unit_first, unit_second = (
            tl.where(inside, x_first * inverse_rms, 0),
            tl.where(inside, x_second * inverse_rms, 0),
        )
        if grad_weight_ptr is not None:
            tl.store(grad_weight_ptr + of_token, tl.sum(first * unit_first, 0)[None], columns < HALF)
            tl.store(grad_weight_ptr + of_token + HALF, tl.sum(second * unit_second, 0)[None], columns < HALF)
        weight_first, weight_second = _halves(weight_ptr, columns, columns < HALF, HALF)
        first, second = first * weight_first, second * weight_second
        along = tl.sum(first * unit_first + second * unit_second, 1)[:, None] / (2 * HALF)
        first, second = (first - unit_first * along) * inverse_rms, (second - unit_second * along) * inverse_rms
    tl.store(grad_x_ptr + at, first, inside)
    tl.store(grad_x_ptr + at + HALF, second, inside)


@triton.jit
def _part_of_row(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH


@triton.jit
def swiglu(gate_ptr, up_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = _part_of_row(WIDTH, BLOCK)
    gate = tl.load(gate_ptr + at, inside, 0).to(tl.float32)
    tl.store(out_ptr + at, gate * tl.sigmoid(gate) * tl.load(up_ptr + at, inside, 0).to(tl.float32), inside)


@triton.jit
def swiglu_backward(grad_ptr, gate_ptr, up_ptr, out_ptr, grad_up_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The gate's gradient is written over `grad`."""
    at, inside = _part_of_row(WIDTH, BLOCK)
    grad = tl.load(grad_ptr + at, inside, 0).to(tl.float32)
    gate = tl.load(gate_ptr + at, inside, 0).to(tl.float32)
    up = tl.load(up_ptr + at, inside, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    activation = gate * sigmoid
    tl.store(out_ptr + at, activation * up, inside)
    tl.store(grad_up_ptr + at, grad * activation, inside)
    tl.store(grad_ptr + at, grad * up * (sigmoid + activation * (1 - sigmoid)), inside)


@triton.jit(do_not_specialize=["threshold"], do_not_specialize_on_alignment=["seed_ptr"])
def dropout(x_ptr, seed_ptr, out_ptr, threshold, ADDS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = _part_of_row(WIDTH, BLOCK)
    bits = at.to(tl.int32) + tl.load(seed_ptr)
    bits = (bits ^ (bits >> SHIFT_1)) * MULTIPLIER_1
    bits = (bits ^ (bits >> SHIFT_2)) * MULTIPLIER_2
    kept = tl.where((bits >> 8) >= threshold, tl.load(x_ptr + at, inside, 0).to(tl.float32), 0)
    if ADDS:
        kept += tl.load(out_ptr + at, inside, 0).to(tl.float32)
    tl.store(out_ptr + at, kept, inside)


@triton.jit(do_not_specialize_on_alignment=["targets_ptr"])
def cross_entropy(
    logits_ptr,
    targets_ptr,
    losses_ptr,
    hits_ptr,
    SMOOTHING: tl.constexpr,
    WANTS_GRAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One pass over a row finds its log-sum-exp, and a second writes the gradient over it."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * WIDTH
    target = tl.load(targets_ptr + row)
    # A label outside the vocabulary gives NaN, which stops the run, and reads no foreign memory.
    at_label = tl.load(logits_ptr + target, (target >= 0) & (target < WIDTH), float("nan")).to(tl.float32)
    largest = tl.full([], -1e38, tl.float32)
    exp_sum = tl.zeros([], tl.float32)
    logit_sum = tl.zeros([], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + columns, columns < WIDTH, float("-inf")).to(tl.float32)
        grown = tl.maximum(largest, tl.max(logits))
        exp_sum = exp_sum * tl.exp(largest - grown) + tl.sum(tl.exp(logits - grown))
        largest = grown
        if SMOOTHING > 0:
            logit_sum += tl.sum(tl.where(columns < WIDTH, logits, 0))
    expected = (1 - SMOOTHING) * at_label + SMOOTHING * logit_sum / WIDTH
    tl.store(losses_ptr + row, largest - expected + tl.log(exp_sum))
    tl.store(hits_ptr + row, at_label >= largest)
    if WANTS_GRAD:
        tl.debug_barrier()  # every thread has read the label's logit
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits = tl.load(logits_ptr + columns, columns < WIDTH, 0).to(tl.float32)
            grad = tl.exp(logits - largest) / exp_sum - SMOOTHING / WIDTH
            tl.store(logits_ptr + columns, tl.where(columns == target, grad - (1 - SMOOTHING), grad), columns < WIDTH)
