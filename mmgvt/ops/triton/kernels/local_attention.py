"""Attention in neighbourhoods or windows, for one tile of one head. One warp runs each program.

The pointers are at the head's offset in the first token. A token has SLOTS heads in all groups, and a head's keys and
values lie HEADS heads after its queries. BIAS is the head's (variants, chunks) tiles, times the root of D.
"""

import triton
import triton.language as tl

from .patterns import BLOCK_M, BLOCK_N, chunk_tokens, load_bias, locate, masked, store_bias
from .primitives import dot
from .softmax import (
    LOWEST_SCORE,
    finish_softmax,
    load_head,
    load_queries,
    reload_queries,
    score_grads,
    softmax_step,
    store_head,
)


@triton.jit
def _scores(
    QKV, BIAS, OFFSETS, q, chunk, forbidden, region, extent,
    SLOTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """Returns the masked scores of a chunk, and its keys and values."""
    keys, every = chunk_tokens(OFFSETS, chunk, region, extent, STEP, WINDOWS), tl.full((BLOCK_N,), 1, tl.int1)
    k = load_head(QKV + HEADS * D, keys, every, 3 * SLOTS * D, D, PADDED)
    v = load_head(QKV + 2 * HEADS * D, keys, every, 3 * SLOTS * D, D, PADDED)
    return masked(dot(q, tl.trans(k), load_bias(BIAS, chunk)), OFFSETS, chunk, forbidden, region, D, WINDOWS), k, v


@triton.jit
def local_forward(
    QKV, BIAS, OFFSETS, OUT, LOGSUM, tile, variant, images, height, width,
    SLOTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    SIZE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Writes OUT, and LOGSUM if it is given."""
    extent = images, height, width
    region, queries, valid, forbidden, _ = locate(OFFSETS, tile, variant, extent, SIZE, STEP, WINDOWS, False)
    valid &= queries < images * height * width
    q = load_head(QKV, queries, valid, 3 * SLOTS * D, D, PADDED)
    peak, total = tl.full((BLOCK_M,), LOWEST_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros((BLOCK_M, PADDED), tl.float32)
    for chunk in range(CHUNKS):
        scores, k, v = _scores(
            QKV, BIAS, OFFSETS, q, chunk, forbidden, region, extent, SLOTS, HEADS, D, PADDED, STEP, WINDOWS
        )
        peak, total, mixed = softmax_step(scores, v, peak, total, mixed, D)
    finish_softmax(OUT, LOGSUM, queries, valid, peak, total, mixed, SLOTS, D, PADDED)


@triton.jit
def local_query_grads(
    QKV, BIAS, OFFSETS, OUT, DOUT, LOGSUM, DELTA, DQKV, DBIAS, share, shares, tiles, variant, images, height, width,
    SLOTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    SIZE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Writes dq and DELTA for one share of the tiles, and their sum of the bias's gradient to DBIAS.

    The registers hold that sum for two chunks, which is all of a 7x7 neighbourhood. More take more passes.
    """
    extent = images, height, width
    UNROLLED: tl.constexpr = 2 if PADDED <= 16 else 1  # a wider head has no registers for two chunks at once
    for first_chunk in tl.static_range(0, CHUNKS, 2):
        dbias, second_dbias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for tile in range(share, tiles, shares):
            region, queries, valid, forbidden, unused = locate(
                OFFSETS, tile, variant, extent, SIZE, STEP, WINDOWS, False
            )
            real = valid & (queries < images * height * width) if WINDOWS else valid
            q, grad, logsum, delta = load_queries(QKV, OUT, DOUT, LOGSUM, DELTA, queries, real, SLOTS, D, PADDED)
            dq = tl.zeros((BLOCK_M, PADDED), tl.float32)
            for chunk in tl.range(first_chunk, min(first_chunk + 2, CHUNKS), loop_unroll_factor=UNROLLED):
                scores, k, v = _scores(
                    QKV, BIAS, OFFSETS, q, chunk, forbidden, region, extent, SLOTS, HEADS, D, PADDED, STEP, WINDOWS
                )
                dscores = score_grads(scores, grad, v, logsum, delta, D)[1]
                dq = dot(dscores, k, dq)
                if chunk == first_chunk:
                    dbias += dscores
                else:
                    second_dbias += dscores
            dq *= D**-0.5
            if first_chunk > 0:
                dq += load_head(DQKV, queries, valid, 3 * SLOTS * D, D, PADDED).to(tl.float32)
            store_head(DQKV, queries, valid, 3 * SLOTS * D, D, PADDED, dq)
        store_bias(DBIAS, first_chunk, dbias)
        if first_chunk + 1 < CHUNKS:
            store_bias(DBIAS, first_chunk + 1, second_dbias)
        tl.debug_barrier()  # the next pass reads dq back


@triton.jit
def local_key_grads(
    QKV, BIAS, OFFSETS, DOUT, LOGSUM, DELTA, DQKV, tile, variant, images, height, width,
    SLOTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    SIZE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """Writes dk and dv. A key near a border is seen from further away, so its tile meets more chunks."""
    extent = images, height, width
    region, keys, valid, forbidden, chunks = locate(OFFSETS, tile, variant, extent, SIZE, STEP, WINDOWS, True)
    k = load_head(QKV + HEADS * D, keys, valid, 3 * SLOTS * D, D, PADDED)
    v = load_head(QKV + 2 * HEADS * D, keys, valid, 3 * SLOTS * D, D, PADDED)
    dk, dv = tl.zeros((BLOCK_M, PADDED), tl.float32), tl.zeros((BLOCK_M, PADDED), tl.float32)
    for chunk in range(chunks):
        queries = chunk_tokens(OFFSETS, chunk, region, extent, STEP, WINDOWS)
        real = queries < images * height * width if WINDOWS else tl.full((BLOCK_N,), 1, tl.int1)
        q, grad, logsum, delta = reload_queries(QKV, DOUT, LOGSUM, DELTA, queries, real, SLOTS, D, PADDED)
        scores = masked(dot(k, tl.trans(q), load_bias(BIAS, chunk)), OFFSETS, chunk, forbidden, region, D, WINDOWS)
        weights, dscores = score_grads(scores, v, grad, logsum, delta, D)
        dk, dv = dot(dscores, q, dk), dot(weights, grad, dv)
    store_head(DQKV + HEADS * D, keys, valid, 3 * SLOTS * D, D, PADDED, dk * D**-0.5)
    store_head(DQKV + 2 * HEADS * D, keys, valid, 3 * SLOTS * D, D, PADDED, dv)
