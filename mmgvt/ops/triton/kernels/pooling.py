"""Averaging the global groups' keys and values down to a grid, in the bins of adaptive average pooling.

The projection is linear, so pooling after it equals pooling before it, and all groups can share one product.
"""

import triton
import triton.language as tl

from .primitives import load_tile, store_tile


@triton.jit
def bin_of(cell, cells, length):
    """Returns the first position of a cell along an axis, and how many it has."""
    first = cell * length // cells
    return first, tl.cdiv((cell + 1) * length, cells) - first


@triton.jit(do_not_specialize=['height', 'width', 'grid_rows', 'grid_columns'])
def pool_forward(
    QKV, POOLED, height, width, grid_rows, grid_columns,
    GROUPS: tl.constexpr, GLOBAL_GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """From (tokens, groups, 3 WIDTH) to (images, cells, global groups, 2 WIDTH). A program takes one cell and group."""
    program, cells = tl.program_id(0), grid_rows * grid_columns
    group, cell, image = program % GLOBAL_GROUPS, program // GLOBAL_GROUPS % cells, program // GLOBAL_GROUPS // cells
    top, down = bin_of(cell // grid_columns, grid_rows, height)
    left, across = bin_of(cell % grid_columns, grid_columns, width)
    corner = (image.to(tl.int64) * height + top) * width + left
    source = QKV + (corner * GROUPS + (GROUPS - GLOBAL_GROUPS) + group) * (3 * WIDTH) + WIDTH
    channels, total = tl.arange(0, 2 * PADDED), tl.zeros((BLOCK, 2 * PADDED), tl.float32)
    for start in range(0, down * across, BLOCK):
        index = start + tl.arange(0, BLOCK)
        token = (index // across * width + index % across).to(tl.int64)
        total += load_tile(source, token, index < down * across, 3 * GROUPS * WIDTH, channels, 2 * WIDTH).to(tl.float32)
    mean = (tl.sum(total, 0) / (down * across)).to(POOLED.dtype.element_ty)
    tl.store(POOLED + program.to(tl.int64) * (2 * WIDTH) + channels, mean, channels < 2 * WIDTH)


@triton.jit
def _cells_of(position, cells, length):
    """Returns the first cell that holds a position, and whether the next one does too."""
    first = position * cells // length
    return first, (first + 1) * length < (position + 1) * cells


@triton.jit
def unpool_tile(
    DPOOLED, DKV, image, group, tile, row_ok, height, width, grid_rows, grid_columns,
    GROUPS: tl.constexpr, GLOBAL_GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Gives each token of a tile the sum of its cells' gradients, which are already divided by the cells' areas."""
    rows = tl.arange(0, BLOCK)
    token = tile % tl.cdiv(height * width, BLOCK) * BLOCK + rows
    cell_y, also_below = _cells_of(token // width, grid_rows, height)
    cell_x, also_right = _cells_of(token % width, grid_columns, width)
    cell = cell_y * grid_columns + cell_x
    source = DPOOLED + (image.to(tl.int64) * grid_rows * grid_columns * GLOBAL_GROUPS + group) * (2 * WIDTH)
    STRIDE: tl.constexpr = GLOBAL_GROUPS * 2 * WIDTH
    for start in range(0, 2 * WIDTH, CHUNK):
        channels = start + tl.arange(0, CHUNK)
        total = load_tile(source, cell, row_ok, STRIDE, channels, 2 * WIDTH)
        total += load_tile(source, cell + 1, row_ok & also_right, STRIDE, channels, 2 * WIDTH)
        total += load_tile(source, cell + grid_columns, row_ok & also_below, STRIDE, channels, 2 * WIDTH)
        total += load_tile(
            source, cell + grid_columns + 1, row_ok & also_below & also_right, STRIDE, channels, 2 * WIDTH
        )
        store_tile(DKV, rows, row_ok, 3 * GROUPS * WIDTH, channels, 2 * WIDTH, total)
