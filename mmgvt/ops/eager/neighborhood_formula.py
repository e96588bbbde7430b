"""Neighbourhood attention in standard operators, with no Python branch on the input's size.

It serves export and every kind of differentiation. It keeps all its scores, and so needs more memory than tiles do.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 4


def _axis(length: int, kernel: int, dilation: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each tile's query positions, key positions and bias indices, and each position's index as a query."""
    span = TILE * dilation
    tile = torch.arange((length + span - 1) // span * dilation, device=device)[:, None]
    first = tile % dilation
    count = (length - first + dilation - 1) // dilation
    query = torch.minimum(tile // dilation * TILE + torch.arange(TILE, device=device), (count - 1).clamp(min=0))
    start = torch.minimum(query - kernel // 2, count - kernel).clamp(min=0)
    key = start[:, :1] + torch.arange(TILE + kernel - 1, device=device)
    ahead = key[:, None] - start[..., None]
    seen = (ahead >= 0) & (ahead < kernel) & (key < count)[:, None]
    offset = key[:, None] - query[..., None] + kernel - 1
    position = torch.arange(length, device=device)
    query_index = (position // span * dilation + position % dilation) * TILE + position // dilation % TILE
    return (
        (first + query * dilation).clamp(max=length - 1).flatten(),
        (first + key * dilation).clamp(max=length - 1).flatten(),
        torch.where(seen, offset, torch.full_like(offset, 2 * kernel - 1)),
        query_index,
    )


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int) -> Tensor:
    """Computes neighbourhood attention on (B, H, W, heads, d) tensors."""
    batch, height, width, heads, d = q.shape
    query_y, key_y, offset_y, index_y = _axis(height, kernel, dilation, q.device)
    query_x, key_x, offset_x, index_x = _axis(width, kernel, dilation, q.device)
    down, across = offset_y.shape[0], offset_x.shape[0]

    def tiles(x: Tensor, ys: Tensor, xs: Tensor, side: int) -> Tensor:
        x = x.index_select(1, ys).index_select(2, xs).reshape(batch, down, side, across, side, heads, d)
        return x.permute(0, 5, 1, 3, 2, 4, 6).reshape(batch, heads, down * across, side * side, d)

    reach = TILE + kernel - 1
    table = q.new_zeros(heads, 2 * kernel - 1, 2 * kernel - 1) if bias is None else bias.to(q.dtype)
    table = F.pad(table, (0, 1, 0, 1), value=torch.finfo(q.dtype).min / 2).flatten(1)
    cells = offset_y[:, None, :, None, :, None] * (2 * kernel) + offset_x[None, :, None, :, None, :]
    mask = table.index_select(1, cells.flatten()).reshape(heads, -1, TILE * TILE, reach * reach)
    scores = tiles(q * d**-0.5, query_y, query_x, TILE) @ tiles(k, key_y, key_x, reach).transpose(3, 4) + mask
    out = (scores.softmax(4) @ tiles(v, key_y, key_x, reach)).reshape(batch, heads, down, across, TILE, TILE, d)
    out = out.permute(0, 2, 4, 3, 5, 1, 6).reshape(batch, down * TILE, across * TILE, heads, d)
    return out.index_select(1, index_y).index_select(2, index_x)
