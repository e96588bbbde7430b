"""Launches the grouped norm alone."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from . import tuning
from .kernels.norm_qkv import norm_qkv_backward, norm_qkv_forward
from .launch import Buffers, Kernel, Pointer, Tensors, on_device_of
from .shapes import ceil_div, padded


@lru_cache(maxsize=None)
def _kernels(groups: int, width: int) -> tuple[Kernel, Kernel]:
    shared = dict(
        NORM_WEIGHT=Pointer('weight'),
        STANDARDISED=Pointer('values'),
        STATISTICS=Pointer('statistics'),
        LOGITS=None,
        WEIGHT=None,
        GROUPS=groups,
        WIDTH=width,
        PADDED=padded(width),
        BLOCK=tuning.rows_at_a_time(width),
        CHUNK=0,
    )
    forward = dict(X=Pointer('x'), NORM_BIAS=Pointer('bias'), OUT=Pointer('out'), BIAS=None)
    backward = dict(
        DOUT=Pointer('grad'),
        DX=Pointer('dx'),
        DNORM_WEIGHT=Pointer('sums'),
        DNORM_BIAS=Pointer('bias_sums'),
        GLOBAL_GROUPS=0,
        SUMS_STRIDE=2 * groups * width,
        **dict.fromkeys(('DPOOLED', 'DSHORTCUT', 'NORM_BIAS', 'NORMED', 'DLOGITS')),
    )
    return (
        Kernel(norm_qkv_forward, tuning.ROWS, **shared, **forward),
        Kernel(norm_qkv_backward, tuning.ROWS, **shared, **backward),
    )


def _sizes(x: Tensor, groups: int) -> tuple[int, int, int]:
    """Returns the tokens, a group's width and the tiles. Nothing here is per image, so all images count as one."""
    tokens, width = x.shape[:3].numel(), x.shape[3] // groups
    return tokens, width, ceil_div(tokens, tuning.rows_at_a_time(width))


def forward(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, out: Tensor, saved: list[Tensor]) -> None:
    """Normalises `x` into `out`, and fills `saved` for the backward pass unless that is empty."""
    (tokens, width, tiles), (values, statistics) = _sizes(x, groups), saved or (None, None)
    tensors: Tensors = dict(x=x, weight=weight, bias=bias, out=out, values=values, statistics=statistics)
    with on_device_of(x):
        _kernels(groups, width)[0].bind(Buffers(tensors, {}), tiles * groups, tokens=tokens, eps=eps)(0)


def backward(grad: Tensor, values: Tensor, statistics: Tensor, weight: Tensor, groups: int) -> list[Tensor]:
    """Returns the input's gradient in the type of `weight`, and the weight's and the bias's as a float32 (2, C)."""
    tokens, width, tiles = _sizes(grad, groups)
    dx, sums = weight.new_empty(grad.shape), grad.new_empty(tiles, 2, grad.shape[3], dtype=torch.float32)
    tensors: Tensors = dict(grad=grad, values=values, statistics=statistics, weight=weight)
    tensors.update(dx=dx, sums=sums, bias_sums=sums[:, 1])
    sizes = dict(height=1, width=tokens, grid_rows=1, grid_columns=1)
    with on_device_of(grad):
        _kernels(groups, width)[1].bind(Buffers(tensors, {}), tiles * groups, **sizes)(0)
    return [dx, sums.sum(0)]
