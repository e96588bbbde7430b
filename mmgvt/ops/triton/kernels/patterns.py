"""Which tokens meet in local attention: neighbourhoods, or Swin's windows.

A program's tile is BLOCK_M tokens, which meet the tokens around them in chunks of BLOCK_N. A tile holds queries, or
keys (FOR_KEYS) when the gradients of keys and values are computed. The chunks' tokens lie at fixed offsets from the
tile's origin, listed by `offsets.py`, so a head's position bias is one dense tile for the whole map. Only the mask
varies: each token of a chunk has a code, and each token of the tile has the bits that it must not meet.

SIZE is the side of the neighbourhood or the window, and STEP the dilation or the shift. `extent` is (images, height,
width). A tile's `region` is its image, and along each axis its origin, the axis's length, and a phase: its dilation
class, or its shift.
"""

import triton
import triton.language as tl

from .primitives import hide_where_bits_meet

BLOCK_M, BLOCK_N = tl.constexpr(16), tl.constexpr(64)
_SIDE = tl.constexpr(4)  # of a neighbourhood tile
_WINDOW_PENALTY = tl.constexpr(100.0)  # as in Swin


@triton.jit
def _neighborhood_axis(tile, offsets, length, SIZE: tl.constexpr, STEP: tl.constexpr, FOR_KEYS: tl.constexpr):
    phase, first = tile % STEP, tile // STEP * _SIDE
    count = tl.cdiv(length - phase, STEP)
    origin = tl.maximum(tl.minimum(first, count - _SIDE), 0)  # the last tile slides back, and leaves out its overlap
    valid = (origin + offsets >= first) & (origin + offsets < count)
    count = tl.maximum(count, 1)
    position = tl.minimum(origin + offsets, count - 1)
    if FOR_KEYS:
        low = tl.where(position < SIZE, 0, position - SIZE // 2)
        high = tl.where(position >= count - SIZE, count, position + SIZE // 2 + 1)
    else:
        low = tl.maximum(tl.minimum(position - SIZE // 2, count - SIZE), 0)
        high = tl.minimum(low + SIZE, count)
    allowed = ((1 << (high - low)) - 1) << (low - origin + SIZE - 1)
    return origin, count, tl.minimum(phase, length - 1), valid, allowed, tl.maximum(origin - low, high - origin - _SIDE)


@triton.jit
def _rolled(dy, dx, region):
    """Returns a window's tokens before the map was rolled, and whether the roll wrapped each round."""
    _, top, left, rows, columns, phase_y, phase_x = region
    y, x = top + dy + phase_y, left + dx + phase_x
    return tl.where(y < rows, y, y - rows), tl.where(x < columns, x, x - columns), (y >= rows) * 2 + (x >= columns)


@triton.jit
def tokens_at(dy, dx, region, extent, STEP: tl.constexpr, WINDOWS: tl.constexpr):
    """Returns the rows of qkv at these offsets from a tile's origin. Any outside the map is clamped, and masked later.

    A window may hold padding. Its tokens have separate rows, after those of all images.
    """
    images, height, width = extent
    image, top, left, rows, columns, phase_y, phase_x = region
    if WINDOWS:
        y, x, _ = _rolled(dy, dx, region)
        padding = images * height * width + image * (rows * columns - height * width)
        padding += tl.where(y < height, y * (columns - width) + x - width, y * columns + x - height * width)
        token = tl.where((y < height) & (x < width), (image * height + y) * width + x, padding)
    else:
        y, x = tl.minimum(tl.maximum(top + dy, 0), rows - 1), tl.minimum(tl.maximum(left + dx, 0), columns - 1)
        token = (image * height + phase_y) * width + phase_x + (y * width + x) * STEP
    return token


@triton.jit
def locate(
    OFFSETS, tile, variant, extent,
    SIZE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr, FOR_KEYS: tl.constexpr,
):  # fmt: skip
    """Returns a tile's region; its tokens, which of them count, and their forbidden bits; and its number of chunks.

    A window has several tiles, and `variant` says which.
    """
    height, width = extent[1], extent[2]
    if WINDOWS:
        down, across = tl.cdiv(height, SIZE), tl.cdiv(width, SIZE)
    else:
        down, across = tl.cdiv(height, _SIDE * STEP) * STEP, tl.cdiv(width, _SIDE * STEP) * STEP
    line = (tl.cast(tile, tl.uint32) // across.to(tl.uint32)).to(tl.int32)  # without signs, a division is shorter
    image = (line.to(tl.uint32) // down.to(tl.uint32)).to(tl.int32)
    row, column = line - image * down, tile - line * across
    if WINDOWS:
        index = variant * BLOCK_M + tl.arange(0, BLOCK_M)
        dy, dx, valid = tl.minimum(index // SIZE, SIZE - 1), index % SIZE, index < SIZE * SIZE
        phase_y, phase_x = tl.where(down > 1, STEP, 0), tl.where(across > 1, STEP, 0)
        region = image, row * SIZE, column * SIZE, down * SIZE, across * SIZE, phase_y, phase_x
        forbidden, chunks = ~(1 << _rolled(dy, dx, region)[2]), (SIZE * SIZE + BLOCK_N - 1) // BLOCK_N
    else:
        dy, dx = tl.arange(0, BLOCK_M) // _SIDE, tl.arange(0, BLOCK_M) % _SIDE
        top, rows, phase_y, valid_y, allowed_y, reach_y = _neighborhood_axis(row, dy, height, SIZE, STEP, FOR_KEYS)
        left, columns, phase_x, valid_x, allowed_x, reach_x = _neighborhood_axis(
            column, dx, width, SIZE, STEP, FOR_KEYS
        )
        region, valid = (image, top, left, rows, columns, phase_y, phase_x), valid_y & valid_x
        CODE: tl.constexpr = OFFSETS.dtype.element_ty
        forbidden = ~(allowed_y.to(CODE) | (allowed_x.to(CODE) << (CODE.primitive_bitwidth // 2)))
        side = _SIDE + 2 * tl.max(tl.maximum(tl.maximum(reach_y, reach_x), 0), 0)
        chunks = tl.cdiv(side * side, BLOCK_N)
    return region, tokens_at(dy, dx, region, extent, STEP, WINDOWS), valid, forbidden, chunks


@triton.jit
def _listed(OFFSETS, chunk, field):
    """Loads one field of a chunk from OFFSETS, which is (chunks, 3, BLOCK_N): rows, columns and codes."""
    return tl.load(OFFSETS + (chunk * 3 + field) * BLOCK_N + tl.arange(0, BLOCK_N))


@triton.jit
def chunk_tokens(OFFSETS, chunk, region, extent, STEP: tl.constexpr, WINDOWS: tl.constexpr):
    """Returns a chunk's rows of qkv."""
    dy, dx = _listed(OFFSETS, chunk, 0).to(tl.int32), _listed(OFFSETS, chunk, 1).to(tl.int32)
    return tokens_at(dy, dx, region, extent, STEP, WINDOWS)


@triton.jit
def masked(scores, OFFSETS, chunk, forbidden, region, D: tl.constexpr, WINDOWS: tl.constexpr):
    """Returns the (BLOCK_M, BLOCK_N) scores without the pairs that must not meet."""
    code = _listed(OFFSETS, chunk, 2)[None, :]
    if WINDOWS:  # here a code of 0 marks the end of the list
        label = 1 << _rolled(_listed(OFFSETS, chunk, 0), _listed(OFFSETS, chunk, 1), region)[2]
        scores = tl.where((forbidden[:, None] & label[None, :]) != 0, scores - _WINDOW_PENALTY * D**0.5, scores)
        scores = tl.where(code != 0, scores, float('-inf'))
    else:
        scores = hide_where_bits_meet(scores, forbidden[:, None], code)
    return scores


# A bias tile lies in memory as a tensor core's result lies in registers, so that no thread needs another's values. Its
# axes there are: the columns in eights; the row within eight; the columns in pairs; the upper or lower rows; the pair.


@triton.jit
def load_bias(BIAS, chunk):
    """Loads one (BLOCK_M, BLOCK_N) tile."""
    stored = tl.load(BIAS + chunk * (BLOCK_M * BLOCK_N) + tl.arange(0, BLOCK_M * BLOCK_N))
    return tl.reshape(tl.permute(tl.reshape(stored, (8, 8, 4, 2, 2)), (3, 1, 0, 2, 4)), (BLOCK_M, BLOCK_N))


@triton.jit
def store_bias(BIAS, chunk, tile):
    stored = tl.reshape(tl.permute(tl.reshape(tile, (2, 8, 8, 4, 2)), (2, 1, 3, 0, 4)), (BLOCK_M * BLOCK_N,))
    tl.store(BIAS + chunk * (BLOCK_M * BLOCK_N) + tl.arange(0, BLOCK_M * BLOCK_N), stored)
