"""The grouped linear layer as a differentiable CPU operator. It reads a slice of groups without copying it."""

from __future__ import annotations

from torch import Tensor

from ..eager.linear import by_batched_product
from ..parameters import Linear, MaybeTensor, Norm
from ..registry import Derivative, define
from . import kernels
from .interface import NO_NORM, Extent
from .kernels import Call
from .maps import as_rows, contiguous, empty

_ARGUMENTS = 'Tensor x, Tensor weight, Tensor? bias, int precision'


def _rows(x: Tensor) -> Tensor:
    return as_rows(x, *x.shape[-2:])


def _call(x: Tensor, precision: int) -> Call:
    return Call(Extent(1, 1, x.shape[:-2].numel()), precision)


def _run(x: Tensor, weight: Tensor, bias: MaybeTensor, precision: int, norm: Norm = NO_NORM) -> Tensor:
    out, layer = empty(*x.shape[:-1], len(weight) // x.shape[-2]), Linear(weight.contiguous(), contiguous(bias))
    kernels.norm_linear(_call(x, precision), x=_rows(x), norm=norm, linear=layer, out=_rows(out))
    return out


def _run_normed(
    x: Tensor, gain: Tensor, shift: MaybeTensor, eps: float, weight: Tensor, bias: MaybeTensor, precision: int
) -> Tensor:
    return _run(x.unsqueeze(-2), weight, bias, precision, Norm(gain.contiguous(), contiguous(shift), eps)).squeeze(-2)


def _run_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: MaybeTensor, precision: int) -> list[Tensor]:
    dx, layer = empty(*x.shape), Linear(weight.contiguous(), contiguous(bias))
    _, dlayer = kernels.norm_linear_backward(
        _call(x, precision), dout=_rows(grad), x=_rows(x), linear=layer, dx=_rows(dx)
    )
    return [dx, *(each for each in dlayer if each is not None)]


_backward = define(
    f'linear_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]',
    _run_backward,
    lambda grad, *arguments: [grad.new_empty(tensor.shape) for tensor in arguments[:3] if tensor is not None],
)
# (..., groups, in) to (..., groups, out), with a (groups * out, in) weight.
linear = define(
    f'linear({_ARGUMENTS}) -> Tensor',
    _run,
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0] // x.shape[-2]),
    Derivative(
        lambda *arguments: [*_backward(*arguments), None][:3],
        lambda x, weight, bias, _: by_batched_product(x, weight, bias, x.shape[-2]),
    ),
)
# For inference: a LayerNorm and an ungrouped layer, from (..., in) to (..., out).
normed_linear = define(
    'normed_linear(Tensor x, Tensor gain, Tensor? shift, float eps, Tensor weight, Tensor? bias, int precision) '
    '-> Tensor',
    _run_normed,
    lambda x, gain, shift, eps, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]),
)
