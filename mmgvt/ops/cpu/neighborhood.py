"""Neighbourhood attention by the native kernels, which compute in float32."""

from __future__ import annotations

from torch import Tensor

from . import library
from .library import rows


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int) -> Tensor:
    out = library.current.empty(*q.shape)
    table = None if bias is None else bias.float().contiguous()
    library.current.call('neighborhood_forward', rows(q), rows(k), rows(v), table, out, kernel, dilation)
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int
) -> tuple[Tensor, Tensor]:
    dqkv = library.current.empty(*q.shape[:4], 3, *q.shape[4:]).zero_()
    dbias = dqkv.new_zeros(q.shape[0], q.shape[3] * q.shape[4], 2 * kernel - 1, 2 * kernel - 1)
    table = None if bias is None else bias.float().contiguous()
    inputs = map(rows, (grad, q, k, v))
    library.current.call('neighborhood_backward', *inputs, table, *dqkv.unbind(4), dbias, kernel, dilation)
    return dqkv, dbias.sum(0)
