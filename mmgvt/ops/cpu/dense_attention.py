"""Attention of every query to every key as a CPU operator, for inference."""

from __future__ import annotations

from torch import Tensor

from ..registry import define
from . import library


def _run(q: Tensor, k: Tensor, v: Tensor, routes: Tensor | None) -> Tensor:
    """All are (batch, tokens, groups, heads, d). Item i sees the keys of the items `routes[i]`, or else its own."""
    out = library.current.empty(*q.shape)
    indices = None if routes is None else routes.int().contiguous().view(out.dtype)
    library.current.call('dense_attention', *map(library.rows, (q, k, v)), indices, out)
    return out


dense_attention = define(
    'dense_attention(Tensor q, Tensor k, Tensor v, Tensor? routes) -> Tensor', _run, lambda q, *_: q.new_empty(q.shape)
)
