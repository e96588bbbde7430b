"""The half of a block after its attention: projection, shortcut, norm, FFN, shortcut, and the sums for the gate.

The hidden layer never reaches memory: the backward pass computes it again. An argument that is None is a step that is
left out. Without MIXED, the kernels are the FFN half alone.
"""

import triton
import triton.language as tl

from .gate import load_gate
from .primitives import (
    activate,
    dot,
    load_statistics,
    load_tile,
    load_vector,
    load_weights,
    standardise,
    standardise_backward,
    store_column_sums,
    store_statistics,
    store_tile,
    token_tile,
)


@triton.jit
def _masked(x, MASK, image):
    if MASK is not None:
        x *= tl.load(MASK + image).to(tl.float32)
    return x


@triton.jit
def _scaled(x, SCALE, group, channels, WIDTH: tl.constexpr):
    if SCALE is not None:
        x *= load_vector(SCALE, group, channels, WIDTH)
    return x


@triton.jit
def _hidden(normed, weight, FC1_BIAS, STAR_SCALE, STAR_BIAS, group, units, HIDDEN: tl.constexpr):
    """Returns some hidden units, and their activation's derivative."""
    before = dot(normed, tl.trans(weight)) + load_vector(FC1_BIAS, group, units, HIDDEN)
    if STAR_SCALE is None:
        value, derivative = activate(before, None, None, weight.dtype)
    else:
        scale, bias = load_vector(STAR_SCALE, group, units, HIDDEN), load_vector(STAR_BIAS, group, units, HIDDEN)
        value, derivative = activate(before, scale, bias, weight.dtype)
    return value, derivative


@triton.jit(do_not_specialize=['MIXER_MASK', 'FFN_MASK', 'STATISTICS', 'tokens'])
def projection_ffn_forward(
    X, LOGITS, MIXED, PROJ_WEIGHT, PROJ_BIAS, MIXER_SCALE, MIXER_MASK, NORM_WEIGHT, NORM_BIAS, FC1_WEIGHT, FC1_BIAS,
    STAR_SCALE, STAR_BIAS, FC2_WEIGHT, FC2_BIAS, FFN_SCALE, FFN_MASK, SHORTCUT_SCALE,
    OUT, SUMS, STANDARDISED, STATISTICS, tokens, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """y = gate * X + scale * mask * proj(MIXED); OUT = y + scale * mask * ffn(norm(y)); SUMS = each tile's sum."""
    group, tile, image, first, row_ok = token_tile(tokens, GROUPS, BLOCK)
    rows, channels, offset = tl.arange(0, BLOCK), tl.arange(0, PADDED), (first * GROUPS + group) * WIDTH
    if MIXED is not None:
        branch = tl.zeros((BLOCK, PADDED), tl.float32)
        for start in range(0, WIDTH, CHUNK):
            inputs = start + tl.arange(0, CHUNK)
            mixed = load_tile(MIXED + offset, rows, row_ok, GROUPS * WIDTH, inputs, WIDTH)
            branch = dot(mixed, tl.trans(load_weights(PROJ_WEIGHT, group, channels, WIDTH, inputs, WIDTH)), branch)
        branch = _scaled(branch + load_vector(PROJ_BIAS, group, channels, WIDTH), MIXER_SCALE, group, channels, WIDTH)
    y = load_tile(X + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    if LOGITS is not None:
        y *= load_gate(LOGITS, image, group, channels, GROUPS, WIDTH)
    if MIXED is not None:
        y += _masked(branch, MIXER_MASK, image)
        # The shortcut waits in the cache, which leaves the registers to the FFN.
        store_tile(OUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, y)

    standardised, mean, inverse_std = standardise(y, channels, WIDTH, eps)
    if STANDARDISED is not None:
        store_tile(STANDARDISED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, standardised)
        store_statistics(STATISTICS, first, group, rows, row_ok, GROUPS, mean, inverse_std)
    normed = standardised * load_vector(NORM_WEIGHT, group, channels, WIDTH)
    normed = (normed + load_vector(NORM_BIAS, group, channels, WIDTH)).to(FC1_WEIGHT.dtype.element_ty)
    branch = tl.zeros((BLOCK, PADDED), tl.float32)
    for start in range(0, HIDDEN, CHUNK):
        units = start + tl.arange(0, CHUNK)
        weight = load_weights(FC1_WEIGHT, group, units, HIDDEN, channels, WIDTH)
        hidden, _ = _hidden(normed, weight, FC1_BIAS, STAR_SCALE, STAR_BIAS, group, units, HIDDEN)
        branch = dot(hidden, tl.trans(load_weights(FC2_WEIGHT, group, channels, WIDTH, units, HIDDEN)), branch)
    branch = _scaled(branch + load_vector(FC2_BIAS, group, channels, WIDTH), FFN_SCALE, group, channels, WIDTH)

    tl.debug_barrier()
    shortcut = load_tile((X if MIXED is None else OUT) + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH)
    out = _scaled(shortcut.to(tl.float32), SHORTCUT_SCALE, group, channels, WIDTH) + _masked(branch, FFN_MASK, image)
    store_tile(OUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, out)
    if SUMS is not None:
        store_column_sums(SUMS + tile * (GROUPS * WIDTH), group, channels, WIDTH, tl.where(row_ok[:, None], out, 0.0))


@triton.jit
def _output_gradient(
    DOUT, DMEAN, image, group, rows, row_ok, channels, tokens, GROUPS: tl.constexpr, WIDTH: tl.constexpr
):
    """Returns DOUT, plus what reaches the output through the gate's mean."""
    grad = load_tile(DOUT, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    if DMEAN is not None:
        grad += tl.where(row_ok[:, None], load_vector(DMEAN, image * GROUPS + group, channels, WIDTH) / tokens, 0.0)
    return grad


@triton.jit(do_not_specialize=['MIXER_MASK', 'FFN_MASK', 'STATISTICS', 'tokens'])
def projection_ffn_backward(
    DOUT, DMEAN, STANDARDISED, STATISTICS, PROJ_WEIGHT, MIXER_SCALE, MIXER_MASK, NORM_WEIGHT, NORM_BIAS, FC1_WEIGHT,
    FC1_BIAS, STAR_SCALE, STAR_BIAS, FC2_WEIGHT, FFN_SCALE, FFN_MASK, SHORTCUT_SCALE,
    DY, DMIXED, NORMED, DFFN, DPROJ, DNORM_WEIGHT, DNORM_BIAS, DFC2_BIAS, DPROJ_BIAS, DSHORTCUT_SCALE, tokens,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, SUMS_STRIDE: tl.constexpr,
):  # fmt: skip
    """Writes DY and DMIXED, and the gradients of vectors for each tile, SUMS_STRIDE apart.

    For the weights' gradients it writes the FFN's input to NORMED, and each branch's gradient to DFFN and DPROJ. Those
    two, and the biases' gradients, are with respect to a branch after its layer scale.
    """
    group, tile, image, first, row_ok = token_tile(tokens, GROUPS, BLOCK)
    rows, channels, offset = tl.arange(0, BLOCK), tl.arange(0, PADDED), (first * GROUPS + group) * WIDTH
    sums = tile.to(tl.int64) * SUMS_STRIDE
    grad = _output_gradient(DOUT + offset, DMEAN, image, group, rows, row_ok, channels, tokens, GROUPS, WIDTH)
    grad = _masked(grad, FFN_MASK, image)
    store_tile(DFFN + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, grad)
    store_column_sums(DFC2_BIAS + sums, group, channels, WIDTH, grad)
    dbranch = _scaled(grad, FFN_SCALE, group, channels, WIDTH).to(FC1_WEIGHT.dtype.element_ty)
    normed = load_tile(STANDARDISED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    normed *= load_vector(NORM_WEIGHT, group, channels, WIDTH)
    normed = (normed + load_vector(NORM_BIAS, group, channels, WIDTH)).to(FC1_WEIGHT.dtype.element_ty)
    store_tile(NORMED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, normed)

    dnormed = tl.zeros((BLOCK, PADDED), tl.float32)
    for start in range(0, HIDDEN, CHUNK):
        units = start + tl.arange(0, CHUNK)
        weight = load_weights(FC1_WEIGHT, group, units, HIDDEN, channels, WIDTH)
        _, derivative = _hidden(normed, weight, FC1_BIAS, STAR_SCALE, STAR_BIAS, group, units, HIDDEN)
        dhidden = dot(dbranch, load_weights(FC2_WEIGHT, group, channels, WIDTH, units, HIDDEN))
        dnormed = dot(dhidden * derivative, weight, dnormed)

    # The tile's inputs are read again from the cache, which left the registers to the loop.
    tl.debug_barrier()
    standardised = load_tile(STANDARDISED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    mean, inverse_std = load_statistics(STATISTICS, first, group, rows, row_ok, GROUPS)
    store_column_sums(DNORM_WEIGHT + sums, group, channels, WIDTH, dnormed * standardised)
    store_column_sums(DNORM_BIAS + sums, group, channels, WIDTH, dnormed)
    dnormed *= load_vector(NORM_WEIGHT, group, channels, WIDTH)
    dy = standardise_backward(dnormed, standardised, inverse_std, channels, WIDTH)
    grad = _output_gradient(DOUT + offset, DMEAN, image, group, rows, row_ok, channels, tokens, GROUPS, WIDTH)
    if SHORTCUT_SCALE is not None:
        y = standardised * (1 / inverse_std)[:, None] + mean[:, None]
        store_column_sums(DSHORTCUT_SCALE + sums, group, channels, WIDTH, grad * y)
    dy += _scaled(grad, SHORTCUT_SCALE, group, channels, WIDTH)
    store_tile(DY + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, dy)

    if DMIXED is not None:
        dy = tl.where((channels < WIDTH)[None, :], _masked(dy, MIXER_MASK, image), 0.0)
        store_tile(DPROJ + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, dy)
        store_column_sums(DPROJ_BIAS + sums, group, channels, WIDTH, dy)
        dbranch = _scaled(dy, MIXER_SCALE, group, channels, WIDTH).to(FC1_WEIGHT.dtype.element_ty)
        for start in range(0, WIDTH, CHUNK):
            inputs = start + tl.arange(0, CHUNK)
            dmixed = dot(dbranch, load_weights(PROJ_WEIGHT, group, channels, WIDTH, inputs, WIDTH))
            store_tile(DMIXED + offset, rows, row_ok, GROUPS * WIDTH, inputs, WIDTH, dmixed)
