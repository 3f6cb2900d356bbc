"""The Triton kernels that `triton_ops.py` launches. They read contiguous rows and compute in fp32.

The number of tokens is never a compile-time constant, so a new length compiles nothing.
"""

import triton
import triton.language as tl

from ftswift.fast.kernels.eager import HASH_ROUNDS

SHIFT_1, MULTIPLIER_1, SHIFT_2, MULTIPLIER_2 = (tl.constexpr(number) for pair in HASH_ROUNDS for number in pair)


@triton.jit
def rms_norm(x_ptr, weight_ptr, out_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Computes RMS norm, with one program per row."""
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + offsets, mask, 0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask, 0).to(tl.float32)
    tl.store(out_ptr + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, mask)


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
    """Computes RMS norm's output and gradients, with one program per ROWS rows.

    Each program writes its own partial sum of the weight's gradient, because atomic adds would not be deterministic.
    """
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = tl.load(weight_ptr + columns, columns < WIDTH, 0).to(tl.float32)
    grad_weight = tl.zeros([BLOCK], tl.float32)
    for offset in range(ROWS):
        row = program * ROWS + offset
        mask, offsets = (columns < WIDTH) & (row < tokens), row * WIDTH + columns
        x = tl.load(x_ptr + offsets, mask, 0).to(tl.float32)
        grad = tl.load(grad_ptr + offsets, mask, 0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        normalized, grad_normalized = x * inverse_rms, grad * weight
        grad_x = (grad_normalized - normalized * (tl.sum(grad_normalized * normalized) / WIDTH)) * inverse_rms
        if grad_residual_ptr is not None:
            grad_x += tl.load(grad_residual_ptr + offsets, mask, 0).to(tl.float32)
        tl.store(out_ptr + offsets, normalized * weight, mask)
        tl.store(grad_x_ptr + offsets, grad_x, mask)
        grad_weight += tl.where(mask, grad * normalized, 0)
    if grad_weight_ptr is not None:
        tl.store(grad_weight_ptr + program * WIDTH + columns, grad_weight, columns < WIDTH)


@triton.jit
def _load_halves(pointer, offsets, mask, HALF: tl.constexpr):
    return tl.load(pointer + offsets, mask, 0).to(tl.float32), tl.load(pointer + offsets + HALF, mask, 0).to(tl.float32)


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
    """Applies any per-head norm and rotary embedding, with one program per token."""
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, BLOCK)[None]
    mask, offsets = (heads < HEADS) & (columns < HALF), (token * HEADS + heads) * (2 * HALF) + columns
    first, second = _load_halves(x_ptr, offsets, mask, HALF)
    if weight_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
        weight_first, weight_second = _load_halves(weight_ptr, columns, columns < HALF, HALF)
        first, second = first * inverse_rms * weight_first, second * inverse_rms * weight_second
    cos_first, cos_second = _load_halves(cos_ptr, token * (2 * HALF) + columns, columns < HALF, HALF)
    sin_first, sin_second = _load_halves(sin_ptr, token * (2 * HALF) + columns, columns < HALF, HALF)
    tl.store(out_ptr + offsets, first * cos_first - second * sin_first, mask)
    tl.store(out_ptr + offsets + HALF, second * cos_second + first * sin_second, mask)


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
    """Computes the gradients of `rotary`, with one program and one partial weight gradient per token."""
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, BLOCK)[None]
    mask, offsets = (heads < HEADS) & (columns < HALF), (token * HEADS + heads) * (2 * HALF) + columns
    token_offsets = token * (2 * HALF) + columns
    first, second = _load_halves(grad_ptr, offsets, mask, HALF)
    cos_first, cos_second = _load_halves(cos_ptr, token_offsets, columns < HALF, HALF)
    sin_first, sin_second = _load_halves(sin_ptr, token_offsets, columns < HALF, HALF)
    first, second = first * cos_first + second * sin_second, second * cos_second - first * sin_first
    if weight_ptr is not None:
        x_first, x_second = _load_halves(x_ptr, offsets, mask, HALF)
        inverse_rms = tl.rsqrt(tl.sum(x_first * x_first + x_second * x_second, 1)[:, None] / (2 * HALF) + eps)
        normalized_first, normalized_second = (
            tl.where(mask, x_first * inverse_rms, 0),
            tl.where(mask, x_second * inverse_rms, 0),
        )
        if grad_weight_ptr is not None:
            tl.store(grad_weight_ptr + token_offsets, tl.sum(first * normalized_first, 0)[None], columns < HALF)
            tl.store(
                grad_weight_ptr + token_offsets + HALF, tl.sum(second * normalized_second, 0)[None], columns < HALF
            )
        weight_first, weight_second = _load_halves(weight_ptr, columns, columns < HALF, HALF)
        first, second = first * weight_first, second * weight_second
        projection = tl.sum(first * normalized_first + second * normalized_second, 1)[:, None] / (2 * HALF)
        first, second = (
            (first - normalized_first * projection) * inverse_rms,
            (second - normalized_second * projection) * inverse_rms,
        )
    tl.store(grad_x_ptr + offsets, first, mask)
    tl.store(grad_x_ptr + offsets + HALF, second, mask)


@triton.jit
def _block_offsets(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH


@triton.jit
def swiglu(gate_ptr, up_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Computes `silu(gate) * up`, with one program per block of a row."""
    offsets, mask = _block_offsets(WIDTH, BLOCK)
    gate = tl.load(gate_ptr + offsets, mask, 0).to(tl.float32)
    tl.store(out_ptr + offsets, gate * tl.sigmoid(gate) * tl.load(up_ptr + offsets, mask, 0).to(tl.float32), mask)


@triton.jit
def swiglu_backward(grad_ptr, gate_ptr, up_ptr, out_ptr, grad_up_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Computes SwiGLU's output and gradients. The gate's gradient overwrites `grad`."""
    offsets, mask = _block_offsets(WIDTH, BLOCK)
    grad = tl.load(grad_ptr + offsets, mask, 0).to(tl.float32)
    gate = tl.load(gate_ptr + offsets, mask, 0).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    activation = gate * sigmoid
    tl.store(out_ptr + offsets, activation * up, mask)
    tl.store(grad_up_ptr + offsets, grad * activation, mask)
    tl.store(grad_ptr + offsets, grad * up * (sigmoid + activation * (1 - sigmoid)), mask)


@triton.jit(do_not_specialize=["threshold"], do_not_specialize_on_alignment=["seed_ptr"])
def dropout(x_ptr, seed_ptr, out_ptr, threshold, ADDS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Applies the hashed dropout mask of `eager.dropout`, and with ADDS adds the result to `out`."""
    offsets, mask = _block_offsets(WIDTH, BLOCK)
    bits = offsets.to(tl.int32) + tl.load(seed_ptr)
    bits = (bits ^ (bits >> SHIFT_1)) * MULTIPLIER_1
    bits = (bits ^ (bits >> SHIFT_2)) * MULTIPLIER_2
    masked = tl.where((bits >> 8) >= threshold, tl.load(x_ptr + offsets, mask, 0).to(tl.float32), 0)
    if ADDS:
        masked += tl.load(out_ptr + offsets, mask, 0).to(tl.float32)
    tl.store(out_ptr + offsets, masked, mask)


@triton.jit(do_not_specialize_on_alignment=["targets_ptr"])
def cross_entropy(
    logits_ptr,
    targets_ptr,
    losses_ptr,
    is_correct_ptr,
    SMOOTHING: tl.constexpr,
    NEEDS_GRAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Computes a row's cross-entropy in one pass, and overwrites its logits with their gradient in a second."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * WIDTH
    target = tl.load(targets_ptr + row)
    # A label outside the vocabulary gives NaN, which stops the run, instead of an out-of-bounds read.
    label_logit = tl.load(logits_ptr + target, (target >= 0) & (target < WIDTH), float("nan")).to(tl.float32)
    running_max = tl.full([], -1e38, tl.float32)
    exp_sum = tl.zeros([], tl.float32)
    logit_sum = tl.zeros([], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + columns, columns < WIDTH, float("-inf")).to(tl.float32)
        new_max = tl.maximum(running_max, tl.max(logits))
        exp_sum = exp_sum * tl.exp(running_max - new_max) + tl.sum(tl.exp(logits - new_max))
        running_max = new_max
        if SMOOTHING > 0:
            logit_sum += tl.sum(tl.where(columns < WIDTH, logits, 0))
    expected = (1 - SMOOTHING) * label_logit + SMOOTHING * logit_sum / WIDTH
    tl.store(losses_ptr + row, running_max - expected + tl.log(exp_sum))
    tl.store(is_correct_ptr + row, label_logit >= running_max)
    if NEEDS_GRAD:
        tl.debug_barrier()  # every thread has read the label's logit
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits = tl.load(logits_ptr + columns, columns < WIDTH, 0).to(tl.float32)
            grad = tl.exp(logits - running_max) / exp_sum - SMOOTHING / WIDTH
            tl.store(logits_ptr + columns, tl.where(columns == target, grad - (1 - SMOOTHING), grad), columns < WIDTH)
