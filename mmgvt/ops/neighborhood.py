"""Neighbourhood attention: one differentiable operator in front of every backend."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Sequence

import torch
from torch import Tensor

from . import backends, natten, traceable
from .registry import define

_MODULES = {'torch': '.plain', 'cpu': '.cpu.neighborhood', 'triton': '.triton.neighborhood'}


def _run(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, backend: str) -> Tensor:
    return import_module(_MODULES[backend], __package__).forward(q, k, v, bias, kernel, dilation).to(q.dtype)


def _run_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, backend: str
) -> tuple[Tensor, Tensor]:
    dqkv, dbias = import_module(_MODULES[backend], __package__).backward(grad, q, k, v, bias, kernel, dilation)
    return dqkv.to(q.dtype), q.new_empty(0) if bias is None else dbias.to(bias).contiguous()


def _allocate_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *_: Any) -> tuple:
    return q.new_empty(*q.shape[:4], 3, *q.shape[4:]), q.new_empty(0) if bias is None else bias.new_empty(bias.shape)


_ARGUMENTS = 'Tensor q, Tensor k, Tensor v, Tensor? bias, int kernel, int dilation, str backend'
_forward = define(f'neighborhood({_ARGUMENTS}) -> Tensor', _run, lambda q, *_: q.new_empty(q.shape))
_backward = define(
    f'neighborhood_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)', _run_backward, _allocate_backward
)


def _unpack(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return parts[0].unbind(4) if len(parts) == 1 else parts


class _Neighborhood(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor | None, kernel: int, dilation: int, backend: str, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(bias, *parts)
        ctx.settings = kernel, dilation, backend
        return _forward(*_unpack(parts), bias, kernel, dilation, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        bias, *parts = ctx.saved_tensors
        dqkv, dbias = _backward(grad, *_unpack(parts), bias, *ctx.settings)
        return (None if bias is None else dbias, None, None, None, *([dqkv] if len(parts) == 1 else dqkv.unbind(4)))


def grouped_neighborhood_attention(
    parts: Sequence[Tensor], kernel: int, dilation: int, bias: Tensor | None, backend: str
) -> Tensor:
    """`parts` is q, k and v, each (B, H, W, groups, heads, d), or one (B, H, W, groups, 3, heads, d) tensor.

    The second form lets a block pass its qkv, and take its gradient back, without a copy.
    """
    backend = backends.choose(backend, parts[-1], bias is not None)
    parts = [part.to(parts[-1].dtype) for part in parts]
    if backend != 'natten' and not torch.jit.is_tracing():
        if torch.is_grad_enabled():
            return _Neighborhood.apply(bias, kernel, dilation, backend, *parts)
        return _forward(*_unpack(parts), bias, kernel, dilation, backend)
    q, k, v = (part.flatten(3, 4) for part in _unpack(parts))
    if backend == 'natten':
        out = natten.attend(q, k, v, kernel, dilation)
    else:
        out = traceable.attend(q, k, v, bias, kernel, dilation)
    return out.reshape(*parts[0].shape[:4], *parts[0].shape[-2:])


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
    parts = q.unsqueeze(3), k.unsqueeze(3), v.unsqueeze(3)
    return grouped_neighborhood_attention(parts, kernel_size, dilation, bias, backend).flatten(3, 4)
