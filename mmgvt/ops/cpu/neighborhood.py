"""Neighbourhood attention by the native kernels, which compute in float32."""

from __future__ import annotations

from torch import Tensor

from . import library


def rows(x: Tensor) -> Tensor:
    """`x` in float32 with a contiguous last axis, copied only if it must be."""
    return x.float() if x.stride(-1) == 1 else x.contiguous().float()


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int) -> Tensor:
    out = library.current.empty(*q.shape)
    table = None if bias is None else bias.float().contiguous()
    library.current.call('neighborhood_forward', rows(q), rows(k), rows(v), table, out, kernel, dilation)
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv = (library.current.empty(*q.shape) for _ in range(3))
    dbias = dq.new_zeros(q.shape[0], q.shape[3] * q.shape[4], 2 * kernel - 1, 2 * kernel - 1)
    table = None if bias is None else bias.float().contiguous()
    inputs = map(rows, (grad, q, k, v))
    library.current.call('neighborhood_backward', *inputs, table, dq, dk.zero_(), dv.zero_(), dbias, kernel, dilation)
    return dq, dk, dv, dbias.sum(0)
