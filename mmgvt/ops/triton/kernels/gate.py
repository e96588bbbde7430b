"""The gate of a run's last block. Every other gate is applied as the next block reads its input."""

import triton
import triton.language as tl

from .primitives import load_tile, load_vector, store_column_sums, store_tile, token_tile


@triton.jit
def load_gate(LOGITS, image, group, channels, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    """Returns one image's factors for one group, as a row."""
    return tl.sigmoid(load_vector(LOGITS, image * GROUPS + group, channels, WIDTH))


@triton.jit(do_not_specialize=['tokens'])
def gate_forward(
    X, LOGITS, OUT, tokens, GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr
):
    """OUT = X * sigmoid(LOGITS). OUT may be X."""
    group, _, image, first, row_ok = token_tile(tokens, GROUPS, BLOCK)
    rows, channels, offset = tl.arange(0, BLOCK), tl.arange(0, PADDED), (first * GROUPS + group) * WIDTH
    x = load_tile(X + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH)
    gated = x * load_gate(LOGITS, image, group, channels, GROUPS, WIDTH)
    store_tile(OUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, gated)


@triton.jit
def through_gate(grad, gated, LOGITS, DLOGITS, image, tile, group, channels, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    """Returns the gradient before the gate. This tile's part of the logits' gradient goes to DLOGITS."""
    gate = load_gate(LOGITS, image, group, channels, GROUPS, WIDTH)
    store_column_sums(DLOGITS + tile * (GROUPS * WIDTH), group, channels, WIDTH, grad * gated * (1 - gate))
    return grad * gate


@triton.jit(do_not_specialize=['tokens'])
def gate_backward(
    DOUT, OUT, LOGITS, DX, DLOGITS, tokens,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes DX, and DLOGITS for each tile."""
    group, tile, image, first, row_ok = token_tile(tokens, GROUPS, BLOCK)
    rows, channels, offset = tl.arange(0, BLOCK), tl.arange(0, PADDED), (first * GROUPS + group) * WIDTH
    grad = load_tile(DOUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    gated = load_tile(OUT + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH).to(tl.float32)
    dx = through_gate(grad, gated, LOGITS, DLOGITS, image, tile, group, channels, GROUPS, WIDTH)
    store_tile(DX + offset, rows, row_ok, GROUPS * WIDTH, channels, WIDTH, dx)
