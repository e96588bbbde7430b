"""The gradients of all of a block's matrices, in one launch.

Each is a small matrix summed over very many tokens. A program takes some rows of one group's matrix and one share of
the tokens, and writes its own partial sum, so that no atomics are needed and a seed repeats.
"""

import triton
import triton.language as tl

from .primitives import activate, dot, load_tile, load_vector, load_weights, store_tile

_FEWEST_COLUMNS = tl.constexpr(16)  # of a matrix product


@triton.jit
def _linear_grads(
    DOUT, X, DWEIGHT, DBIAS, group, part, first, count,
    GROUPS: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    rows, channels, outputs = tl.arange(0, BLOCK), tl.arange(0, PADDED), part * CHUNK + tl.arange(0, CHUNK)
    dweight, dbias = tl.zeros((CHUNK, PADDED), tl.float32), tl.zeros((CHUNK, _FEWEST_COLUMNS), tl.float32)
    ones = tl.full((BLOCK, _FEWEST_COLUMNS), 1.0, tl.float32).to(X.dtype.element_ty)
    for start in range(0, count, BLOCK):
        offset, row_ok = (first + start) * GROUPS + group, rows < count - start
        grad = tl.trans(load_tile(DOUT + offset * OUTPUTS, rows, row_ok, GROUPS * OUTPUTS, outputs, OUTPUTS))
        dweight = dot(grad, load_tile(X + offset * WIDTH, rows, row_ok, GROUPS * WIDTH, channels, WIDTH), dweight)
        if DBIAS is not None:
            dbias = dot(grad, ones, dbias)  # a sum that needs no exchange between threads
    store_tile(DWEIGHT + group * (OUTPUTS * WIDTH), outputs, outputs < OUTPUTS, WIDTH, channels, WIDTH, dweight)
    if DBIAS is not None:
        tl.store(DBIAS + group * OUTPUTS + outputs, tl.sum(dbias, 1) * (1.0 / _FEWEST_COLUMNS), outputs < OUTPUTS)


@triton.jit
def _ffn_grads(
    DFFN, NORMED, FC1_WEIGHT, FC1_BIAS, STAR_SCALE, STAR_BIAS, FC2_WEIGHT, FFN_SCALE,
    DFC1_WEIGHT, DFC1_BIAS, DSTAR_SCALE, DSTAR_BIAS, DFC2_WEIGHT, share, group, part, first, count,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Computes its hidden units again, transposed, so that they are the left operand of both sums."""
    rows, channels, units = tl.arange(0, BLOCK), tl.arange(0, PADDED), part * CHUNK + tl.arange(0, CHUNK)
    fc1 = load_weights(FC1_WEIGHT, group, units, HIDDEN, channels, WIDTH)
    fc2 = tl.trans(load_weights(FC2_WEIGHT, group, channels, WIDTH, units, HIDDEN))
    bias = tl.trans(load_vector(FC1_BIAS, group, units, HIDDEN))
    dfc1, dfc2 = tl.zeros((CHUNK, PADDED), tl.float32), tl.zeros((CHUNK, PADDED), tl.float32)
    dbias = tl.zeros((CHUNK,), tl.float32)
    dstar_scale, dstar_bias = dbias, dbias
    for start in range(0, count, BLOCK):
        offset, row_ok = ((first + start) * GROUPS + group) * WIDTH, rows < count - start
        normed = load_tile(NORMED + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH)
        grad = load_tile(DFFN + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH)
        dbranch = grad
        if FFN_SCALE is not None:
            dbranch = (grad.to(tl.float32) * load_vector(FFN_SCALE, group, channels, WIDTH)).to(grad.dtype)
        before, dhidden = dot(fc1, tl.trans(normed)) + bias, dot(fc2, tl.trans(dbranch))
        if STAR_SCALE is None:
            hidden, derivative = activate(before, None, None, fc1.dtype)
        else:
            scale = tl.trans(load_vector(STAR_SCALE, group, units, HIDDEN))
            shift = tl.trans(load_vector(STAR_BIAS, group, units, HIDDEN))
            hidden, derivative = activate(before, scale, shift, fc1.dtype)
            dstar_scale += tl.sum(dhidden * tl.where(before < 0.0, 0.0, before * before), 1)
            dstar_bias += tl.sum(dhidden, 1)
        dbefore = dhidden * derivative
        dbias += tl.sum(dbefore, 1)
        dfc1, dfc2 = dot(dbefore, normed, dfc1), dot(hidden, grad, dfc2)

    matrix, vector, unit_ok = share + group * (HIDDEN * WIDTH), share + group * HIDDEN + units, units < HIDDEN
    store_tile(DFC1_WEIGHT + matrix, units, unit_ok, WIDTH, channels, WIDTH, dfc1)
    store_tile(DFC2_WEIGHT + matrix, channels, channels < WIDTH, HIDDEN, units, HIDDEN, tl.trans(dfc2))
    tl.store(DFC1_BIAS + vector, dbias, unit_ok)
    if STAR_SCALE is not None:
        tl.store(DSTAR_SCALE + vector, dstar_scale, unit_ok)
        tl.store(DSTAR_BIAS + vector, dstar_bias, unit_ok)


@triton.jit(do_not_specialize=['tokens', 'tokens_per_share'])
def weight_grads(
    DFFN, FFN_NORMED, FC1_WEIGHT, FC1_BIAS, STAR_SCALE, STAR_BIAS, FC2_WEIGHT, FFN_SCALE, DQKV, MIXER_NORMED, DPROJ,
    MIXED, DFC1_WEIGHT, DFC1_BIAS, DSTAR_SCALE, DSTAR_BIAS, DFC2_WEIGHT, DQKV_WEIGHT, DQKV_BIAS, DPROJ_WEIGHT,
    tokens, tokens_per_share,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, SHARE_STRIDE: tl.constexpr,
):  # fmt: skip
    """Writes each share's partial sums, SHARE_STRIDE apart. `tokens` counts all images. DQKV may be None."""
    FFN_PARTS: tl.constexpr = (HIDDEN + CHUNK - 1) // CHUNK
    QKV_PARTS: tl.constexpr = (3 * WIDTH + CHUNK - 1) // CHUNK
    shares, program = tl.cdiv(tokens, tokens_per_share), tl.program_id(0)
    group, index, part = program % GROUPS, program // GROUPS % shares, program // GROUPS // shares  # the FFN's go first
    first, share = index.to(tl.int64) * tokens_per_share, index.to(tl.int64) * SHARE_STRIDE
    count = tl.minimum(tokens - first, tokens_per_share).to(tl.int32)
    if part < FFN_PARTS:
        _ffn_grads(
            DFFN, FFN_NORMED, FC1_WEIGHT, FC1_BIAS, STAR_SCALE, STAR_BIAS, FC2_WEIGHT, FFN_SCALE,
            DFC1_WEIGHT, DFC1_BIAS, DSTAR_SCALE, DSTAR_BIAS, DFC2_WEIGHT, share, group, part, first, count,
            GROUPS, WIDTH, PADDED, HIDDEN, BLOCK, CHUNK,
        )  # fmt: skip
    elif DQKV is not None:
        if part < FFN_PARTS + QKV_PARTS:
            _linear_grads(
                DQKV, MIXER_NORMED, DQKV_WEIGHT + share, DQKV_BIAS + share, group, part - FFN_PARTS, first, count,
                GROUPS, 3 * WIDTH, WIDTH, PADDED, BLOCK, CHUNK,
            )  # fmt: skip
        else:
            _linear_grads(
                DPROJ, MIXED, DPROJ_WEIGHT + share, None, group, part - FFN_PARTS - QKV_PARTS, first, count,
                GROUPS, WIDTH, WIDTH, PADDED, BLOCK, CHUNK,
            )  # fmt: skip
