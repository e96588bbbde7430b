"""Attention of every query to every key."""

from __future__ import annotations

from torch import Tensor

from . import backends
from .choices import choose
from .cpu import dense_attention as cpu
from .eager.attention import attention


def dense_attention(q: Tensor, k: Tensor, v: Tensor, routes: Tensor | None = None, backend: str = 'auto') -> Tensor:
    """Computes attention on (items, tokens, groups, heads, d) tensors. Scores are scaled by d ** -0.5.

    Item i attends to its own keys or, given (items, count) `routes`, to those of the items `routes[i]`.
    """
    mode = backends.checked_mode(backend, q)
    reason = backends.cpu_layer_unsupported_reason(mode) or mode.inference_unsupported_reason()
    if choose('dense attention', {'cpu': reason}) == 'cpu':
        return cpu.dense_attention(q, k, v, routes)  # it follows the routes itself, which saves gathering the keys
    if routes is not None:
        gathered = (q.shape[0], routes.shape[1] * k.shape[1], *k.shape[2:])
        k, v = (x.index_select(0, routes.flatten()).reshape(gathered) for x in (k, v))
    by_head = (x.flatten(2, 3).transpose(1, 2) for x in (q, k, v))
    return attention(*by_head).transpose(1, 2).reshape(q.shape)
