"""The grouped linear layer as a differentiable CPU operator. It reads a slice of groups without copying it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..registry import define
from . import library


def _tokens(x: Tensor) -> Tensor:
    return library.rows(x).reshape(-1, x.shape[-2], 1, x.shape[-1])


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = library.current.empty(*x.shape[:-1], len(weight) // x.shape[-2])
    # `project` writes part by part; parts of 16 keep its buffer in the L1 cache.
    parts = _tokens(out).squeeze(2).unflatten(2, (-1, 16)) if out.shape[-1] % 16 == 0 else _tokens(out)
    bias = None if bias is None else bias.contiguous()
    library.current.call('project', _tokens(x), None, None, None, 0.0, None, weight.contiguous(), bias, parts)
    return out


def _run_slopes(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    grad, x = _tokens(grad), _tokens(x)
    tokens, groups, _, width = x.shape
    shares = library.shares(tokens, groups, width)
    dweight = x.new_zeros(shares, groups, grad.shape[3], width + -width % 16)
    dbias = x.new_zeros(dweight.shape[:3])
    library.current.call('linear_slopes', grad, x, dweight, dbias)
    return dweight.sum(0)[..., :width].flatten(0, 1).contiguous(), dbias.sum(0).flatten()


def _allocate_slopes(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    rows = grad.shape[-2] * grad.shape[-1]
    return x.new_empty(rows, x.shape[-1]), x.new_empty(rows)


_forward = define(
    'linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor',
    _run,
    lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0] // x.shape[-2]),
)
_slopes = define('linear_slopes(Tensor grad, Tensor x) -> (Tensor, Tensor)', _run_slopes, _allocate_slopes)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weight = ctx.saved_tensors
        transposed = weight.reshape(x.shape[-2], -1, x.shape[-1]).transpose(1, 2).flatten(0, 1)
        dweight, dbias = _slopes(grad, x)
        return _forward(grad, transposed, None), dweight, dbias if ctx.has_bias else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., groups, in) to (..., groups, out), with weight (groups * out, in)."""
    if x.shape[-1] != weight.shape[1] or weight.shape[0] % x.shape[-2]:
        raise ValueError(f'An input of {tuple(x.shape)} does not fit a grouped weight of {tuple(weight.shape)}')
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _forward(x, weight, bias)
