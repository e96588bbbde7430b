"""The FFN's half of a block as one differentiable CPU operator that stores only its input."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..parameters import GELU, FeedForward, Linear, MaybeTensor, Norm
from ..registry import Derivative, Gradients, define
from . import formulas, kernels
from .interface import Extent, NormedFFN
from .kernels import Call
from .maps import as_rows, contiguous, empty

_PARAMETERS = ('norm_weight', 'norm_bias', 'weight1', 'bias1', 'weight2', 'bias2')
_ARGUMENTS = f'Tensor x, Tensor? mask, {", ".join(f"Tensor {name}" for name in _PARAMETERS)}, float eps, int precision'


def _unpacked(x: Tensor, arguments: tuple) -> tuple[Call, Tensor, NormedFFN]:
    *parameters, eps, precision = arguments
    weight, bias, weight1, bias1, weight2, bias2 = (parameter.contiguous() for parameter in parameters)
    ffn, width = FeedForward(Linear(weight1, bias1), GELU, Linear(weight2, bias2)), weight1.shape[1]
    rows = as_rows(x, x.shape[3] // width, width)
    return Call(Extent(*x.shape[:3]), precision), rows, NormedFFN(Norm(weight, bias, eps), ffn)


def _run(x: Tensor, mask: MaybeTensor, *arguments: Any) -> Tensor:
    (call, rows, (norm, ffn)), out = _unpacked(x, arguments), empty(*x.shape)
    kernels.projection_ffn(call, x=rows, norm=norm, ffn=ffn, mask2=contiguous(mask), out=out.view(rows.shape))
    return out


def _run_backward(grad: Tensor, x: Tensor, mask: MaybeTensor, *arguments: Any) -> list[MaybeTensor]:
    (call, rows, layers), dx = _unpacked(x, arguments), empty(*x.shape)
    grad = as_rows(grad, *rows.shape[1:])
    dy = dx.view(rows.shape)
    dnorm, dffn = kernels.ffn_backward(call, grad=grad, y=rows, layers=layers, mask=contiguous(mask), dy=dy)
    return [dx, *dnorm[:2], *dffn.fc1, *dffn.fc2]


def _gradients(*arguments: Any) -> Gradients:
    dx, *others = _backward(*arguments)
    return [dx, None, *others]


def _formula(x: Tensor, mask: MaybeTensor, *arguments: Any) -> Tensor:
    _, rows, layers = _unpacked(x, arguments)
    return formulas.ffn_half(rows, mask, *layers).reshape(x.shape)


_backward = define(
    f'ffn_half_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]',
    _run_backward,
    lambda grad, x, mask, *arguments: [x.new_empty(tensor.shape) for tensor in (x, *arguments[: len(_PARAMETERS)])],
)
# x + mask * fc2(GELU(fc1(norm(x)))), on (B, H, W, groups * width).
ffn_half = define(
    f'ffn_half({_ARGUMENTS}) -> Tensor', _run, lambda x, *_: x.new_empty(x.shape), Derivative(_gradients, _formula)
)
