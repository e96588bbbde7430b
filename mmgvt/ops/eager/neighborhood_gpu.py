"""Neighbourhood attention in eager torch, in the few large calls that suit a GPU.

Every tile of queries takes the keys at the same offsets around it, so that all tiles go into one call and share one
tile of the position bias. A mask for each tile hides the keys that a query does not see.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Iterator, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import fused_attention
from .neighborhood_cpu import flat_indices

_TILE = 8
_SCORES = 1 << 28  # in one call, which bounds the memory
_MAX_TILES = 65535  # in one call: CUDA's limit on a grid's second axis
_ALIGNMENT = 8  # fused attention copies a mask whose rows do not start at multiples of this


class _Axis(NamedTuple):
    queries: Tensor  # (tiles, side) positions
    keys: Tensor  # (tiles, reach) positions
    seen: Tensor  # (tiles, side, reach)
    counts: Tensor  # (tiles, side): false for a query that is outside the map, or in an earlier tile too
    tile_of: Tensor  # (length,)
    index_in_tile: Tensor  # (length,): within that tile


class _Tiles(NamedTuple):
    """One image's tiles. Tokens are numbered in reading order."""

    queries: Tensor  # (tiles, queries)
    keys: Tensor  # (tiles, keys)
    seen: Tensor  # (tiles, queries, keys)
    counts: Tensor  # (tiles, queries)
    tile_of: Tensor  # (tokens,)
    index_in_tile: Tensor  # (tokens,)
    cells: Tensor  # (queries * keys,) in the bias table


def _axis(length: int, side: int, kernel: int, dilation: int, device: torch.device) -> _Axis:
    """Cuts an axis into tiles. The last tile of a dilation class slides back, which keeps its keys within reach."""
    tile = torch.arange(-(-length // (side * dilation)) * dilation, device=device)[:, None]
    phase, first = tile % dilation, tile // dilation * side
    count = ((length - phase + dilation - 1) // dilation).clamp(min=1)
    origin = torch.minimum(first, count - side).clamp(min=0)
    query = origin + torch.arange(side, device=device)
    key = origin + torch.arange(-(kernel // 2), side + kernel // 2, device=device)
    start = torch.minimum(query - kernel // 2, count - kernel).clamp(min=0)[..., None]
    seen = (key[:, None] >= start) & (key[:, None] < torch.minimum(start + kernel, count[..., None]))
    position = torch.arange(length, device=device)
    tile_of = position // (side * dilation) * dilation + position % dilation
    queries, keys = ((phase + steps * dilation).clamp(0, length - 1) for steps in (query, key))
    counts = (query >= first) & (query < count) & (phase < length)
    return _Axis(queries, keys, seen, counts, tile_of, position // dilation - origin[tile_of, 0])


def _side(count: int, kernel: int) -> int:
    """Returns the side of tiles that cover `count` queries evenly. Under half a kernel, a border would lack keys."""
    return min(count, max(-(-count // -(-count // _TILE)), kernel // 2 + 1))


@lru_cache(maxsize=16)  # a step's stages and dilations
def _tiles(height: int, width: int, kernel: int, dilation: int, device: torch.device) -> _Tiles:
    sides = [_side(-(-length // dilation), kernel) for length in (height, width)]
    down, across = (_axis(length, side, kernel, dilation, device) for length, side in zip((height, width), sides))
    seen = down.seen[:, None, :, None, :, None] & across.seen[None, :, None, :, None, :]
    rows, columns = (  # those that the table lacks are never seen
        torch.arange(side + kernel - 1, device=device) - torch.arange(side, device=device)[:, None] + kernel // 2
        for side in sides
    )
    cells = flat_indices(rows.clamp(0, 2 * kernel - 2), columns.clamp(0, 2 * kernel - 2), 2 * kernel - 1)
    keys, seen, cells = (
        F.pad(x, (0, -x.shape[-1] % _ALIGNMENT))
        for x in (flat_indices(down.keys, across.keys, width), seen.flatten(4).flatten(2, 3).flatten(0, 1), cells)
    )
    counts = (down.counts[:, None, :, None] & across.counts[None, :, None, :]).flatten(2).flatten(0, 1)
    tile_of = (down.tile_of[:, None] * len(across.keys) + across.tile_of).flatten()
    index_in_tile = (down.index_in_tile[:, None] * sides[1] + across.index_in_tile).flatten()
    return _Tiles(
        flat_indices(down.queries, across.queries, width), keys, seen, counts, tile_of, index_in_tile, cells.flatten()
    )


def _mask(tiles: _Tiles, bias: Tensor | None, q: Tensor) -> Tensor:
    """Returns one image's (heads, tiles, queries, keys) mask, which includes the position bias."""
    heads = q.shape[3] * q.shape[4]
    dense = q.new_zeros(heads, 1) if bias is None else bias.to(q.dtype).flatten(1).index_select(1, tiles.cells)
    dense = dense.expand(-1, len(tiles.cells)).unflatten(1, (1, *tiles.seen.shape[1:]))
    return torch.where(tiles.seen, dense, float('-inf'))


def _batches(mask: Tensor, images: int) -> Iterator[slice]:
    step = max(1, min(_SCORES // mask.numel(), _MAX_TILES))
    return (slice(start, start + step) for start in range(0, images, step))


def _by_head(x: Tensor) -> Tensor:
    """Views (B, H, W, groups, heads, d) as (B, groups, heads, tokens, d)."""
    return x.flatten(1, 2).permute(0, 2, 3, 1, 4)


def _take(x: Tensor, tokens: Tensor) -> Tensor:
    """Gathers tokens from (B, H, W, groups, heads, d) into (B, groups * heads, tiles, tokens, d)."""
    return _by_head(x).index_select(3, tokens.flatten()).flatten(1, 2).unflatten(2, tokens.shape)


def _by_token(tiled: Tensor, tiles: _Tiles, like: Tensor) -> Tensor:
    """Puts the tiles' queries back into a map of the shape of `like`."""
    return tiled.permute(0, 2, 3, 1, 4)[:, tiles.tile_of, tiles.index_in_tile].reshape(-1, *like.shape[1:])


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int) -> Tensor:
    """Computes neighbourhood attention on (B, H, W, groups, heads, d) tensors."""
    tiles = _tiles(*q.shape[1:3], kernel, dilation, q.device)
    mask, out = _mask(tiles, bias, q), q.new_empty(q.shape)
    for images in _batches(mask, len(q)):
        taken = _take(q[images], tiles.queries), _take(k[images], tiles.keys), _take(v[images], tiles.keys)
        parts = [  # only an image of many megapixels has more than one
            fused_attention(*part)
            for part in zip(*(x.flatten(1, 2).split(_MAX_TILES, 1) for x in (*taken, mask[None])))
        ]
        mixed = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        out[images] = _by_token(mixed.unflatten(1, mask.shape[:2]), tiles, q)
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of qkv and the bias by recomputing. Products are in q's type, and sums in float32."""
    tiles, summed = _tiles(*q.shape[1:3], kernel, dilation, q.device), torch.promote_types(q.dtype, torch.float32)
    mask, scale = _mask(tiles, bias, q), q.shape[-1] ** -0.5
    dqkv = q.new_zeros(*q.shape[:4], 3, *q.shape[4:], dtype=summed)
    dbias = q.new_zeros(len(mask), (2 * kernel - 1) ** 2, dtype=summed)
    for images in _batches(mask, len(q)):
        qs, ks, vs = _take(q[images], tiles.queries).mul_(scale), *(_take(x[images], tiles.keys) for x in (k, v))
        gs = _take(grad[images].to(q.dtype), tiles.queries).mul_(tiles.counts[..., None])
        weights = (qs @ ks.mT).to(q.dtype).add_(mask).softmax(-1, q.dtype)
        dscores = torch.ops.aten._softmax_backward_data((gs @ vs.mT).to(q.dtype), weights, -1, q.dtype)
        dq, dk, dv = dqkv[images].unbind(4)
        torch.mul(_by_token(dscores @ ks, tiles, q), scale, out=dq)
        for total, part in (dk, dscores.mT @ qs), (dv, weights.mT @ gs):
            part = part.to(summed).flatten(2, 3).unflatten(1, q.shape[3:5])
            _by_head(total).index_add_(3, tiles.keys.flatten(), part)
        dbias.index_add_(1, tiles.cells, dscores.sum((0, 2), dtype=summed).flatten(1))
    return dqkv, dbias.unflatten(1, (2 * kernel - 1, -1))
