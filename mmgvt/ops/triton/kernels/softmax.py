"""The arithmetic of attention on one chunk, for local and global attention alike.

Scores are kept as plain products of q and k. The division by the root of the head size D is part of the exponential. A
query's `logsum` is log2 of its softmax's denominator, and its `delta` is its output's dot product with that output's
gradient. With these two, the backward pass needs no sum across keys.
"""

import triton
import triton.language as tl

from .primitives import LOG2_E, dot, load_tile, log2, reciprocal, store_tile

LOWEST_SCORE = tl.constexpr(-1e30)  # not minus infinity, so that a chunk with no allowed key changes nothing


@triton.jit
def load_head(pointer, tokens, token_ok, STRIDE: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr):
    """Loads one head's vectors for some tokens."""
    return load_tile(pointer, tokens.to(tl.int64), token_ok, STRIDE, tl.arange(0, PADDED), D)


@triton.jit
def store_head(pointer, tokens, token_ok, STRIDE: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, values):
    store_tile(pointer, tokens.to(tl.int64), token_ok, STRIDE, tl.arange(0, PADDED), D, values)


@triton.jit
def softmax_step(scores, v, peak, total, mixed, D: tl.constexpr):
    """Adds a chunk of keys to a running softmax."""
    SCALE: tl.constexpr = LOG2_E * D**-0.5
    higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights, rescale = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
    return higher, total * rescale + tl.sum(weights, 1), dot(weights, v, mixed * rescale[:, None])


@triton.jit
def finish_softmax(
    OUT, LOGSUM, queries, query_ok, peak, total, mixed, SLOTS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr
):
    """Writes the output, and LOGSUM if it is given."""
    store_head(OUT, queries, query_ok, SLOTS * D, D, PADDED, mixed * reciprocal(total)[:, None])
    if LOGSUM is not None:
        tl.store(LOGSUM + queries.to(tl.int64) * SLOTS, peak + log2(total), query_ok)


@triton.jit
def load_queries(
    QKV, OUT, DOUT, LOGSUM, DELTA, queries, query_ok, SLOTS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr
):
    """Returns q, the output's gradient, `logsum` and `delta`, which is computed here and written to DELTA."""
    grad, slot = load_head(DOUT, queries, query_ok, SLOTS * D, D, PADDED), queries.to(tl.int64) * SLOTS
    delta = tl.sum(grad.to(tl.float32) * load_head(OUT, queries, query_ok, SLOTS * D, D, PADDED).to(tl.float32), 1)
    tl.store(DELTA + slot, delta, query_ok)
    logsum = tl.load(LOGSUM + slot, query_ok, other=-LOWEST_SCORE)
    return load_head(QKV, queries, query_ok, 3 * SLOTS * D, D, PADDED), grad, logsum[:, None], delta[:, None]


@triton.jit
def reload_queries(
    QKV, DOUT, LOGSUM, DELTA, queries, query_ok, SLOTS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr
):
    """Returns what `load_queries` did, once that has run, for scores that are (keys, queries)."""
    grad, slot = load_head(DOUT, queries, query_ok, SLOTS * D, D, PADDED), queries.to(tl.int64) * SLOTS
    logsum, delta = tl.load(LOGSUM + slot, query_ok, other=-LOWEST_SCORE), tl.load(DELTA + slot, query_ok, other=0.0)
    return load_head(QKV, queries, query_ok, 3 * SLOTS * D, D, PADDED), grad, logsum[None, :], delta[None, :]


@triton.jit
def score_grads(scores, rows, columns, logsum, delta, D: tl.constexpr):
    """Returns the attention weights and the scaled scores' gradient. `rows @ columns.T` is the weights' gradient."""
    weights = tl.exp2(scores * (LOG2_E * D**-0.5) - logsum)
    return weights, weights * dot(rows, tl.trans(columns), tl.broadcast_to(-delta, scores.shape))
