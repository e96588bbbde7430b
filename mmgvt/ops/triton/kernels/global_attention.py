"""Attention of every query to the pooled keys, for one head of one image. One warp runs each program.

The pointers are at the head's offset in the image's first token or cell. A token has SLOTS heads in all groups. A
cell's row is CELL long, and a head's values lie HEADS heads after its keys.
"""

import triton
import triton.language as tl

from .pooling import bin_of
from .primitives import dot, reciprocal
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

TILE = tl.constexpr(32)  # queries by keys


@triton.jit
def _load_cells(POOLED, cells, cell_ok, CELL: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr):
    k = load_head(POOLED, cells, cell_ok, CELL, D, PADDED)
    return k, load_head(POOLED + HEADS * D, cells, cell_ok, CELL, D, PADDED)


@triton.jit
def _scores(q, POOLED, start, cells, CELL: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr):
    keys = start + tl.arange(0, TILE)
    k, v = _load_cells(POOLED, keys, keys < cells, CELL, HEADS, D, PADDED)
    beyond = tl.broadcast_to(tl.where(keys < cells, 0.0, float('-inf'))[None, :], (TILE, TILE))
    return dot(q, tl.trans(k), beyond), k, v


@triton.jit
def global_forward(
    QKV, POOLED, OUT, LOGSUM, tile, tokens, cells,
    CELL: tl.constexpr, SLOTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Writes OUT, and LOGSUM if it is given."""
    queries = tile * TILE + tl.arange(0, TILE)
    q = load_head(QKV, queries, queries < tokens, 3 * SLOTS * D, D, PADDED)
    peak, total = tl.full((TILE,), LOWEST_SCORE, tl.float32), tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, cells, TILE):
        scores, _, v = _scores(q, POOLED, start, cells, CELL, HEADS, D, PADDED)
        peak, total, mixed = softmax_step(scores, v, peak, total, mixed, D)
    finish_softmax(OUT, LOGSUM, queries, queries < tokens, peak, total, mixed, SLOTS, D, PADDED)


@triton.jit
def global_query_grads(
    QKV, POOLED, OUT, DOUT, LOGSUM, DELTA, DQKV, tile, tokens, cells,
    CELL: tl.constexpr, SLOTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Writes dq and DELTA."""
    queries = tile * TILE + tl.arange(0, TILE)
    q, grad, logsum, delta = load_queries(QKV, OUT, DOUT, LOGSUM, DELTA, queries, queries < tokens, SLOTS, D, PADDED)
    dq = tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, cells, TILE):
        scores, k, v = _scores(q, POOLED, start, cells, CELL, HEADS, D, PADDED)
        dq = dot(score_grads(scores, grad, v, logsum, delta, D)[1], k, dq)
    store_head(DQKV, queries, queries < tokens, 3 * SLOTS * D, D, PADDED, dq * D**-0.5)


@triton.jit
def global_key_grads(
    QKV, POOLED, DOUT, LOGSUM, DELTA, DPOOLED, tile, first_query, end_query, height, width, grid_rows, grid_columns,
    CELL: tl.constexpr, SLOTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Writes what a range of queries gives to dk and dv, divided by each cell's area."""
    keys = tile * TILE + tl.arange(0, TILE)
    valid = keys < grid_rows * grid_columns
    k, v = _load_cells(POOLED, keys, valid, CELL, HEADS, D, PADDED)
    dk, dv = tl.zeros((TILE, PADDED), tl.float32), tl.zeros((TILE, PADDED), tl.float32)
    for start in range(first_query, end_query, TILE):
        queries = start + tl.arange(0, TILE)
        q, grad, logsum, delta = reload_queries(
            QKV, DOUT, LOGSUM, DELTA, queries, queries < end_query, SLOTS, D, PADDED
        )
        weights, dscores = score_grads(dot(k, tl.trans(q)), v, grad, logsum, delta, D)
        dk, dv = dot(dscores, q, dk), dot(weights, grad, dv)
    area = bin_of(keys // grid_columns, grid_rows, height)[1] * bin_of(keys % grid_columns, grid_columns, width)[1]
    share = reciprocal(area.to(tl.float32))[:, None]
    store_head(DPOOLED, keys, valid, CELL, D, PADDED, dk * share * D**-0.5)
    store_head(DPOOLED + HEADS * D, keys, valid, CELL, D, PADDED, dv * share)
