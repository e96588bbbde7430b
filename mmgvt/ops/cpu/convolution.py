"""A tokenizer's or a downsampler's convolution as a differentiable CPU operator, and for inference with its norm."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parameters import Linear, MaybeTensor, Norm
from ..registry import Derivative, Gradients, define
from . import kernels
from .interface import NO_NORM, Extent, Patches
from .kernels import Call
from .maps import as_rows, contiguous, empty

_SETTINGS = 'int stride, int padding, int precision'


def _shape(x: Tensor, weight: Tensor, stride: int, padding: int) -> tuple[int, ...]:
    sides = ((side + 2 * padding - weight.shape[2]) // stride + 1 for side in x.shape[1:3])
    return (x.shape[0], *sides, weight.shape[0])


def _run(x: Tensor, weight: Tensor, bias: MaybeTensor, norm: Norm, stride: int, padding: int, precision: int) -> Tensor:
    out, layer = empty(*_shape(x, weight, stride, padding)), Linear(weight.contiguous().flatten(1), contiguous(bias))
    extent, patches = Extent(*out.shape[:3]), Patches(weight.shape[2], stride, padding)
    kernels.run('convolution', extent, x.contiguous(), patches, layer, norm, out.view(-1, 1, len(weight)), precision)
    return out


def _run_weight_grad(grad: Tensor, x: Tensor, side: int, stride: int, padding: int, precision: int) -> Tensor:
    call, rows = Call(Extent(*grad.shape[:3]), precision), as_rows(grad, 1, grad.shape[3])
    return kernels.convolution_weight_grad(call, grad=rows, x=x.contiguous(), patches=Patches(side, stride, padding))


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, bias: MaybeTensor, stride: int, padding: int, precision: int
) -> Gradients:
    """Returns the gradients. torch computes the input's as fast as can be, but the weight's three times more slowly."""
    dx = None
    if x.requires_grad:
        planes = grad.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2)
        settings = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        dx = torch.ops.aten.convolution_backward(*planes, weight, None, *settings, [True, False, False])[0]
        dx = dx.permute(0, 2, 3, 1)
    dweight = _weight_grad(grad, x, weight.shape[2], stride, padding, precision)
    return dx, dweight, None if bias is None else grad.sum((0, 1, 2))


def formula(x: Tensor, weight: Tensor, bias: MaybeTensor, stride: int, padding: int, *_: int) -> Tensor:
    """Computes `convolution` with torch's operator."""
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride, padding).permute(0, 2, 3, 1)


_weight_grad = define(
    f'convolution_weight_grad(Tensor grad, Tensor x, int side, {_SETTINGS}) -> Tensor',
    _run_weight_grad,
    lambda grad, x, side, *_: x.new_empty(grad.shape[3], x.shape[3], side, side),
)
# Both are on (B, H, W, C) maps, with a square kernel.
convolution = define(
    f'convolution(Tensor x, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor',
    lambda x, weight, bias, *settings: _run(x, weight, bias, NO_NORM, *settings),
    lambda x, weight, bias, stride, padding, _: x.new_empty(_shape(x, weight, stride, padding)),
    Derivative(_gradients, formula),
)
convolution_norm = define(
    'convolution_norm(Tensor x, Tensor weight, Tensor? bias, Tensor gain, Tensor? shift, float eps, '
    f'{_SETTINGS}) -> Tensor',
    lambda x, weight, bias, gain, shift, eps, *settings: _run(
        x, weight, bias, Norm(gain.contiguous(), contiguous(shift), eps), *settings
    ),
    lambda x, weight, *rest: x.new_empty(_shape(x, weight, *rest[-3:-1])),
)
