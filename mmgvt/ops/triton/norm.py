"""Launches the grouped norm alone."""

from __future__ import annotations

import torch
from torch import Tensor

from . import tuning
from .buffers import Standardised
from .kernels.norm_qkv import norm_qkv_backward, norm_qkv_forward
from .launch import launch, on_device_of
from .shapes import ceil_div, padded


def _sizes(x: Tensor, groups: int) -> tuple[int, dict[str, int]]:
    """The number of tiles, and the constants. Nothing here is per image, so all images count as one."""
    width = x.shape[3] // groups
    block = tuning.rows_at_a_time(width)
    return ceil_div(x.shape[:3].numel(), block), dict(
        GROUPS=groups, WIDTH=width, PADDED=padded(width), BLOCK=block, CHUNK=0
    )


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, out: Tensor, kept: Standardised | None
) -> None:
    """Fills `out` and `kept`."""
    tiles, sizes = _sizes(x, groups)
    with on_device_of(x):
        launch(
            norm_qkv_forward,
            tiles * groups,
            tuning.ROWS,
            X=x,
            NORM_WEIGHT=weight,
            NORM_BIAS=bias,
            OUT=out,
            STANDARDISED=kept and kept.values,
            STATISTICS=kept and kept.statistics,
            tokens=x.shape[:3].numel(),
            eps=eps,
            **dict.fromkeys(('LOGITS', 'WEIGHT', 'BIAS')),
            **sizes,
        )


def backward(grad: Tensor, kept: Standardised, weight: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The input's gradient, in the type of `weight`; and (2, C) in float32, the weight's and the bias's."""
    tiles, sizes = _sizes(grad, groups)
    dx, sums = weight.new_empty(grad.shape), grad.new_empty(tiles, 2, grad.shape[3], dtype=torch.float32)
    with on_device_of(grad):
        launch(
            norm_qkv_backward,
            tiles * groups,
            tuning.ROWS,
            DOUT=grad,
            STANDARDISED=kept.values,
            STATISTICS=kept.statistics,
            NORM_WEIGHT=weight,
            DX=dx,
            DNORM_WEIGHT=sums,
            DNORM_BIAS=sums[:, 1],
            height=1,
            width=grad.shape[:3].numel(),
            grid_rows=1,
            grid_columns=1,
            GLOBAL_GROUPS=0,
            SUMS_STRIDE=sums.stride(0),
            **dict.fromkeys(('DPOOLED', 'DSHORTCUT', 'LOGITS', 'NORM_BIAS', 'WEIGHT', 'NORMED', 'DLOGITS')),
            **sizes,
        )
    return dx, sums.sum(0)
