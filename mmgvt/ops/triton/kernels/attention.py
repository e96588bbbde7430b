"""A block's attention, in one launch for the local and the global groups: some programs take each kind.

qkv is (tokens, groups, 3, heads, D). Without BIAS there are no local groups, and without POOLED no global ones.
"""

import triton
import triton.language as tl

from .global_attention import TILE, global_forward, global_key_grads, global_query_grads
from .local_attention import local_forward, local_key_grads, local_query_grads
from .patterns import BLOCK_M, BLOCK_N

# Triton would compile again whenever one of these became 1, or a multiple of 16.
_SIZES = ['images', 'height', 'width', 'grid_rows', 'grid_columns', 'first_kind']
_SIZES += ['tiles', 'shares', 'queries_per_share', 'LOGSUM']  # a block's LOGSUM lies wherever the last one's ends


@triton.jit
def _local_head(
    program, GROUPS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, VARIANTS: tl.constexpr, CHUNKS: tl.constexpr
):
    """Returns a program's head, its offsets in a row of qkv and in the bias, its variant and the rest of its index."""
    head, rest = program % (GROUPS * HEADS), program // (GROUPS * HEADS)
    bias = (head * VARIANTS + rest % VARIANTS) * (CHUNKS * BLOCK_M * BLOCK_N)
    return head, (head + head // HEADS * 2 * HEADS) * D, bias, rest % VARIANTS, rest // VARIANTS


@triton.jit
def _global_head(
    program, image, tokens, cells,
    LOCAL_GROUPS: tl.constexpr, GLOBAL_GROUPS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Returns a program's offsets in an image's first token (among all heads, and in qkv) and in its first cell."""
    index = program % (GLOBAL_GROUPS * HEADS)
    head, first = LOCAL_GROUPS * HEADS + index, image.to(tl.int64) * tokens * ((LOCAL_GROUPS + GLOBAL_GROUPS) * HEADS)
    cell = (image.to(tl.int64) * cells * (2 * GLOBAL_GROUPS * HEADS) + index + index // HEADS * HEADS) * D
    return first + head, (3 * first + head + head // HEADS * 2 * HEADS) * D, cell


@triton.jit(do_not_specialize=_SIZES)
def attention_forward(
    QKV, BIAS, OFFSETS, POOLED, OUT, LOGSUM, images, height, width, grid_rows, grid_columns, first_kind,
    LOCAL_GROUPS: tl.constexpr, GLOBAL_GROUPS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    SIZE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr, VARIANTS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Writes OUT, (tokens, groups, heads, D), and LOGSUM if it is given. The `first_kind` of programs is local."""
    SLOTS: tl.constexpr = (LOCAL_GROUPS + GLOBAL_GROUPS) * HEADS
    program, tokens, cells = tl.program_id(0), height * width, grid_rows * grid_columns
    if program < first_kind:
        if BIAS is not None:
            head, q, bias, variant, tile = _local_head(program, LOCAL_GROUPS, HEADS, D, VARIANTS, CHUNKS)
            local_forward(
                QKV + q, BIAS + bias, OFFSETS, OUT + head * D, None if LOGSUM is None else LOGSUM + head,
                tile, variant, images, height, width, SLOTS, HEADS, D, PADDED, SIZE, STEP, WINDOWS, CHUNKS,
            )  # fmt: skip
    elif POOLED is not None:
        rest = (program - first_kind) // (GLOBAL_GROUPS * HEADS)
        image = rest // tl.cdiv(tokens, TILE)
        slot, row, cell = _global_head(
            program - first_kind, image, tokens, cells, LOCAL_GROUPS, GLOBAL_GROUPS, HEADS, D
        )
        global_forward(
            QKV + row, POOLED + cell, OUT + slot * D, None if LOGSUM is None else LOGSUM + slot,
            rest % tl.cdiv(tokens, TILE), tokens, cells, 2 * GLOBAL_GROUPS * HEADS * D, SLOTS, HEADS, D, PADDED,
        )  # fmt: skip


@triton.jit(do_not_specialize=_SIZES)
def attention_query_grads(
    QKV, BIAS, OFFSETS, POOLED, OUT, DOUT, LOGSUM, DELTA, DQKV, DBIAS,
    images, height, width, grid_rows, grid_columns, first_kind, tiles, shares,
    LOCAL_GROUPS: tl.constexpr, GLOBAL_GROUPS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    SIZE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr, VARIANTS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Writes dq, DELTA, and for each share of the tiles its sum of the bias's gradient. The `first_kind` is local."""
    SLOTS: tl.constexpr = (LOCAL_GROUPS + GLOBAL_GROUPS) * HEADS
    program, tokens, cells = tl.program_id(0), height * width, grid_rows * grid_columns
    if program < first_kind:
        if BIAS is not None:
            head, q, bias, variant, share = _local_head(program, LOCAL_GROUPS, HEADS, D, VARIANTS, CHUNKS)
            local_query_grads(
                QKV + q, BIAS + bias, OFFSETS, OUT + head * D, DOUT + head * D, LOGSUM + head, DELTA + head, DQKV + q,
                DBIAS + share.to(tl.int64) * (LOCAL_GROUPS * HEADS * VARIANTS * CHUNKS * BLOCK_M * BLOCK_N) + bias,
                share, shares, tiles, variant,
                images, height, width, SLOTS, HEADS, D, PADDED, SIZE, STEP, WINDOWS, CHUNKS,
            )  # fmt: skip
    elif POOLED is not None:
        rest = (program - first_kind) // (GLOBAL_GROUPS * HEADS)
        image = rest // tl.cdiv(tokens, TILE)
        slot, row, cell = _global_head(
            program - first_kind, image, tokens, cells, LOCAL_GROUPS, GLOBAL_GROUPS, HEADS, D
        )
        global_query_grads(
            QKV + row, POOLED + cell, OUT + slot * D, DOUT + slot * D, LOGSUM + slot, DELTA + slot, DQKV + row,
            rest % tl.cdiv(tokens, TILE), tokens, cells, 2 * GLOBAL_GROUPS * HEADS * D, SLOTS, HEADS, D, PADDED,
        )  # fmt: skip


@triton.jit(do_not_specialize=_SIZES)
def attention_key_grads(
    QKV, BIAS, OFFSETS, POOLED, DOUT, LOGSUM, DELTA, DQKV, DPOOLED,
    images, height, width, grid_rows, grid_columns, first_kind, queries_per_share,
    LOCAL_GROUPS: tl.constexpr, GLOBAL_GROUPS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    SIZE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr, VARIANTS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Writes the local groups' dk and dv, and for each share of the queries its sum of the gradient of POOLED.

    Here the global programs are the long ones, so they are the `first_kind`.
    """
    SLOTS: tl.constexpr = (LOCAL_GROUPS + GLOBAL_GROUPS) * HEADS
    CELL: tl.constexpr = 2 * GLOBAL_GROUPS * HEADS * D
    program, tokens, cells = tl.program_id(0), height * width, grid_rows * grid_columns
    if program >= first_kind:
        if BIAS is not None:
            head, q, bias, variant, tile = _local_head(program - first_kind, LOCAL_GROUPS, HEADS, D, VARIANTS, CHUNKS)
            local_key_grads(
                QKV + q, BIAS + bias, OFFSETS, DOUT + head * D, LOGSUM + head, DELTA + head, DQKV + q,
                tile, variant, images, height, width, SLOTS, HEADS, D, PADDED, SIZE, STEP, WINDOWS,
            )  # fmt: skip
    elif POOLED is not None:
        rest = program // (GLOBAL_GROUPS * HEADS)
        image, part = rest // tl.cdiv(cells, TILE) % images, rest // tl.cdiv(cells, TILE) // images
        slot, row, cell = _global_head(program, image, tokens, cells, LOCAL_GROUPS, GLOBAL_GROUPS, HEADS, D)
        global_key_grads(
            QKV + row, POOLED + cell, DOUT + slot * D, LOGSUM + slot, DELTA + slot,
            DPOOLED + part.to(tl.int64) * images * cells * CELL + cell, rest % tl.cdiv(cells, TILE),
            part * queries_per_share, tl.minimum((part + 1) * queries_per_share, tokens),
            height, width, grid_rows, grid_columns, CELL, SLOTS, HEADS, D, PADDED,
        )  # fmt: skip
