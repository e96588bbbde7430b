"""Attention of every query to every key as a CPU operator, for inference."""

from __future__ import annotations

from torch import Tensor

from ..registry import define
from . import kernels
from .interface import Attended, Extent
from .maps import as_rows, empty


def _run(q: Tensor, k: Tensor, v: Tensor, routes: Tensor | None) -> Tensor:
    if q.dim() != 5 or k.shape != v.shape or (len(q), q.shape[2:]) != (len(k), k.shape[2:]):
        raise ValueError(f'q, k and v must be (items, tokens, groups, heads, d), got {q.shape, k.shape, v.shape}')
    if routes is not None and (len(routes) != len(q) or routes.min() < 0 or routes.max() >= len(k)):
        raise ValueError(f'routes must name, for each of the {len(q)} items, others among them')
    (items, tokens, groups, heads, d), out = q.shape, empty(*q.shape)
    maps = Attended(*(as_rows(x, groups, heads * d) for x in (q, k, v, out)))
    kernels.dense_attention(Extent(items, 1, tokens), maps=maps, heads=heads, keys=k.shape[1], routes=routes)
    return out


dense_attention = define(
    'dense_attention(Tensor q, Tensor k, Tensor v, Tensor? routes) -> Tensor', _run, lambda q, *_: q.new_empty(q.shape)
)
