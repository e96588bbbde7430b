"""Local attention as attention within tiles: which tokens each tile reads, and what is added to its scores."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..blocks.swin import MASK_PENALTY
from ..fusion import parts
from .graph import Graph, Value

TILE = 4  # queries per side. Their neighbourhoods together are the tile's keys.
_UNSEEN = -1e30


class Axis(NamedTuple):
    """The tiles along one axis of the map. A position at or beyond its length is padding."""

    queries: Value  # (tiles, queries per side) positions
    keys: Value  # (tiles, keys per side)
    tile_of: Value  # for each position, the tile where it is a query
    index_in_tile: Value  # and its index there
    kinds: Value  # (tiles,): tiles of one kind have the same mask


class Tiling(NamedTuple):
    """The two axes, and a (heads, tiles, queries, keys) mask for each group."""

    rows: Axis
    columns: Axis
    masks: list[Value]


def _neighborhood_axis(graph: Graph, length: Value, mixer: parts.NeighborhoodMixer) -> Axis:
    kernel, dilation, span = mixer.kernel_size, mixer.dilation, TILE * mixer.dilation
    padded = graph.Max(length, kernel * dilation) if mixer.pads_small_maps else length
    tile = graph.arange((length + (span - 1)) // span * dilation)
    first, begin = tile % dilation, tile // dilation * TILE  # its dilation class, and where it begins in that
    count = (padded - first + (dilation - 1)) // dilation
    start = graph.Max(graph.Min(begin - kernel // 2, count - kernel), 0)
    queries, keys = (
        (first + corner * dilation).unsqueeze(1) + np.arange(side) * dilation
        for corner, side in ((begin, TILE), (start, TILE + kernel - 1))
    )
    position = graph.arange(length)
    tile_of, index_in_tile = position // span * dilation + position % dilation, position // dilation % TILE
    before, left = graph.Min(begin, kernel), graph.Min(graph.Max(count - begin, 0), TILE + kernel)
    return Axis(queries, keys, tile_of, index_in_tile, before * (TILE + kernel + 1) + left)


def _offsets_by_kind(kernel: int) -> np.ndarray:
    """Returns (kinds, queries, keys) rows of the bias table, or one beyond the last where a query does not see a key.

    A tile's kind is how many positions of its class lie before it and from it on, as far as that can matter.
    """
    before, left = np.divmod(np.arange((kernel + 1) * (TILE + kernel + 1))[:, None, None], TILE + kernel + 1)
    count, query = before + left, before + np.arange(TILE)[:, None]
    start = np.maximum(np.minimum(query - kernel // 2, count - kernel), 0)
    key = start[:, :1] + np.arange(TILE + kernel - 1)
    seen = (key >= start) & (key < start + kernel) & (key < count) & (query < count)
    return np.where(seen, key - query + kernel - 1, 2 * kernel - 1)


def pairs(rows: Value, columns: Value) -> tuple[Value, Value]:
    """Reshapes two axes' (tiles, n) values so that they broadcast to (tiles down, tiles across, n down, n across)."""
    return rows.unsqueeze(1, 3), columns.unsqueeze(0, 2)


def _kinds_in_use(graph: Graph, kinds: Value, count: int) -> tuple[Value, Value]:
    """Returns the distinct kinds, and each tile's index among them."""
    is_used = graph.ReduceSum(graph.Equal(kinds.unsqueeze(1), np.arange(count)).to(np.int64), [0], keepdims=0) > 0
    return graph.NonZero(is_used).take(0), (graph.CumSum(is_used.to(np.int64), 0) - 1).take(kinds)


def neighborhoods(graph: Graph, height: Value, width: Value, mixer: parts.NeighborhoodMixer) -> Tiling:
    """Tiles a map for neighbourhood attention. Each pair of kinds has one mask, which is copied to its tiles."""
    rows, columns = (_neighborhood_axis(graph, length, mixer) for length in (height, width))
    offsets, alike = np.unique(_offsets_by_kind(mixer.kernel_size), axis=0, return_inverse=True)
    side, distinct = 2 * mixer.kernel_size, (graph.Gather(alike.ravel(), axis.kinds) for axis in (rows, columns))
    (kinds_y, index_y), (kinds_x, index_x) = (_kinds_in_use(graph, kinds, len(offsets)) for kinds in distinct)
    down, across = (graph.Gather(offsets, kinds) for kinds in (kinds_y, kinds_x))
    cells = down.unsqueeze(1, 3, 5) * side + across.unsqueeze(0, 2, 4)
    cells = cells.reshape(-1, TILE**2, offsets.shape[2] ** 2)
    kind_of_tile = (index_y.unsqueeze(1) * kinds_x.size(0) + index_x).reshape(-1)
    tables = np.pad(mixer.table.detach().cpu().numpy(), ((0, 0), (0, 1), (0, 1)), constant_values=_UNSEEN)
    tables = tables.reshape(-1, mixer.heads, side * side)
    return Tiling(rows, columns, [graph.Gather(table, cells, axis=1).take(kind_of_tile, 1) for table in tables])


def _window_axis(graph: Graph, length: Value, mixer: parts.WindowMixer) -> Axis:
    """Cuts an axis into windows. A window's kind is 1 if the roll has wrapped some of its positions round."""
    side = mixer.window
    padded = (length + (side - 1)) // side * side
    shift = (padded > (0 if mixer.pads_small_maps else side)).to(np.int64) * mixer.shift
    source = (graph.arange(padded) + shift).reshape(-1, side)
    rolled = (graph.arange(length) + padded - shift) % padded
    wraps = (source.take(side - 1, 1) >= padded).to(np.int64)
    return Axis(source % padded, source % padded, rolled // side, rolled % side, wraps)


def _window_masks(table: Tensor, side: int, shift: int) -> np.ndarray:
    """Returns (heads, 4, tokens, tokens) masks, for a window that wraps in no way, across, down, and in both."""
    y, x = np.divmod(np.arange(side * side), side)
    cells = (y[:, None] - y + side - 1) * (2 * side - 1) + x[:, None] - x + side - 1
    down, across = ((position[:, None] >= side - shift) != (position >= side - shift) for position in (y, x))
    apart = np.stack([np.zeros_like(down), across, down, down | across])
    return table.detach().cpu().numpy().T[:, None, cells] - np.float32(MASK_PENALTY) * apart


def windows(graph: Graph, height: Value, width: Value, mixer: parts.WindowMixer) -> Tiling:
    """Tiles a map for window attention, with a tile for each window. Unshifted windows share one mask."""
    rows, columns = (_window_axis(graph, length, mixer) for length in (height, width))
    masks = [_window_masks(table, mixer.window, mixer.shift) for table in mixer.table.split(mixer.heads, 1)]
    if not mixer.shift:
        return Tiling(rows, columns, [graph.value(mask[:, :1]) for mask in masks])
    kind_of_tile = (rows.kinds.unsqueeze(1) * 2 + columns.kinds).reshape(-1)
    return Tiling(rows, columns, [graph.Gather(mask, kind_of_tile, axis=1) for mask in masks])
