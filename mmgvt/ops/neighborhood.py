"""Neighbourhood attention: one differentiable operator in front of every backend."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from . import backends, natten, traceable
from .registry import define

_MODULES = {'torch': '.plain', 'cpu': '.cpu.neighborhood', 'triton': '.triton.neighborhood'}


def _run(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, backend: str) -> Tensor:
    return import_module(_MODULES[backend], __package__).forward(q, k, v, bias, kernel, dilation).to(q.dtype)


def _run_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, backend: str
) -> tuple[Tensor, ...]:
    *slopes, dbias = import_module(_MODULES[backend], __package__).backward(grad, q, k, v, bias, kernel, dilation)
    return (*(slope.to(q.dtype) for slope in slopes), q.new_empty(0) if bias is None else dbias.to(bias).contiguous())


def _allocate_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *_: Any) -> tuple:
    return (*(q.new_empty(q.shape) for _ in range(3)), q.new_empty(0) if bias is None else bias.new_empty(bias.shape))


_ARGUMENTS = 'Tensor q, Tensor k, Tensor v, Tensor? bias, int kernel, int dilation, str backend'
_forward = define(f'neighborhood({_ARGUMENTS}) -> Tensor', _run, lambda q, *_: q.new_empty(q.shape))
_backward = define(
    f'neighborhood_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)',
    _run_backward,
    _allocate_backward,
)


class _Neighborhood(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, backend: str
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.settings = kernel, dilation, backend
        return _forward(q, k, v, bias, kernel, dilation, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        q, k, v, bias = ctx.saved_tensors
        dq, dk, dv, dbias = _backward(grad, q, k, v, bias, *ctx.settings)
        return dq, dk, dv, None if bias is None else dbias, None, None, None


def grouped_neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, kernel: int, dilation: int, bias: Tensor | None, backend: str
) -> Tensor:
    """On (B, H, W, groups, heads, d) tensors, which lets a block pass views of its qkv without a copy."""
    backend = backends.choose(backend, v, bias is not None)
    q, k = q.to(v.dtype), k.to(v.dtype)
    if torch.jit.is_tracing():
        return traceable.attend(q.flatten(3, 4), k.flatten(3, 4), v.flatten(3, 4), bias, kernel, dilation).reshape_as(v)
    if backend == 'natten':
        return natten.attend(q.flatten(3, 4), k.flatten(3, 4), v.flatten(3, 4), kernel, dilation).reshape_as(v)
    return _Neighborhood.apply(q, k, v, bias, kernel, dilation, backend)


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int,
    dilation: int = 1,
    bias: Tensor | None = None,
    backend: str = 'auto',
) -> Tensor:
    """Each query attends to the `kernel_size` x `kernel_size` nearest keys of its dilation class.

    At a border the window slides inward. Along an axis too short for it, a query sees its whole class.

    Args:
        q, k, v: (B, H, W, heads, d). Scores are scaled by d ** -0.5.
        bias: (heads, 2 * kernel_size - 1, 2 * kernel_size - 1), indexed by key minus query, rows first.
        backend: 'auto', 'torch', 'cpu', 'triton' or 'natten'.
    """
    if q.dim() != 5 or q.shape != k.shape or q.shape != v.shape or 0 in q.shape:
        raise ValueError(f'q, k and v must share one non-empty (B, H, W, heads, d), got {q.shape, k.shape, v.shape}')
    if not isinstance(kernel_size, int) or kernel_size < 1 or kernel_size % 2 == 0:
        raise ValueError(f'kernel_size must be a positive odd integer, got {kernel_size!r}')
    if not isinstance(dilation, int) or dilation < 1:
        raise ValueError(f'dilation must be a positive integer, got {dilation!r}')
    table = (q.shape[3], 2 * kernel_size - 1, 2 * kernel_size - 1)
    if bias is not None and bias.shape != table:
        raise ValueError(f'bias must have shape {table}, got {tuple(bias.shape)}')
    if any(x.device != q.device or not x.is_floating_point() for x in (q, k, v, bias) if x is not None):
        raise ValueError('q, k, v and bias must be floating-point tensors on one device')
    q, k, v = q.unsqueeze(3), k.unsqueeze(3), v.unsqueeze(3)
    return grouped_neighborhood_attention(q, k, v, kernel_size, dilation, bias, backend).flatten(3, 4)
