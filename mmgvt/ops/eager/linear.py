"""The grouped linear layer, from (..., groups, in) to (..., groups, out), by three of torch's routes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..registry import Derivative, Gradients, define


def by_batched_product(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Computes the layer as one batched matrix product over strided views."""
    matrices = weight.reshape(groups, -1, weight.shape[1]).transpose(1, 2)
    tokens = x.reshape(-1, groups, weight.shape[1]).transpose(0, 1)
    out = tokens @ matrices if bias is None else torch.baddbmm(bias.reshape(groups, 1, -1), tokens, matrices)
    return out.transpose(0, 1).reshape(*x.shape[:-1], matrices.shape[2])


def by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Computes the layer as a grouped 1x1 convolution. On a CPU, oneDNN's can be twice as fast as MKL's product."""
    tokens = x.reshape(1, -1, 1, groups * int(weight.shape[1])).contiguous().permute(0, 3, 1, 2)
    out = F.conv2d(tokens, weight[..., None, None], bias, groups=groups)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], int(weight.shape[0]) // groups)


def _by_group(x: Tensor) -> Tensor:
    """Views (..., groups, c) as (groups, tokens, c)."""
    return x.reshape(-1, *x.shape[-2:]).transpose(0, 1)


def _allocate(x: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], matrices.shape[2])


def _run(x: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    out = _allocate(x, matrices, bias)
    if bias is None:
        torch.bmm(_by_group(x), matrices, out=_by_group(out))
    else:
        _by_group(out.copy_(bias.reshape(out.shape[-2:]))).baddbmm_(_by_group(x), matrices)
    return out


def _gradients(grad: Tensor, x: Tensor, matrices: Tensor, bias: Tensor | None) -> Gradients:
    grad = grad.contiguous()
    dbias = None if bias is None else _by_group(grad).sum(1, dtype=bias.dtype).flatten()
    return _product(grad, matrices.mT, None), (_by_group(grad).mT @ _by_group(x)).mT, dbias


def _formula(x: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    return by_batched_product(x, matrices.mT.flatten(0, 1), None if bias is None else bias.to(x.dtype), len(matrices))


_product = define(
    'strided_linear(Tensor x, Tensor matrices, Tensor? bias) -> Tensor',
    _run,
    _allocate,
    Derivative(_gradients, _formula),
)


def strided_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Computes the layer in `dtype` as an operator that suits a GPU: cuBLAS reads and writes each group where it lies.

    Left to autograd, the same products would copy every result and the weight's gradient.
    """
    return _product(x.to(dtype), weight.to(dtype).unflatten(0, (x.shape[-2], -1)).mT, bias)
