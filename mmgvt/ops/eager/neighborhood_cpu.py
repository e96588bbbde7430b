"""Neighbourhood attention in eager torch, in the small pieces that suit a CPU.

The map is cut into tiles of queries, and each tile attends densely to the keys around it under a mask.
Tiles that lie alike within their keys (corners, edges, the interior) share one small mask and one call.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from itertools import product
from typing import Iterator, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE = 6  # smaller tiles compute fewer masked scores, but gather more
_SCORES = 1 << 21  # in flight, so that they stay in the cache


class _Run(NamedTuple):
    """Tiles along one axis that share a mask."""

    queries: Tensor  # (tiles, t) positions
    keys: Tensor  # (tiles, w) positions
    offsets: Tensor  # (t, w) indices into the bias table; 2 * kernel - 1 where the key is out of reach


@lru_cache(maxsize=512)
def _runs(length: int, kernel: int, dilation: int, device: torch.device) -> list[_Run]:
    alike = defaultdict(list)
    for first in range(min(dilation, length)):
        positions = range(first, length, dilation)
        count = len(positions)
        window = min(kernel, count)
        starts = [min(max(p - kernel // 2, 0), count - window) for p in range(count)]
        cuts = [0, *range(_TILE, count - kernel // 2, _TILE), count]
        for begin, end in zip(cuts, cuts[1:]):
            keys = range(starts[begin], starts[end - 1] + window)
            pattern = tuple((p - keys[0], starts[p] - keys[0], window) for p in range(begin, end))
            alike[pattern].append((positions[begin:end], positions[keys.start : keys.stop]))
    runs = []
    for pattern, tiles in alike.items():
        offsets = [
            [
                key - p + kernel - 1 if start <= key < start + window else 2 * kernel - 1
                for key in range(len(tiles[0][1]))
            ]
            for p, start, window in pattern
        ]
        runs.append(_Run(*(torch.tensor(rows, device=device) for rows in (*zip(*tiles), offsets))))
    return runs


def flat_indices(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """Returns the (R * C, r * c) indices into a flattened map of each pair of (R, r) rows and (C, c) columns."""
    return (rows[:, None, :, None] * width + columns[None, :, None, :]).flatten(2).flatten(0, 1)


def _regions(
    q: Tensor, bias: Tensor | None, kernel: int, dilation: int, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor, Iterator[tuple[Tensor, Tensor]]]]:
    """Yields each mask, its cells in the padded bias table, and its tiles' query and key tokens in batches."""
    batch, height, width, groups, heads, _ = q.shape
    table = q.new_full((groups * heads, 2 * kernel, 2 * kernel), float('-inf'), dtype=dtype)
    table[:, :-1, :-1] = 0 if bias is None else bias
    images = torch.arange(batch, device=q.device)[:, None, None] * (height * width)
    for down, across in product(*(_runs(length, kernel, dilation, q.device) for length in (height, width))):
        cells = flat_indices(down.offsets, across.offsets, 2 * kernel)
        mask = table.flatten(1).index_select(1, cells.flatten()).view(1, -1, *cells.shape)
        queries = (images + flat_indices(down.queries, across.queries, width)).flatten(0, 1)
        keys = (images + flat_indices(down.keys, across.keys, width)).flatten(0, 1)
        step = max(1, _SCORES // mask.numel())
        yield mask, cells, zip(queries.split(step), keys.split(step))


def _take(x: Tensor, tokens: Tensor) -> Tensor:
    """Gathers tokens from (B, H, W, groups, heads, d) into (tiles, groups * heads, tokens, d)."""
    return x.flatten(0, 2).index_select(0, tokens.flatten()).view(*tokens.shape, -1, x.shape[-1]).transpose(1, 2)


def _by_token(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.transpose(1, 2).reshape(-1, *like.shape[3:]).to(like.dtype)


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int) -> Tensor:
    """Computes neighbourhood attention on (B, H, W, groups, heads, d) tensors."""
    out, k, v = q.new_empty(q.shape), k.contiguous(), v.contiguous()  # each row is gathered about four times
    for mask, _, batches in _regions(q, bias, kernel, dilation, q.dtype):
        for queries, keys in batches:
            mixed = F.scaled_dot_product_attention(_take(q, queries), _take(k, keys), _take(v, keys), mask)
            out.flatten(0, 2).index_copy_(0, queries.flatten(), _by_token(mixed, out))
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int
) -> tuple[Tensor, Tensor]:
    """Returns the packed gradient of q, k and v, and the bias's. It recomputes the attention weights."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    dqkv = q.new_zeros(*q.shape[:4], 3, *q.shape[4:], dtype=dtype)
    dq, dk, dv = dqkv.unbind(4)
    dtable = q.new_zeros(q.shape[3] * q.shape[4], 2 * kernel, 2 * kernel, dtype=dtype)
    scale, grad, k, v = q.shape[-1] ** -0.5, grad.contiguous(), k.contiguous(), v.contiguous()
    for mask, cells, batches in _regions(q, bias, kernel, dilation, dtype):
        for queries, keys in batches:
            qs, gs = (_take(x, queries).to(dtype).contiguous() for x in (q, grad))
            ks, vs = (_take(x, keys).to(dtype).contiguous() for x in (k, v))
            weights = (qs.mul_(scale) @ ks.mT).to(dtype).add_(mask).softmax(-1)
            dscores = (gs @ vs.mT).to(dtype).mul_(weights)
            dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1)
            dq.flatten(0, 2).index_copy_(0, queries.flatten(), _by_token(dscores @ ks, dq).mul_(scale))
            dk.flatten(0, 2).index_add_(0, keys.flatten(), _by_token(dscores.mT @ qs, dk))
            dv.flatten(0, 2).index_add_(0, keys.flatten(), _by_token(weights.mT @ gs, dv))
            dtable.flatten(1).index_add_(1, cells.flatten(), dscores.sum(0).flatten(1))
    return dqkv, dtable[:, :-1, :-1]
