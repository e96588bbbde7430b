"""The half of a block before its attention: the last block's gate, the norm, and q, k and v.

An argument that is None is a step that is left out. Without WEIGHT, the kernels are the norm alone, at any width.
"""

import triton
import triton.language as tl

from .gate import load_gate, through_gate
from .pooling import unpool_tile
from .primitives import (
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


@triton.jit(do_not_specialize=['STATISTICS', 'tokens'])
def norm_qkv_forward(
    X, LOGITS, NORM_WEIGHT, NORM_BIAS, WEIGHT, BIAS, OUT, STANDARDISED, STATISTICS, tokens, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """OUT = linear(norm(gate * X)). STANDARDISED and STATISTICS keep what the backward pass needs."""
    group, _, image, first, row_ok = token_tile(tokens, GROUPS, BLOCK)
    rows, channels, offset = tl.arange(0, BLOCK), tl.arange(0, PADDED), (first * GROUPS + group) * WIDTH
    x = load_tile(X + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    if LOGITS is not None:
        x *= load_gate(LOGITS, image, group, channels, GROUPS, WIDTH)
    standardised, mean, inverse_std = standardise(x, channels, WIDTH, eps)
    if STANDARDISED is not None:
        store_tile(STANDARDISED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, standardised)
        store_statistics(STATISTICS, first, group, rows, row_ok, GROUPS, mean, inverse_std)
    normed = standardised * load_vector(NORM_WEIGHT, group, channels, WIDTH)
    normed = (normed + load_vector(NORM_BIAS, group, channels, WIDTH)).to(OUT.dtype.element_ty)
    if WEIGHT is None:
        store_tile(OUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, normed)
    else:
        for start in range(0, 3 * WIDTH, CHUNK):
            outputs = start + tl.arange(0, CHUNK)
            weight = load_weights(WEIGHT, group, outputs, 3 * WIDTH, channels, WIDTH)
            qkv = dot(normed, tl.trans(weight)) + load_vector(BIAS, group, outputs, 3 * WIDTH)
            store_tile(OUT + 3 * offset, rows, row_ok, 3 * GROUPS * WIDTH, outputs, 3 * WIDTH, qkv)


@triton.jit(do_not_specialize=['STATISTICS', 'height', 'width', 'grid_rows', 'grid_columns'])
def norm_qkv_backward(
    DOUT, DPOOLED, DSHORTCUT, STANDARDISED, STATISTICS, LOGITS, NORM_WEIGHT, NORM_BIAS, WEIGHT,
    DX, NORMED, DNORM_WEIGHT, DNORM_BIAS, DLOGITS, height, width, grid_rows, grid_columns,
    GROUPS: tl.constexpr, GLOBAL_GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, SUMS_STRIDE: tl.constexpr,
):  # fmt: skip
    """Writes DX, which includes the gradient DSHORTCUT that went round the branch, and may be that tensor.

    The global groups' part of DOUT is first completed from DPOOLED. NORMED receives the linear layer's input, for its
    weights' gradient. The gradients of vectors are written for each tile, SUMS_STRIDE apart.
    """
    group, tile, image, first, row_ok = token_tile(height * width, GROUPS, BLOCK)
    rows, channels, offset = tl.arange(0, BLOCK), tl.arange(0, PADDED), (first * GROUPS + group) * WIDTH
    if WEIGHT is None:
        dnormed = load_tile(DOUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    else:
        if DPOOLED is not None:  # noqa: SIM102  # the first test is made when compiling, the second when running
            if group >= GROUPS - GLOBAL_GROUPS:
                unpool_tile(
                    DPOOLED, DOUT + 3 * offset + WIDTH, image, group - (GROUPS - GLOBAL_GROUPS), tile, row_ok,
                    height, width, grid_rows, grid_columns, GROUPS, GLOBAL_GROUPS, WIDTH, BLOCK, CHUNK,
                )  # fmt: skip
                tl.debug_barrier()  # other threads read it back
        dnormed = tl.zeros((BLOCK, PADDED), tl.float32)
        for start in range(0, 3 * WIDTH, CHUNK):
            outputs = start + tl.arange(0, CHUNK)
            dqkv = load_tile(DOUT + 3 * offset, rows, row_ok, 3 * GROUPS * WIDTH, outputs, 3 * WIDTH)
            dnormed = dot(dqkv, load_weights(WEIGHT, group, outputs, 3 * WIDTH, channels, WIDTH), dnormed)

    standardised = load_tile(STANDARDISED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    mean, inverse_std = load_statistics(STATISTICS, first, group, rows, row_ok, GROUPS)
    norm_weight = load_vector(NORM_WEIGHT, group, channels, WIDTH)
    if NORMED is not None:
        normed = standardised * norm_weight + load_vector(NORM_BIAS, group, channels, WIDTH)
        store_tile(NORMED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, normed)
    sums = tile.to(tl.int64) * SUMS_STRIDE
    store_column_sums(DNORM_WEIGHT + sums, group, channels, WIDTH, dnormed * standardised)
    store_column_sums(DNORM_BIAS + sums, group, channels, WIDTH, dnormed)
    dx = standardise_backward(dnormed * norm_weight, standardised, inverse_std, channels, WIDTH)
    if DSHORTCUT is not None:
        dx += load_tile(DSHORTCUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    if LOGITS is not None:
        gated = standardised * (1 / inverse_std)[:, None] + mean[:, None]
        dx = through_gate(dx, gated, LOGITS, DLOGITS, image, tile, group, channels, GROUPS, WIDTH)
    store_tile(DX + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, dx)
