"""Neighbourhood attention by the native kernels, which compute in float32."""

from __future__ import annotations

from torch import Tensor

from . import kernels
from .interface import Attended, Extent, Neighborhoods
from .maps import as_rows, empty


def _attended(*maps: Tensor) -> Attended:
    groups, heads, d = maps[0].shape[3:]
    return Attended(*(as_rows(x, groups, heads * d) for x in maps))


def _settings(bias: Tensor | None, kernel: int, dilation: int) -> Neighborhoods:
    return Neighborhoods(None if bias is None else bias.float().contiguous(), kernel, dilation)


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int) -> Tensor:
    """Computes neighbourhood attention on (B, H, W, groups, heads, d) tensors."""
    out, settings = empty(*q.shape), _settings(bias, kernel, dilation)
    kernels.run('neighborhood_attention', Extent(*q.shape[:3]), _attended(q, k, v, out), q.shape[4], settings)
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int
) -> tuple[Tensor, Tensor]:
    """Returns the packed gradient of q, k and v, and that of the bias."""
    dqkv = empty(*q.shape[:4], 3, *q.shape[4:])
    dbias = kernels.neighborhood_attention_backward(
        Extent(*q.shape[:3]),
        maps=_attended(q, k, v),
        grads=_attended(*dqkv.unbind(4), grad),
        heads=q.shape[4],
        settings=_settings(bias, kernel, dilation),
    )
    return dqkv, dbias
