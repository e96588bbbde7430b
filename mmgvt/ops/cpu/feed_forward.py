"""The grouped norm and FFN as one differentiable CPU operator that stores only its input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..registry import define
from . import library


def _tokens(x: Tensor, weights: list[Tensor]) -> Tensor:
    width = weights[2].shape[1]
    return library.rows(x).reshape(-1, x.shape[-1] // width, 1, width)


def _run(x: Tensor, weights: list[Tensor], eps: float) -> Tensor:
    out = library.current.empty(*x.shape)
    ffn = (*(weight.contiguous() for weight in weights), eps)
    library.current.call('feed_forward', _tokens(x, weights), ffn, _tokens(out, weights))
    return out


def _run_backward(grad: Tensor, x: Tensor, weights: list[Tensor], eps: float) -> list[Tensor]:
    dx = library.current.empty(*x.shape)
    tokens, groups, _, width = _tokens(dx, weights).shape
    hidden = weights[4].shape[1]
    shares = library.shares(tokens, groups, width)
    matrix = (hidden, width + -width % 16)
    slopes = [x.new_zeros(shares, groups, *size) for size in ((width,), (width,), matrix, (hidden,), matrix, (width,))]
    ffn = (*(weight.contiguous() for weight in weights), eps)
    library.current.call(
        'feed_forward_backward', _tokens(grad, weights), _tokens(x, weights), ffn, _tokens(dx, weights), tuple(slopes)
    )
    totals = [slope.sum(0) for slope in slopes]
    totals[2], totals[4] = totals[2][..., :width], totals[4][..., :width].mT
    return [dx, *(total.reshape(weight.shape).contiguous() for total, weight in zip(totals, weights))]


_forward = define('norm_ffn(Tensor x, Tensor[] weights, float eps) -> Tensor', _run, lambda x, *_: x.new_empty(x.shape))
_backward = define(
    'norm_ffn_backward(Tensor grad, Tensor x, Tensor[] weights, float eps) -> Tensor[]',
    _run_backward,
    lambda grad, x, weights, eps: [tensor.new_empty(tensor.shape) for tensor in (x, *weights)],
)


class _NormFFN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        ctx.eps = eps
        return _forward(x, list(weights), eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, *weights = ctx.saved_tensors
        return (None, *_backward(grad, x, weights, ctx.eps))


def norm_ffn(x: Tensor, weights: list[Tensor], eps: float) -> Tensor:
    """fc2(GELU(fc1(norm(x)))) on (..., groups * width). `weights` holds the weight and bias of norm, fc1, fc2."""
    if not torch.is_grad_enabled():
        return _forward(x, weights, eps)
    return _NormFFN.apply(eps, x, *weights)
